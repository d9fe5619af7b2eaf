"""The command `gluetune ensemble`."""

from typing import Annotated, Any

import typer

import gluetune
from gluetune.cli import flags, printing
from gluetune.cli.flags import Flag, Output, command
from gluetune.cli.summary import sharing

_FLAGS = {
    "out": Flag(str, "RUN", "The ensemble's folder.", required=True),
    "task": Flag(str, "NAME", "Among joint runs, the task to answer."),
    **flags.OVERWRITE,
}


@command(_FLAGS)
def ensemble(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Finished runs of one task.")],
    **given: Any,
) -> Output:
    """Join runs into one that averages their probabilities."""
    run = gluetune.ensemble(*runs, **given)
    return Output(
        run.to_json(), "\n".join([*printing.evaluation(run), *sharing(run), f"Saved in {run.run}."])
    )
