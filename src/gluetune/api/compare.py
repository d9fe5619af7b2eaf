"""`compare`: whether one result really beats another."""

import os
import pkgutil
from collections.abc import Sequence
from pathlib import Path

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
    out: PathLike | Sequence[PathLike] | None = None,
) -> Comparison:
    """Compare `runs`, and all the runs under any folder among them, over seeds and rows together.

    Runs that differ only in seed and task form an arm. With a `baseline`, which is an arm's name or one of
    its runs, only the pairs with that arm are tested. `out` is one file or several, each ending in
    `.html`, `.md`, `.tex` or `.csv`.
    """
    places, targets = [path for given in runs for path in _paths(given)], _paths(out or [])
    if not places:
        raise UsageError("no_runs", "There is nothing to compare. Give runs, or a folder that holds some.")
    for target in targets:
        if target.suffix.casefold() not in (*_FORMATS, ".csv"):
            raise UsageError(
                "bad_output", f"Cannot tell what format {target} is. End --out in .html, .md, .tex or .csv."
            )
    comparison = gather(places, None if baseline is None else os.fspath(baseline), metric)
    for target in targets:
        try:
            _write(comparison, target)
        except OSError as error:
            raise UsageError(
                "bad_output", f"{target} cannot be written: {error.strerror}. Choose another --out."
            ) from error
        comparison.out.append(str(target))
    return comparison


def _paths(given: PathLike | Sequence[PathLike]) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else [Path(each) for each in given]


def _write(comparison: Comparison, target: Path) -> None:
    if (suffix := target.suffix.casefold()) == ".csv":
        from gluetune.analysis.comparison.sheet import sheet_rows
        from gluetune.data.tables.writing import write_table

        write_table(target, sheet_rows(comparison))
        return
    text = pkgutil.resolve_name(f"gluetune.analysis.comparison.{_FORMATS[suffix]}")(comparison)
    with replacing(target) as draft:
        draft.write_text(text, encoding="utf-8", errors="replace")
