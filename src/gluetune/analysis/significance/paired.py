"""The paired bootstrap, which scores runs under the same random weights so that any two can be compared."""

import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from statistics import fmean

import numpy as np

from gluetune.analysis.bootstrap import ResamplingUnits
from gluetune.analysis.scoring import comparable, is_constant
from gluetune.errors import UsageError
from gluetune.tasks.metrics import Answers, Floats, Metric, headline_metrics
from gluetune.tasks.task import Label


@dataclass(frozen=True)
class ScoredSplit:
    """A run's predictions on one split, with the split's metrics and resampling units."""

    answers: Answers
    metrics: Sequence[Metric]
    units: ResamplingUnits

    @cached_property
    def rows(self) -> tuple[list[str], Sequence[Label]]:
        """The ids and gold labels, which must be equal for two runs to be compared."""
        ids = [example.id for example in self.answers.examples]
        return ids, comparable(self.answers.task, self.answers.gold)

    @cached_property
    def predicted(self) -> Sequence[Label]:
        return comparable(self.answers.task, self.answers.predicted)


@dataclass(frozen=True, eq=False)
class BootstrappedRun:
    """One run's headline score, on one task or as a mean over several, with its bootstrap replicates.

    An undefined score, such as the correlation of a constant, counts as 0. Leaving the run out would hide
    that it collapsed.
    """

    score: float
    replicates: Floats
    parts: Sequence[ScoredSplit]

    @property
    def metrics(self) -> Sequence[Metric]:
        """The headline metrics of the run's first task."""
        return self.parts[0].metrics

    @property
    def higher_is_better(self) -> bool:
        return self.metrics[0].higher_is_better

    @property
    def collapsed(self) -> bool:
        """Whether the run gave one prediction to every row of some split."""
        return any(is_constant(part.answers) for part in self.parts)

    def predicts_like(self, other: "BootstrappedRun") -> bool:
        """Return whether the two runs made the same prediction on every row."""
        return [part.predicted for part in self.parts] == [part.predicted for part in other.parts]


def paired_bootstrap(runs: Sequence[Sequence[Answers]], metric: str | None = None) -> list[BootstrappedRun]:
    """Score and bootstrap several runs under the same weights.

    The weights depend only on the task's name and its rows, so runs from separate calls are paired too. One
    call for all of them is much quicker.

    Args:
        runs: Each run's predictions on every scored split of one task or several, in the same order for all.
        metric: The metric to use as the headline, in place of each task's.
    """
    names = [answers.task.name for answers in runs[0]]
    if any([answers.task.name for answers in run] != names for run in runs):
        raise _different_rows("other tasks or splits")
    by_task = [
        _bootstrap_task([[answers for answers in run if answers.task.name == name] for run in runs], metric)
        for name in dict.fromkeys(names)
    ]
    return [mean_over_tasks(tasks) for tasks in zip(*by_task, strict=True)]


def mean_over_tasks(tasks: Sequence[BootstrappedRun]) -> BootstrappedRun:
    """Combine one seed's runs on several tasks into one run, whose score is their unweighted mean."""
    return BootstrappedRun(
        fmean(task.score for task in tasks),
        np.mean([task.replicates for task in tasks], axis=0),
        [part for task in tasks for part in task.parts],
    )


def check_same_rows(runs: Sequence[Sequence[ScoredSplit]]) -> None:
    """Refuse runs that differ in their tasks, splits, ids or gold labels."""
    for run in runs[1:]:
        if len(run) != len(runs[0]):
            raise _different_rows("other tasks or splits")
        for split, first in zip(run, runs[0], strict=True):
            if split.rows != first.rows:
                what = "gold labels" if split.rows[0] == first.rows[0] else "ids"
                raise _different_rows(f"other {what} in {split.answers.task.name}")


def _bootstrap_task(runs: Sequence[Sequence[Answers]], metric: str | None) -> list[BootstrappedRun]:
    """Score and bootstrap runs that are all on one task, with a thread for each split."""
    task = runs[0][0].task
    metrics = headline_metrics(task, metric)
    # Splits and tasks need independent weights, or a mean over them would not average out their noise.
    stream = zlib.crc32(task.name.encode(errors="replace"))
    units = [ResamplingUnits(answers, stream + position) for position, answers in enumerate(runs[0])]
    splits = [list(map(ScoredSplit, run, repeat(metrics), units)) for run in runs]
    check_same_rows(splits)
    scores = [fmean(each.score(answers) or 0 for answers in run for each in metrics) for run in runs]

    def draw(split: Sequence[ScoredSplit]) -> Floats:
        drawn = split[0].units.resample([(each, part.answers) for part in split for each in metrics])
        return np.nan_to_num(drawn).reshape(len(runs), len(metrics), -1).mean(axis=1)

    with ThreadPoolExecutor() as threads:
        replicates = np.mean(list(threads.map(draw, zip(*splits, strict=True))), axis=0)
    return [BootstrappedRun(*run) for run in zip(scores, replicates, splits, strict=True)]


def _different_rows(cause: str) -> UsageError:
    message = f"One of the runs has {cause}, so they cannot be compared. Score all on the same rows."
    return UsageError("different_rows", message)
