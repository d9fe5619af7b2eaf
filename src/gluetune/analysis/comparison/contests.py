"""From the runs on a task to its arms' scores, ready to be judged."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from gluetune.analysis.comparison.entries import Entry
from gluetune.analysis.comparison.protocols import Protocols
from gluetune.analysis.comparison.results import Heading
from gluetune.analysis.grouping import grouped
from gluetune.analysis.intervals import Interval, headline_intervals
from gluetune.analysis.scoring import headline_name, majority_score
from gluetune.analysis.significance.differences import distinct, mean_interval
from gluetune.analysis.significance.resampled import Resampled, resample
from gluetune.messages import Notice
from gluetune.tasks.metrics import METRICS, Answers, Metric
from gluetune.tasks.task import Example, Task


@dataclass
class Contender:
    """One arm on a task, or on several."""

    name: str
    #: In the order of their seeds.
    runs: list[Resampled]
    entries: list[Entry]
    #: Contenders can be tested against one another only if this is the same.
    rows: Hashable
    interval: Interval | None
    collapsed: int
    failed: int
    notes: list[str]


@dataclass
class Contest:
    heading: Heading
    contenders: list[Contender]
    #: By task.
    protocols: dict[str, Protocols]
    notices: list[Notice]


def shared_task(entries: Sequence[Entry]) -> Task:
    """One declaration for all, so that a class has one place, and one of two classes is the positive one."""
    classes = dict.fromkeys(name for entry in entries for name in entry.record.task.classes)
    return replace(entries[0].record.task, name=entries[0].task, classes=tuple(classes))


def own_metrics(entries: Sequence[Entry]) -> set[str | None]:
    """The metrics that the runs were given, where None is the mean of the task's own."""
    names = {entry.record.result.metric for entry in entries if entry.record.result}
    return {name if name in METRICS else None for name in names}


def hold_contest(entries: Sequence[Entry], failures: Sequence[Entry], metric: str | None) -> Contest:
    """All the `entries` are of one task, and each arm's share their rows."""
    task, notices = shared_task(entries), []
    if metric is None and len(given := own_metrics(entries)) == 1:
        (metric,) = given
    elif metric is None:
        message = f"The runs on {task.name} had different metrics. Without --metric, the task's own is used."
        notices.append(Notice("metrics_differ", message))
    cohorts = list(grouped(entries, lambda entry: entry.rows).values())
    runs = {
        entry: run
        for cohort in cohorts
        for entry, run in zip(cohort, resample(_answers(task, cohort), metric), strict=True)
    }
    arms = grouped(entries, lambda entry: entry.arm)
    protocols = Protocols({name: [entry.record for entry in arm] for name, arm in arms.items()})
    notices += protocols.notices(task.name)
    lone = {arm[0]: runs[arm[0]] for arm in arms.values() if len(distinct([runs[own] for own in arm])) == 1}
    lone_intervals = _lone_intervals(lone)

    contenders = []
    for name, arm in arms.items():
        by_seed = sorted(arm, key=lambda entry: (entry.seed or 0, entry.folder))
        own = [runs[entry] for entry in by_seed]
        collapsed = sum(run.collapsed for run in own)
        notes = protocols.notes(name)
        if collapsed:
            notes.insert(0, _collapse(own, collapsed))
            notices.append(Notice("collapsed", f"{name} on {task.name}: {notes[0]}."))
        if len(own) > 1 and arm[0] in lone:
            notes.append("its runs all predict the same, so they count as one")
        interval = lone_intervals[arm[0]] if arm[0] in lone else bounded(mean_interval(own), own[0])
        failed = sum(entry.arm == name for entry in failures)
        contenders.append(Contender(name, own, by_seed, arm[0].rows, interval, collapsed, failed, notes))
    chief = max(cohorts, key=len)[0]
    return Contest(_heading(chief, runs[chief]), contenders, {task.name: protocols}, notices)


def bounded(interval: Interval | None, run: Resampled) -> Interval | None:
    """An interval over two or three seeds can reach past the ends of the scale."""
    if interval is None:
        return None
    signed = any(
        each.name == "mcc" or each.family == "correlation" for part in run.parts for each in part.metrics
    )
    lowest, highest = -100 if signed else 0, 100 if run.higher_is_better else math.inf
    return max(interval[0], lowest), min(interval[1], highest)


def _answers(task: Task, cohort: Sequence[Entry]) -> list[list[Answers]]:
    """If any run knows which rows belong together, all are resampled by those groups."""
    best_informed = max(cohort, key=lambda entry: any(entry.sheets[0].groups))
    splits = [
        [
            Example(own_id, {}, label, group, tags=tags)
            for own_id, label, group, tags in zip(
                sheet.ids, sheet.gold, sheet.groups, sheet.tags, strict=True
            )
        ]
        for sheet in best_informed.sheets
    ]
    return [
        [
            Answers(task, examples, sheet.predicted)
            for examples, sheet in zip(splits, entry.sheets, strict=True)
        ]
        for entry in cohort
    ]


def _lone_intervals(runs: dict[Entry, Resampled]) -> dict[Entry, Interval | None]:
    """A single run has the interval that `score` gives it, which its record usually holds."""
    intervals = {
        entry: result.interval
        for entry, run in runs.items()
        if (result := entry.record.result)
        and not entry.leaked
        and result.metric == headline_name(_metrics(run))
        and math.isclose(result.score or 0, run.score)
    }
    unrecorded = [entry for entry in runs if entry not in intervals]
    for cohort in grouped(unrecorded, lambda entry: entry.rows).values():
        scored = [(runs[entry].score, [part.answers for part in runs[entry].parts]) for entry in cohort]
        intervals |= zip(cohort, headline_intervals(scored, _metrics(runs[cohort[0]])), strict=True)
    return intervals


def _metrics(run: Resampled) -> Sequence[Metric]:
    return run.parts[0].metrics


def _collapse(runs: Sequence[Resampled], collapsed: int) -> str:
    who = "its run" if len(runs) == 1 else f"{collapsed} of {len(runs)} runs"
    what = f"{who} collapsed to one answer for every row"
    if _metrics(runs[0])[0].family == "correlation":
        return f"{what}; the correlation of a constant counts as 0"
    return f"{what}, and still {'counts' if collapsed == 1 else 'count'}"


def _heading(entry: Entry, run: Resampled) -> Heading:
    splits = [part.answers for part in run.parts]
    return Heading(
        name=entry.task,
        metric=headline_name(_metrics(run)),
        positive=splits[0].task.positive_class_for(metric.name for metric in _metrics(run)),
        higher_is_better=run.higher_is_better,
        split=entry.record.protocol.split,
        n=sum(map(len, splits)),
        majority=majority_score(_metrics(run), splits),
    )
