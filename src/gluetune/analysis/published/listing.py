"""Selects, sorts and ranks the rows that `published` lists."""

from collections.abc import Sequence
from pathlib import Path

from gluetune.analysis.published.conditions import Condition, matching, unmatched
from gluetune.analysis.published.ranking import VAGUE_SPLITS, ComparableGroup, compare_with_runs, rank
from gluetune.analysis.published.rows import ResultRow, listed_task, published_rows
from gluetune.analysis.published.user_runs import human_rows, run_rows
from gluetune.errors import unknown
from gluetune.messages import Notice
from gluetune.tasks import catalog


def list_results(
    task: str | None, conditions: Sequence[Condition], run_paths: Sequence[Path]
) -> tuple[list[ResultRow], list[ComparableGroup], list[Notice]]:
    """List the published results that meet the conditions, with the user's runs ranked among them.

    Args:
        task: The name of a benchmark or a suite, or None for all of them.
        conditions: The filters from --where, which apply only to published rows.
        run_paths: The user's runs, or folders that hold them.

    Returns:
        The rows, by task and best first; a summary of each group of comparable rows; and warnings.
    """
    tasks, published = _task_names(task), published_rows()
    runs: list[ResultRow] = []
    warnings: list[Notice] = []
    if run_paths:
        runs, warnings = run_rows(run_paths, tasks)
    listed = {*(tasks or ()), *(run.task for run in runs)}
    if task is not None and task.casefold() not in catalog.SUITES:
        listed = set(map(listed_task, listed))
    in_scope = [row for row in published if not listed or row.task in listed]
    warnings += unmatched(in_scope, conditions)

    order = [*map(listed_task, tasks or ()), *(row.task for row in (*published, *runs))]
    rows = [*matching(in_scope, conditions), *human_rows(runs, published), *runs]
    rows.sort(key=lambda row: (order.index(row.task), row.split in VAGUE_SPLITS and not row.run, -row.score))
    groups = sorted(rank(rows), key=lambda group: order.index(group.task))
    compare_with_runs(rows, runs)
    return rows, groups, warnings


def _task_names(name: str | None) -> list[str] | None:
    """Return the full name of the benchmark that the user typed, or the names of a suite and its tasks."""
    if name is None:
        return None
    if suite := catalog.SUITES.get(name.casefold()):
        return [suite.name, *(benchmark.name for benchmark in suite.benchmarks)]
    if benchmark := catalog.find(name):
        return [benchmark.name]
    raise unknown("task", name, [*catalog.BENCHMARKS, *catalog.SUITES])
