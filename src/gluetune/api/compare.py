"""The `compare` function, which tests whether one result really beats another."""

import os
from collections.abc import Sequence
from pathlib import Path

from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from gluetune.analysis.comparison.compare_runs import compare_runs
from gluetune.analysis.comparison.latex import latex
from gluetune.analysis.comparison.markdown import markdown
from gluetune.analysis.comparison.results import Comparison
from gluetune.analysis.comparison.runs import as_paths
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
    """Test which results really beat which, allowing for the randomness of both seeds and rows.

    Runs that differ only in seed and task form an arm. Pairs of arms are tested with the Holm correction.

    Args:
        *runs: Run folders, or folders that hold runs at any depth.
        baseline: An arm's name, or the folder of one of its runs. Only the pairs with that arm are then
            tested.
        metric: The metric to compare by, in place of the one that the runs were given.
        task: Compare on this task alone.
        out: One file or several to write the comparison to, each ending in `.html`, `.md`, `.tex` or `.csv`.
        overwrite: Replace the files in `out` if they exist.

    Returns:
        Each arm's score, interval and rank on each task, and each pair's p-value and verdict.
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
    # The matrix products are small, so BLAS's threads would only compete with the bootstrap's.
    with threadpool_limits(1, "blas"):
        comparison = compare_runs(places, None if baseline is None else os.fspath(baseline), metric, task)
    for target in targets:
        _write(comparison, target)
        comparison.out.append(str(target))
    return comparison


def _write(comparison: Comparison, target: Path) -> None:
    """Write the comparison in the format that the file's suffix names."""
    suffix = target.suffix.casefold()
    if suffix in PAGE_SUFFIXES:
        from gluetune.analysis.comparison.page import page  # Only this format needs Matplotlib.

        write_text(target, page(comparison))
    elif suffix == ".csv":
        write_table(target, sheet_rows(comparison))
    else:
        write_text(target, (markdown if suffix == ".md" else latex)(comparison))
