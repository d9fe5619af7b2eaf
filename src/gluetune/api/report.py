"""`report`: a run as one HTML page."""

from pathlib import Path

from gluetune.analysis.report import render
from gluetune.api.outputs import PAGE_SUFFIXES, check_output, write_text
from gluetune.errors import UsageError
from gluetune.recipes.arguments import PathLike
from gluetune.runs.folder import RunFolder


def report(
    run: PathLike, *, task: str | None = None, out: PathLike | None = None, overwrite: bool = False
) -> Path:
    """Write a self-contained page about a finished `run`, and return its path.

    It needs neither the data nor the model. By default the page is `report.html` in the run's folder.
    A joint run is shown for its first task, or for `task`.
    """
    folder = RunFolder(Path(run)).facing(task)
    target = folder.report if out is None else Path(out)
    if target.suffix.casefold() not in PAGE_SUFFIXES:
        raise UsageError("bad_output", f"--out {target} is not an HTML file. End its name with .html.")
    if target.resolve() != folder.report.resolve():
        check_output(target, overwrite=overwrite)
    write_text(target, render(folder))
    return target
