"""`published`: results from the public leaderboards, and where a run stands among them."""

from collections.abc import Sequence
from pathlib import Path

from gluetune.analysis.published.conditions import Where, matching, parse_conditions, unmatched
from gluetune.analysis.published.entries import Entry, filed_under, published_entries
from gluetune.analysis.published.standing import UNSHARED, Group, rank, set_against_runs
from gluetune.api.outputs import PAGE_SUFFIXES, Outcome, check_output, write_text
from gluetune.data.tables.writing import check_writable, write_table
from gluetune.errors import UsageError, unknown
from gluetune.messages import Notice
from gluetune.recipes.arguments import PathLike
from gluetune.tasks import catalog


class Published(Outcome):
    """Published results, and any runs among them."""

    #: By task, best first.
    rows: list[Entry]
    groups: list[Group]
    out: str | None
    warnings: list[Notice]


def published(
    task: str | None = None,
    *,
    with_: PathLike | Sequence[PathLike] | None = None,
    where: Where | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Published:
    """List the published results of a benchmark or a suite, or all of them.

    `with_` is `--with`: runs, or folders of runs, to place among them beside the human baseline. `where`
    is a dict such as `{"epsilon": 1}`, or conditions such as `["epsilon<=3"]`. `out` is an HTML page or
    a table.
    """
    conditions = parse_conditions(where or ())
    target = None if out is None else _checked(Path(out))
    check_output(target, [with_], overwrite=overwrite)
    tasks = _tasks(task)
    everything = published_entries()
    runs: list[Entry] = []
    people: list[Entry] = []
    warnings: list[Notice] = []
    if with_:
        from gluetune.analysis.comparison.entries import as_paths
        from gluetune.analysis.published.yours import human_entries, run_entries

        runs, warnings = run_entries(as_paths(with_), tasks)
        people = human_entries(runs, everything)
    listed = {*(tasks or ()), *(run.task for run in runs)}
    if task is not None and task.casefold() not in catalog.SUITES:
        listed = set(map(filed_under, listed))
    in_scope = [entry for entry in everything if not listed or entry.task in listed]
    warnings += unmatched(in_scope, conditions)

    order = [*map(filed_under, tasks or ()), *(entry.task for entry in (*everything, *runs))]
    rows = sorted(
        [*matching(in_scope, conditions), *people, *runs],
        key=lambda row: (order.index(row.task), row.split in UNSHARED and not row.run, -row.score),
    )
    groups = sorted(rank(rows), key=lambda group: order.index(group.task))
    set_against_runs(rows, runs)
    if target:
        _write(target, rows, groups)
    return Published(rows=rows, groups=groups, out=str(target) if target else None, warnings=warnings)


def _tasks(name: str | None) -> list[str] | None:
    if name is None:
        return None
    if suite := catalog.SUITES.get(name.casefold()):
        return [suite.name, *(benchmark.name for benchmark in suite.benchmarks)]
    if benchmark := catalog.find(name):
        return [benchmark.name]
    raise unknown("task", name, [*catalog.BENCHMARKS, *catalog.SUITES])


def _checked(target: Path) -> Path:
    if target.suffix.casefold() not in PAGE_SUFFIXES:
        try:
            check_writable(target)
        except UsageError as error:
            page = " For a sortable page, end it in .html." if error.code == "unknown_format" else ""
            raise UsageError(error.code, error.message + page) from None
    return target


def _write(target: Path, rows: list[Entry], groups: list[Group]) -> None:
    if target.suffix.casefold() not in PAGE_SUFFIXES:
        write_table(target, (row.model_dump(mode="json") for row in rows))
        return
    from gluetune.analysis.published.page import render

    write_text(target, render(rows, groups))
