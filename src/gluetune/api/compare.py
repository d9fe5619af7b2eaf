"""`compare`: whether one result really beats another."""

import os
import pkgutil
from collections.abc import Sequence
from pathlib import Path

from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from gluetune.analysis.comparison.entries import as_paths
from gluetune.analysis.comparison.gathering import gather
from gluetune.analysis.comparison.results import Comparison
from gluetune.errors import UsageError
from gluetune.files import replacing
from gluetune.recipes.request import PathLike

__all__ = ["Comparison", "compare"]

#: By suffix, the module and the function that give a file's text. Only HTML needs Matplotlib.
_FORMATS = {".html": "page:page", ".htm": "page:page", ".md": "markdown:markdown", ".tex": "latex:latex"}


def compare(
    *runs: PathLike | Sequence[PathLike],
    baseline: str | None = None,
    metric: str | None = None,
    task: str | None = None,
    out: PathLike | Sequence[PathLike] | None = None,
) -> Comparison:
    """Compare `runs`, and all the runs under any folder among them, over seeds and rows together.

    Runs that differ only in seed and task form an arm. With a `baseline`, which is an arm's name or one of
    its runs, only the pairs with that arm are tested. A `task` leaves the others out. `out` is one file or
    several, each ending in `.html`, `.md`, `.tex` or `.csv`.
    """
    places, targets = as_paths(*runs), as_paths(out or [])
    if not places:
        raise UsageError("no_runs", "There is nothing to compare. Give runs, or a folder that holds some.")
    for target in targets:
        if target.suffix.casefold() not in (*_FORMATS, ".csv"):
            raise UsageError(
                "bad_output", f"Cannot tell what format {target} is. End --out in .html, .md, .tex or .csv."
            )
    # The products are thin, so BLAS's own threads would mostly spin, against those that draw the weights.
    with threadpool_limits(1, "blas"):
        comparison = gather(places, None if baseline is None else os.fspath(baseline), metric, task)
    for target in targets:
        try:
            _write(comparison, target)
        except OSError as error:
            raise UsageError(
                "bad_output", f"{target} cannot be written: {error.strerror}. Choose another --out."
            ) from error
        comparison.out.append(str(target))
    return comparison


def _write(comparison: Comparison, target: Path) -> None:
    if (suffix := target.suffix.casefold()) == ".csv":
        from gluetune.analysis.comparison.spreadsheet import sheet_rows
        from gluetune.data.tables.writing import write_table

        write_table(target, sheet_rows(comparison))
        return
    text = pkgutil.resolve_name(f"gluetune.analysis.comparison.{_FORMATS[suffix]}")(comparison)
    with replacing(target) as draft:
        draft.write_text(text, encoding="utf-8", errors="replace")
