"""The `gluetune score` command."""

from typing import Annotated, Any

import typer

import gluetune
from gluetune.cli import flags, printing
from gluetune.cli.flags import Flag, Output, command

_ARM = {"arm": Flag(str, "NAME", "The name of the system that made the predictions, kept in the run.")}


@command(flags.SPLIT | flags.METRIC | flags.BY | _ARM | flags.KEPT | flags.DATA)
def score(
    task: Annotated[
        str, typer.Argument(metavar="TASK|SUITE", help="A task, or the suite glue or superglue.")
    ],
    predictions: Annotated[
        str, typer.Argument(metavar="PREDICTIONS", help="A table or, for a suite, a folder or zip.")
    ],
    **given: Any,
) -> Output:
    """Score predictions that any tool made."""
    result = gluetune.score(task, predictions, **given)
    return Output(result.to_json(), "\n".join(printing.evaluation(result)))
