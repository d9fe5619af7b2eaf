"""The `published` function, which lists leaderboard results and ranks a user's runs among them."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gluetune.analysis.comparison.runs import as_paths
from gluetune.analysis.published.conditions import Where, parse_conditions
from gluetune.analysis.published.listing import list_results
from gluetune.analysis.published.ranking import ComparableGroup
from gluetune.analysis.published.rows import ResultRow
from gluetune.api.notebooks import data_frame
from gluetune.api.outputs import PAGE_SUFFIXES, Outcome, check_output, write_text
from gluetune.data.tables.writing import check_writable, write_table
from gluetune.errors import UsageError
from gluetune.messages import Notice
from gluetune.recipes.arguments import PathLike

if TYPE_CHECKING:
    from pandas import DataFrame  # type: ignore[import-untyped]


class Published(Outcome):
    """The result of `published`: the published scores, with any of the user's runs among them."""

    #: By task, best first.
    rows: list[ResultRow]
    groups: list[ComparableGroup]
    out: str | None
    warnings: list[Notice]

    def to_pandas(self) -> "DataFrame":
        """Return the rows, with the columns of a table file."""
        return data_frame(row.flattened() for row in self.rows)


def published(
    task: str | None = None,
    *,
    with_: PathLike | Sequence[PathLike] | None = None,
    where: Where | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Published:
    """List the published results of a benchmark or a suite, each with the command that runs its method.

    Args:
        task: The name of a benchmark or a suite. By default, all of them are listed.
        with_: Runs, or folders of runs, to rank among the results, beside the human baseline (`--with`).
        where: Filters on the columns, as a dict such as `{"epsilon": 1}` or a list such as `["epsilon<=3"]`.
        out: A file to write, either a sortable `.html` page or a table such as `.csv`.
        overwrite: Replace `out` if it exists.

    Returns:
        The rows, and a summary of each group of scores that can be compared with one another.
    """
    conditions = parse_conditions(where or ())
    target = None if out is None else Path(out)
    is_page = target is not None and target.suffix.casefold() in PAGE_SUFFIXES
    try:
        check_writable(None if is_page else target)
    except UsageError as error:
        hint = " For a sortable page, end it in .html." if error.code == "unknown_format" else ""
        raise UsageError(error.code, error.message + hint) from None
    check_output(target, [with_], overwrite=overwrite)
    rows, groups, warnings = list_results(task, conditions, as_paths(with_ or []))
    if target and is_page:
        from gluetune.analysis.published.page import render  # Only the page needs Matplotlib.

        write_text(target, render(rows, groups))
    elif target:
        write_table(target, (row.flattened() for row in rows))
    return Published(rows=rows, groups=groups, out=str(target) if target else None, warnings=warnings)
