"""The `gluetune federate` commands, which call the functions of `gluetune.sites`."""

from typing import Annotated, Any

import typer

from gluetune import sites
from gluetune.cli import flags, printing, train
from gluetune.cli.flags import Flag, Output, command
from gluetune.cli.summary import summary

app = typer.Typer(help="Train on rows that stay at the sites that hold them.", no_args_is_help=True)

_FOLDER = Annotated[
    str, typer.Argument(metavar="FOLDER", help="The federation's folder, at the coordinator.")
]
_SITE = Annotated[
    str, typer.Argument(metavar="FOLDER", help="The site's own folder, such as FOLDER/sites/A.")
]
_NAMES = Annotated[str, typer.Option("--sites", metavar="A,B,C", help="The sites' names.")]
_INIT = {
    "host": Flag(
        str, "NAME", "The name or address at which sites reach this machine. By default, 127.0.0.1."
    ),
    "port": Flag(int, "N", "The one port that sites need. By default, 9443."),
}
_SERVE = {"listen": Flag(str, "ADDRESS", "The interface. By default all, unless the host is loopback.")}
_JOIN = {
    "max_epsilon": Flag(float, "E", "Do only private work, and keep all of it together within this."),
    "delta": Flag(float, "D", "The δ of that limit. By default 1e-5, or less for large data."),
    "model": Flag(list[str], "ID|FOLDER", "Load only this model. Repeatable. By default, any on the hub."),
    **{name: train.FLAGS[name] for name in ("device", "micro_batch_size", "recompute", "limit", "data_seed")},
    **flags.DATA,
}
_RUN = {
    "wait": Flag(str, "2m", "How long to wait for every site to connect, before starting with a quorum."),
    "round_timeout": Flag(str, "30m", "A site that takes longer is left out of that round."),
    **train.FLAGS,
    "validation": Flag(str, "FILE", "The coordinator's own rows, to score on."),
}


@app.command()
@command(_INIT)
def init(folder: _FOLDER, names: _NAMES, **given: Any) -> Output:
    """Make a federation's certificate, and a folder for each site."""
    result = sites.init(folder, sites=names, **given)
    lines = [
        f"Sites will connect to {result.address}. Send each its own folder, privately, since it holds a key:",
        *printing.table(result.sites.items(), "  "),
        f"Next: gluetune federate serve {folder}, and at each site gluetune federate join ITS_FOLDER TASK",
    ]
    return Output(result.model_dump(mode="json"), "\n".join(lines))


@app.command()
@command(_SERVE)
def serve(folder: _FOLDER, **given: Any) -> Output:
    """Let the sites connect, until stopped."""
    return Output({"address": sites.serve(folder, **given)}, "")


@app.command()
@command(_JOIN)
def join(folder: _SITE, task: flags.TASK, **given: Any) -> Output:
    """Train on this site's rows whenever the coordinator asks, until stopped."""
    result = sites.join(folder, task, **given)
    spent = f" Its rows have spent ε = {result.total_epsilon:.2f} in all." if result.total_epsilon else ""
    text = f"{result.site} has left, after {result.rounds:,} rounds.{spent}"
    return Output(result.model_dump(mode="json"), text)


@app.command()
@command(_RUN)
def run(folder: _FOLDER, **given: Any) -> Output:
    """Train across the sites, score the model and save it as a run."""
    return summary(sites.run(folder, **train.keywords(given)))
