"""The `report` function, which writes one HTML page about a run."""

from pathlib import Path

from gluetune.analysis.report.page import render
from gluetune.api.outputs import PAGE_SUFFIXES, check_output, write_text
from gluetune.errors import UsageError
from gluetune.recipes.arguments import PathLike
from gluetune.runs.folder import RunFolder


def report(
    run: PathLike, *, task: str | None = None, out: PathLike | None = None, overwrite: bool = False
) -> Path:
    """Write a self-contained HTML page about a finished run. It needs neither the data nor the model.

    Args:
        run: The run's folder.
        task: For a run that was trained on several tasks, the one to show. By default, the first.
        out: The `.html` file to write. By default, it is `report.html` in the run's folder.
        overwrite: Replace `out` even if it is not a page that gluetune generated.

    Returns:
        The path of the page.
    """
    folder = RunFolder(Path(run)).for_task(task)
    target = folder.report if out is None else Path(out)
    if target.suffix.casefold() not in PAGE_SUFFIXES:
        raise UsageError("bad_output", f"--out {target} is not an HTML file. End its name with .html.")
    if target.resolve() != folder.report.resolve():
        check_output(target, overwrite=overwrite)
    write_text(target, render(folder))
    return target
