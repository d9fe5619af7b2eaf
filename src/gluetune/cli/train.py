"""The command `gluetune train`."""

from typing import Annotated, Any

import typer

import gluetune
from gluetune.cli import flags
from gluetune.cli.flags import Flag, Output, command
from gluetune.cli.summary import summary
from gluetune.errors import UsageError

FLAGS = {
    **flags.TRAINING,
    **flags.RUNTIME,
    **flags.API,
    "out": Flag(str, "RUN", "The run's folder. By default, a new one under runs/."),
    "set": Flag(list[str], "PART.KEY=VALUE", "Set one of a method's options. Repeatable."),
    "config": Flag(str, "FILE.toml", "Read options from a file. Flags and --set win."),
    "resume": Flag(bool, None, "Start, continue or skip the run, as needed."),
    **flags.OVERWRITE,
    **flags.DATA,
}


_TASKS = typer.Argument(
    metavar="TASK...",
    help="A benchmark, example/tickets, a file, a folder or hf://owner/name. Several train one model.",
)


@command(FLAGS)
def train(tasks: Annotated[list[str], _TASKS], **given: Any) -> Output:
    """Fine-tune a model on a task, score it and save it as a run."""
    return summary(gluetune.train(*tasks, **keywords(given)))


def keywords(given: dict[str, Any]) -> dict[str, Any]:
    """Return the flags as keywords of `gluetune.train`, in which `--set` is called `options`."""
    return {"options": dict(map(_setting, given.pop("set", []))), **given}


def _setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise UsageError("bad_option", f"--set {text} has no value. Write PART.KEY=VALUE, as in lora.rank=4.")
    return name.strip(), value
