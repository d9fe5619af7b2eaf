"""Scores over several tasks: the GLUE and SuperGLUE scores, and the mean over any other set."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gluetune.analysis.comparison.contests import Contender, Contest, bounded
from gluetune.analysis.comparison.results import Heading
from gluetune.analysis.grouping import grouped
from gluetune.analysis.scoring import official_headline
from gluetune.analysis.significance.differences import mean_interval
from gluetune.analysis.significance.resampled import mean_over_tasks
from gluetune.messages import Notice
from gluetune.tasks.catalog import BENCHMARKS, SUITES

_DIAGNOSTICS = {benchmark.name for suite in SUITES.values() for benchmark in suite.diagnostics}


def over_tasks(contests: Sequence[Contest]) -> tuple[list[Contest], list[Notice]]:
    """Each suite whose tasks are all here, and the mean over all the tasks unless that is a suite."""
    tasks = {each.heading.name: each for each in contests if each.heading.name not in _DIAGNOSTICS}
    sets = {
        suite.name: [tasks[benchmark.name] for benchmark in suite.benchmarks]
        for suite in SUITES.values()
        if all(benchmark.name in tasks for benchmark in suite.benchmarks)
    }
    notices = []
    if len(tasks) > 1 and all(len(members) < len(tasks) for members in sets.values()):
        if errors := [name for name, contest in tasks.items() if not contest.heading.higher_is_better]:
            message = (
                f"There is no mean over the tasks, because an error has its own unit ({', '.join(errors)})."
            )
            notices.append(Notice("no_mean", message))
        else:
            sets["mean (unofficial)" if "mean" in tasks else "mean"] = list(tasks.values())
    means = [_mean_contest(name, members, notices) for name, members in sets.items()]
    return [mean for mean in means if mean], notices


def _mean_contest(name: str, members: Sequence[Contest], notices: list[Notice]) -> Contest | None:
    tasks = [member.heading.name for member in members]
    arms = grouped((each for member in members for each in member.contenders), lambda each: each.name)
    gaps = {arm: list(_gaps(own, tasks)) for arm, own in arms.items()}
    whole = [own for arm, own in arms.items() if not gaps[arm]]
    what = f"{name} score" if name in SUITES else "mean over the tasks"
    if not whole and all(len(own) == 1 for own in arms.values()):
        notices.append(Notice("no_mean", f"There is no {what}, because no arm has runs on more than one."))
        return None
    notices += [
        Notice(
            "incomplete_mean",
            f"{arm} has no {what}, which needs every task at every seed. It lacks {'; '.join(lacks)}.",
        )
        for arm, lacks in gaps.items()
        if lacks
    ]
    if not whole:
        return None
    splits = {member.heading.split for member in members}
    heading = Heading(
        name=name,
        metric=name if name in SUITES else "mean",
        split=splits.pop() if len(splits) == 1 else None,
        n=sum(member.heading.n for member in members),
        mean_of=tasks,
        official=name in SUITES and all(map(_is_official, members)),
    )
    protocols = {task: own for member in members for task, own in member.protocols.items()}
    return Contest(heading, [_mean_contender(own, tasks) for own in whole], protocols, [])


def _gaps(by_task: Sequence[Contender], tasks: Sequence[str]) -> Iterator[str]:
    seeds = {own.entries[0].task: Counter(entry.seed for entry in own.entries) for own in by_task}
    every: Counter[int | None] = Counter()
    for own in seeds.values():
        every |= own
    for task in tasks:
        if task not in seeds:
            yield task
        elif missing := every - seeds[task]:
            yield f"{', '.join('a run' if seed is None else f'seed {seed}' for seed in missing)} on {task}"


def _mean_contender(by_task: Sequence[Contender], tasks: Sequence[str]) -> Contender:
    runs = [mean_over_tasks(seed) for seed in zip(*(own.runs for own in by_task), strict=True)]
    noted = ((note, task) for own, task in zip(by_task, tasks, strict=True) for note in own.notes)
    notes = [
        note if len(where) == len(tasks) else f"on {', '.join(task for _, task in where)}, {note}"
        for note, where in grouped(noted, lambda pair: pair[0]).items()
    ]
    return Contender(
        name=by_task[0].name,
        runs=runs,
        entries=[entry for own in by_task for entry in own.entries],
        rows=tuple(own.rows for own in by_task),
        interval=bounded(mean_interval(runs), runs[0]),
        collapsed=sum(run.collapsed for run in runs),
        failed=sum(own.failed for own in by_task),
        notes=notes,
    )


def _is_official(contest: Contest) -> bool:
    protocols = [entry.record.protocol for own in contest.contenders for entry in own.entries]
    whole = all(protocol.complete and protocol.split in ("validation", "test") for protocol in protocols)
    return whole and contest.heading.metric == official_headline(BENCHMARKS[contest.heading.name].task)
