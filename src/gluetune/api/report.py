"""`report`: a run as one HTML page."""

from pathlib import Path

from gluetune.analysis.report import render
from gluetune.errors import UsageError
from gluetune.files import replacing
from gluetune.recipes.request import PathLike
from gluetune.runs.folder import RunFolder


def report(run: PathLike, *, task: str | None = None, out: PathLike | None = None) -> Path:
    """Write a self-contained page about a finished `run`, and return its path.

    It needs neither the data nor the model. By default the page is `report.html` in the run's folder.
    A joint run is shown for its first task, or for `task`.
    """
    folder = RunFolder(Path(run)).facing(task)
    target = folder.path / "report.html" if out is None else Path(out)
    if target.suffix.casefold() not in (".html", ".htm"):
        raise UsageError("bad_output", f"--out {target} is not an HTML file. End its name with .html.")
    page = render(folder)
    try:
        with replacing(target) as draft:
            draft.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(
            "bad_output", f"{target} cannot be written: {error.strerror}. Choose another --out."
        ) from error
    return target
