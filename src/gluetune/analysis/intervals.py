"""Computes 95% confidence intervals for one run's scores, over the sampling of the scored rows."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import betaincinv, stdtrit

from gluetune.analysis.bootstrap import ResamplingUnits, bootstrap_variance
from gluetune.tasks.metrics import Answers, Floats, Metric
from gluetune.tasks.task import Task

Interval = tuple[float, float]

_TAIL = 0.025
_FEW_CLASSES = 3
#: A transform of scores, and its inverse.
_Scale = tuple[Callable[[Floats], Floats], Callable[[Floats], Floats]]
_FISHER_Z: _Scale = (lambda r: np.arctanh(r / 100), lambda z: 100 * np.tanh(z))
_LOG: _Scale = (np.log, np.exp)


def clopper_pearson(right: int, n: int) -> Interval:
    """Return the exact binomial 95% interval, in percent, for `right` successes in `n` trials."""
    low = betaincinv(right, n - right + 1, _TAIL) if right > 0 else 0
    high = betaincinv(right + 1, n - right, 1 - _TAIL) if right < n else 1
    return 100 * float(low), 100 * float(high)


def t_quantile(df: float, alpha: float = 2 * _TAIL) -> float:
    """Return the two-sided critical value of Student's t with `df` degrees of freedom."""
    return -float(stdtrit(df, alpha / 2))


def is_exact(metrics: Sequence[Metric], splits: Sequence[Answers]) -> bool:
    """Return whether an exact binomial interval applies: accuracy over independent rows of one split."""
    if [metric.name for metric in metrics] != ["accuracy"] or len(splits) != 1:
        return False
    groups = [example.group for example in splits[0].examples if example.group is not None]
    return len(groups) == len(set(groups))


def headline_interval(score: float, metrics: Sequence[Metric], splits: Sequence[Answers]) -> Interval | None:
    """Return the 95% interval of a run's headline score, or None if it is undefined.

    Args:
        score: The mean of `metrics` over `splits`.
        metrics: The headline metrics, which are all of one family.
        splits: The run's predictions and gold labels on each scored split.
    """
    return headline_intervals([(score, splits)], metrics)[0]


def headline_intervals(
    runs: Sequence[tuple[float, Sequence[Answers]]], metrics: Sequence[Metric]
) -> list[Interval | None]:
    """Return the `headline_interval` of several runs on the same rows, from one shared bootstrap.

    Args:
        runs: Each run's score, and its predictions on each split.
        metrics: The headline metrics, which are all of one family.
    """
    _, first = runs[0]
    if is_exact(metrics, first):
        return [clopper_pearson(round(score / 100 * len(first[0])), len(first[0])) for score, _ in runs]
    units = [ResamplingUnits(answers, stream) for stream, answers in enumerate(first)]
    by_split = []
    for position, split_units in enumerate(units):
        measures = [(metric, splits[position]) for _, splits in runs for metric in metrics]
        by_split.append(split_units.resample(measures, pseudo_count=metrics[0].family == "counted"))
    by_run = np.split(np.array(by_split), len(runs), axis=1)
    num_units = min(split_units.count for split_units in units)
    return [
        _bootstrap_interval(score, replicates.mean(axis=(0, 1)), metrics[0], first[0].task, num_units)
        for (score, _), replicates in zip(runs, by_run, strict=True)
    ]


def _bootstrap_interval(
    score: float, replicates: Floats, metric: Metric, task: Task, num_units: int
) -> Interval | None:
    """Turn a score's bootstrap replicates into the kind of interval that suits the metric.

    Counted metrics get a percentile interval. Correlations get a t interval on Fisher's z scale, and errors
    get one on the log scale.
    """
    match metric.family:
        case "counted":
            pessimistic, optimistic = replicates
            low, high = np.quantile(pessimistic, _TAIL), np.quantile(optimistic, 1 - _TAIL)
            if metric.name == "macro_f1" and len(task.classes) > _FEW_CLASSES:
                # A small class's F1 is biased low, and over many classes the noise averages out while
                # the bias stays. The bootstrap adds it again, so the upper end moves by twice the bias.
                high = min(high + 2 * max(score - replicates.mean(), 0), 100)
            return min(float(low), score), max(float(high), score)
        case "correlation":
            return _t_interval(score, replicates, num_units, _FISHER_Z)
        case "error":
            return _t_interval(score, replicates, num_units, _LOG)


def suite_interval(
    score: float, tasks: Sequence[tuple[Sequence[Metric], Sequence[Answers]]]
) -> Interval | None:
    """Return the 95% bootstrap t interval of a score that is the mean of several tasks' headlines.

    Args:
        score: The mean over the tasks.
        tasks: Each task's headline metrics, and the predictions on each of its splits.

    Returns:
        The interval, or None if a split has fewer than two independent units.
    """
    units: list[ResamplingUnits] = []
    headlines = []
    for metrics, splits in tasks:
        by_split = []
        for answers in splits:
            units.append(ResamplingUnits(answers, stream=len(units)))
            by_split.append(units[-1].resample([(metric, answers) for metric in metrics]))
        headlines.append(np.mean(by_split, axis=(0, 1)))
    num_units = min(split_units.count for split_units in units)
    if num_units < 2:
        return None
    standard_error = math.sqrt(bootstrap_variance(np.mean(headlines, axis=0), num_units))
    one_row = 100 / sum(len(answers) for _, splits in tasks for answers in splits)
    half_width = t_quantile(num_units - 1) * max(standard_error, one_row)
    return score - half_width, min(score + half_width, 100)


def _t_interval(score: float, replicates: Floats, units: int, scale: _Scale) -> Interval | None:
    """Return a t interval with a bootstrap standard error, computed on a scale without bounds.

    The result is None for fewer than two units, and for a perfect score, which is infinite on that scale.
    """
    to_scale, from_scale = scale
    with np.errstate(all="ignore"):
        centre, scaled = to_scale(np.array(score)), to_scale(replicates)
    if units < 2 or not (np.isfinite(centre) and np.isfinite(scaled).all()):
        return None
    half_width = t_quantile(units - 1) * math.sqrt(bootstrap_variance(scaled, units))
    low, high = from_scale(centre - half_width), from_scale(centre + half_width)
    return min(float(low), score), max(float(high), score)
