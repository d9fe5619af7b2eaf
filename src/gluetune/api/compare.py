"""`compare`: whether one result really beats another."""

import os
from collections.abc import Sequence
from pathlib import Path

from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from gluetune.analysis.comparison.entries import as_paths
from gluetune.analysis.comparison.gathering import gather
from gluetune.analysis.comparison.latex import latex
from gluetune.analysis.comparison.markdown import markdown
from gluetune.analysis.comparison.results import Comparison
from gluetune.analysis.comparison.spreadsheet import sheet_rows
from gluetune.api.outputs import PAGE_SUFFIXES, check_output, write_text
from gluetune.data.tables.writing import write_table
from gluetune.errors import UsageError
from gluetune.recipes.arguments import PathLike

__all__ = ["Comparison", "compare"]

_SUFFIXES = (*PAGE_SUFFIXES, ".md", ".tex", ".csv")


def compare(
    *runs: PathLike | Sequence[PathLike],
    baseline: str | None = None,
    metric: str | None = None,
    task: str | None = None,
    out: PathLike | Sequence[PathLike] | None = None,
    overwrite: bool = False,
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
        if target.suffix.casefold() not in _SUFFIXES:
            raise UsageError(
                "bad_output", f"Cannot tell what format {target} is. End --out in .html, .md, .tex or .csv."
            )
        check_output(target, places, overwrite=overwrite)
    # The products are thin, so BLAS's own threads would mostly spin, against those that draw the weights.
    with threadpool_limits(1, "blas"):
        comparison = gather(places, None if baseline is None else os.fspath(baseline), metric, task)
    for target in targets:
        _write(comparison, target)
        comparison.out.append(str(target))
    return comparison


def _write(comparison: Comparison, target: Path) -> None:
    suffix = target.suffix.casefold()
    if suffix in PAGE_SUFFIXES:
        from gluetune.analysis.comparison.page import page  # Only this format needs Matplotlib.

        write_text(target, page(comparison))
    elif suffix == ".csv":
        write_table(target, sheet_rows(comparison))
    else:
        write_text(target, (markdown if suffix == ".md" else latex)(comparison))
