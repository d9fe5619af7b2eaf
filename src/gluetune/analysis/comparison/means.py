"""Averages scores over tasks, for the GLUE and SuperGLUE scores and for the mean over any other set."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gluetune.analysis.comparison.results import TaskSummary
from gluetune.analysis.comparison.task_comparison import ArmScores, TaskComparison, clipped_mean_interval
from gluetune.analysis.grouping import grouped
from gluetune.analysis.scoring import official_headline
from gluetune.analysis.significance.paired import mean_over_tasks
from gluetune.messages import Notice
from gluetune.tasks.catalog import BENCHMARKS, SUITES

_DIAGNOSTICS = {benchmark.name for suite in SUITES.values() for benchmark in suite.diagnostics}


def compare_task_means(comparisons: Sequence[TaskComparison]) -> tuple[list[TaskComparison], list[Notice]]:
    """Build a comparison of the arms' means for each complete suite, and for all the tasks together.

    The second is left out where the tasks are exactly one suite. Diagnostic sets are in no mean.
    """
    tasks = {each.summary.name: each for each in comparisons if each.summary.name not in _DIAGNOSTICS}
    sets = {
        suite.name: [tasks[benchmark.name] for benchmark in suite.benchmarks]
        for suite in SUITES.values()
        if all(benchmark.name in tasks for benchmark in suite.benchmarks)
    }
    notices = []
    if len(tasks) > 1 and all(len(members) < len(tasks) for members in sets.values()):
        if errors := [name for name, comparison in tasks.items() if not comparison.summary.higher_is_better]:
            cause = f"the error metric of {', '.join(errors)} is not a score out of 100"
            notices.append(Notice("no_mean", f"There is no mean over the tasks, because {cause}."))
        else:
            sets["mean (unofficial)" if "mean" in tasks else "mean"] = list(tasks.values())
    means = [_compare_mean(name, members, notices) for name, members in sets.items()]
    return [mean for mean in means if mean], notices


def _compare_mean(
    name: str, members: Sequence[TaskComparison], notices: list[Notice]
) -> TaskComparison | None:
    """Compare the arms that have every member task at every seed, or return None if no arm has.

    A warning about the arms that fall short is appended to `notices`.
    """
    tasks = [member.summary.name for member in members]
    arms = grouped((each for member in members for each in member.arms), lambda each: each.name)
    missing_runs = {arm: list(_missing_runs(by_task, tasks)) for arm, by_task in arms.items()}
    complete = [by_task for arm, by_task in arms.items() if not missing_runs[arm]]
    what = f"{name} score" if name in SUITES else "mean over the tasks"
    if not complete and all(len(by_task) == 1 for by_task in arms.values()):
        notices.append(Notice("no_mean", f"There is no {what}, because no arm has runs on more than one."))
        return None
    for arm, lacks in missing_runs.items():
        if lacks:
            message = f"{arm} has no {what}, which needs every task at every seed."
            notices.append(Notice("incomplete_mean", f"{message} It lacks {'; '.join(lacks)}."))
    if not complete:
        return None
    splits = {member.summary.split for member in members}
    summary = TaskSummary(
        name=name,
        metric=name if name in SUITES else "mean",
        split=splits.pop() if len(splits) == 1 else None,
        n=sum(member.summary.n for member in members),
        mean_of=tasks,
        official=name in SUITES and all(map(_is_official, members)),
    )
    protocols = {task: member.protocols[task] for task, member in zip(tasks, members, strict=True)}
    return TaskComparison(summary, [_mean_scores(by_task, tasks) for by_task in complete], protocols, [])


def _missing_runs(by_task: Sequence[ArmScores], tasks: Sequence[str]) -> Iterator[str]:
    """Yield a phrase for each task that an arm lacks, either wholly or at some of its seeds."""
    seeds = {arm.runs[0].task: Counter(run.seed for run in arm.runs) for arm in by_task}
    every: Counter[int | None] = Counter()
    for counts in seeds.values():
        every |= counts
    for task in tasks:
        if task not in seeds:
            yield task
        elif missing := every - seeds[task]:
            yield f"{', '.join('a run' if seed is None else f'seed {seed}' for seed in missing)} on {task}"


def _mean_scores(by_task: Sequence[ArmScores], tasks: Sequence[str]) -> ArmScores:
    """Average one arm's scores over the tasks, seed by seed, and merge its notes."""
    seeds = [mean_over_tasks(seed) for seed in zip(*(arm.seeds for arm in by_task), strict=True)]
    noted = ((note, task) for arm, task in zip(by_task, tasks, strict=True) for note in arm.notes)
    notes = [
        note if len(where) == len(tasks) else f"on {', '.join(task for _, task in where)}, {note}"
        for note, where in grouped(noted, lambda pair: pair[0]).items()
    ]
    return ArmScores(
        name=by_task[0].name,
        seeds=seeds,
        runs=[run for arm in by_task for run in arm.runs],
        row_set=tuple(arm.row_set for arm in by_task),
        interval=clipped_mean_interval(seeds),
        failed=sum(arm.failed for arm in by_task),
        notes=notes,
    )


def _is_official(comparison: TaskComparison) -> bool:
    """Return whether every run was scored on a whole official split, by the benchmark's metric."""
    protocols = [run.record.protocol for arm in comparison.arms for run in arm.runs]
    complete = all(protocol.complete and protocol.split in ("validation", "test") for protocol in protocols)
    summary = comparison.summary
    return complete and summary.metric == official_headline(BENCHMARKS[summary.name].task)
