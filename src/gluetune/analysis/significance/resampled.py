"""Runs scored under the same random weights, so that any two of them can be set against each other."""

import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np

from gluetune.analysis.resampling import Units
from gluetune.analysis.scoring import comparable, is_constant
from gluetune.errors import UsageError
from gluetune.tasks.metrics import Answers, Floats, Metric, headline_metrics
from gluetune.tasks.task import Label


@dataclass(frozen=True)
class Part:
    """A run's answers on one split, and how that split is scored."""

    answers: Answers
    metrics: Sequence[Metric]
    units: Units

    @cached_property
    def rows(self) -> tuple[list[str], Sequence[Label]]:
        ids = [example.id for example in self.answers.examples]
        return ids, comparable(self.answers.task, self.answers.gold)

    @cached_property
    def predicted(self) -> Sequence[Label]:
        return comparable(self.answers.task, self.answers.predicted)


@dataclass(frozen=True, eq=False)
class Resampled:
    """One run's headline score on a task, or its mean over several, and the same under each resample.

    An undefined score, such as the correlation of a constant, counts as 0. Leaving the run out would
    hide a collapse.
    """

    score: float
    draws: Floats
    parts: Sequence[Part]

    @property
    def higher_is_better(self) -> bool:
        return self.parts[0].metrics[0].higher_is_better

    @property
    def collapsed(self) -> bool:
        return any(is_constant(part.answers) for part in self.parts)

    def predicts_like(self, other: "Resampled") -> bool:
        return all(own.predicted == its.predicted for own, its in zip(self.parts, other.parts, strict=True))


def resample(runs: Sequence[Sequence[Answers]], metric: str | None = None) -> list[Resampled]:
    """Each run is its answers on every scored split of one task or several, in the same order for all.

    The weights depend only on the task's name and its rows, so runs from separate calls are paired too.
    One call for all of them is much quicker.
    """
    names = [answers.task.name for answers in runs[0]]
    if any([answers.task.name for answers in run] != names for run in runs):
        raise _different_rows("other tasks or splits")
    by_task = [
        _resample_task([[answers for answers in run if answers.task.name == name] for run in runs], metric)
        for name in dict.fromkeys(names)
    ]
    return [mean_over_tasks(tasks) for tasks in zip(*by_task, strict=True)]


def mean_over_tasks(tasks: Sequence[Resampled]) -> Resampled:
    """One seed's runs on several tasks, as one run whose score is their plain mean."""
    return Resampled(
        fmean(task.score for task in tasks),
        np.mean([task.draws for task in tasks], axis=0),
        [part for task in tasks for part in task.parts],
    )


def check_same_rows(runs: Sequence[Sequence[Part]]) -> None:
    for run in runs[1:]:
        if len(run) != len(runs[0]):
            raise _different_rows("other tasks or splits")
        for own, first in zip(run, runs[0], strict=True):
            if own.rows != first.rows:
                what = "gold labels" if own.rows[0] == first.rows[0] else "ids"
                raise _different_rows(f"other {what} in {own.answers.task.name}")


def _resample_task(runs: Sequence[Sequence[Answers]], metric: str | None) -> list[Resampled]:
    task = runs[0][0].task
    metrics = headline_metrics(task, metric)
    # Each split of each task has weights of its own, or a mean over them would not average their noise.
    stream = zlib.crc32(task.name.encode(errors="replace"))
    units = [Units(answers, stream + position) for position, answers in enumerate(runs[0])]
    parts = [[Part(answers, metrics, own) for answers, own in zip(run, units, strict=True)] for run in runs]
    check_same_rows(parts)
    scores = [fmean(each.score(answers) or 0 for answers in run for each in metrics) for run in runs]

    def draw(split: Sequence[Part]) -> Floats:
        drawn = split[0].units.resample([(each, part.answers) for part in split for each in metrics])
        return np.nan_to_num(drawn).reshape(len(runs), len(metrics), -1).mean(axis=1)

    with ThreadPoolExecutor() as threads:
        draws = np.mean(list(threads.map(draw, zip(*parts, strict=True))), axis=0)
    return [Resampled(*run) for run in zip(scores, draws, parts, strict=True)]


def _different_rows(cause: str) -> UsageError:
    return UsageError(
        "different_rows",
        f"One of the runs has {cause}, so they cannot be compared. Score all on the same rows.",
    )
