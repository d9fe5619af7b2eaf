"""The `gluetune report` command."""

from typing import Annotated, Any

import typer

import gluetune
from gluetune.cli import flags
from gluetune.cli.flags import Flag, Output, command

_FLAGS = {
    "task": Flag(str, "NAME", "Of a joint run, the task to show. By default, the first."),
    "out": Flag(str, "FILE.html", "Where to write the page. By default, report.html in the run."),
}


@command(_FLAGS | flags.OVERWRITE_FILE)
def report(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The folder of a finished run.")], **given: Any
) -> Output:
    """Write one self-contained HTML page about a run."""
    page = gluetune.report(run, **given)
    return Output({"run": run, "out": str(page)}, f"Wrote {page}.")
