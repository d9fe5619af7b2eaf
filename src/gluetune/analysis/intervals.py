"""95% intervals for one run's scores, over the choice of rows."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import betaincinv, stdtrit

from gluetune.analysis.resampling import Units, resampled_variance
from gluetune.tasks.metrics import Answers, Floats, Metric
from gluetune.tasks.task import Task

Interval = tuple[float, float]

_TAIL = 0.025
_FEW_CLASSES = 3


def clopper_pearson(right: int, n: int) -> Interval:
    low = betaincinv(right, n - right + 1, _TAIL) if right > 0 else 0
    high = betaincinv(right + 1, n - right, 1 - _TAIL) if right < n else 1
    return 100 * float(low), 100 * float(high)


def student_quantile(freedom: float, alpha: float = 2 * _TAIL) -> float:
    """How many deviations a two-sided interval reaches."""
    return -float(stdtrit(freedom, alpha / 2))


def is_exact(metrics: Sequence[Metric], splits: Sequence[Answers]) -> bool:
    """Whether the interval has a closed form: plain accuracy over independent rows of one split."""
    if [metric.name for metric in metrics] != ["accuracy"] or len(splits) != 1:
        return False
    groups = [example.group for example in splits[0].examples if example.group is not None]
    return len(groups) == len(set(groups))


def headline_interval(score: float, metrics: Sequence[Metric], splits: Sequence[Answers]) -> Interval | None:
    """The interval of `score`, which is the mean of `metrics`, all of one family, over `splits`."""
    return headline_intervals([(score, splits)], metrics)[0]


def headline_intervals(
    runs: Sequence[tuple[float, Sequence[Answers]]], metrics: Sequence[Metric]
) -> list[Interval | None]:
    """`headline_interval` for several runs on the same rows, at little more than the cost of one."""
    _, first = runs[0]
    if is_exact(metrics, first):
        return [clopper_pearson(round(score / 100 * len(first[0])), len(first[0])) for score, _ in runs]
    units = [Units(answers, stream) for stream, answers in enumerate(first)]
    resample = Units.resample_with_phantom if metrics[0].family == "counted" else Units.resample
    by_split = [
        resample(own, [(metric, splits[position]) for _, splits in runs for metric in metrics])
        for position, own in enumerate(units)
    ]
    by_run = np.split(np.array(by_split), len(runs), axis=1)
    fewest = min(split_units.count for split_units in units)
    return [
        _from_resamples(score, resampled.mean(axis=(0, 1)), metrics[0], first[0].task, fewest)
        for (score, _), resampled in zip(runs, by_run, strict=True)
    ]


def _from_resamples(
    score: float, resampled: Floats, metric: Metric, task: Task, fewest: int
) -> Interval | None:
    match metric.family:
        case "counted":
            pessimistic, optimistic = resampled
            low, high = np.quantile(pessimistic, _TAIL), np.quantile(optimistic, 1 - _TAIL)
            if metric.name == "macro_f1" and len(task.classes) > _FEW_CLASSES:
                # A small class's F1 is biased low, and over many classes the noise averages out while
                # the bias does not. Resampling adds it a second time, so the truth lies two biases up.
                high = min(high + 2 * max(score - resampled.mean(), 0), 100)
            return min(float(low), score), max(float(high), score)
        case "correlation":
            return _student(
                score, resampled, fewest, lambda r: np.arctanh(r / 100), lambda z: 100 * np.tanh(z)
            )
        case "error":
            return _student(score, resampled, fewest, np.log, np.exp)


def suite_interval(
    score: float, tasks: Sequence[tuple[Sequence[Metric], Sequence[Answers]]]
) -> Interval | None:
    """The interval of `score`, which is the mean of several tasks' headlines."""
    units: list[Units] = []
    headlines = []
    for metrics, splits in tasks:
        by_split = []
        for answers in splits:
            units.append(Units(answers, stream=len(units)))
            by_split.append(units[-1].resample([(metric, answers) for metric in metrics]))
        headlines.append(np.mean(by_split, axis=(0, 1)))
    fewest = min(split_units.count for split_units in units)
    if fewest < 2:
        return None
    deviation = math.sqrt(resampled_variance(np.mean(headlines, axis=0), fewest))
    one_row = 100 / sum(len(answers) for _, splits in tasks for answers in splits)
    reach = student_quantile(fewest - 1) * max(deviation, one_row)
    return score - reach, min(score + reach, 100)


def _student(
    score: float,
    resampled: Floats,
    units: int,
    to_scale: Callable[[Floats], Floats],
    from_scale: Callable[[Floats], Floats],
) -> Interval | None:
    """Student's interval on a scale where the score is unbounded. A perfect score is off that scale."""
    with np.errstate(all="ignore"):
        centre, scaled = to_scale(np.array(score)), to_scale(resampled)
    if units < 2 or not (np.isfinite(centre) and np.isfinite(scaled).all()):
        return None
    reach = student_quantile(units - 1) * math.sqrt(resampled_variance(scaled, units))
    return min(float(from_scale(centre - reach)), score), max(float(from_scale(centre + reach)), score)
