"""Estimates a published score's margin of error from the score and the number of rows alone.

Papers publish no predictions, so no paired test is possible. Two scores are treated as independent, which
overstates the noise in their gap, because systems tend to miss the same rows.
"""

import math
from statistics import NormalDist

from gluetune.analysis.intervals import Interval, clopper_pearson
from gluetune.analysis.published.rows import ResultRow
from gluetune.tasks.catalog import BENCHMARKS

_Z = NormalDist().inv_cdf(0.975)
_OTHER_SPLITS = {("glue/sst2", "sst-test"): 1821, ("glue/rte", "half-validation"): 139}
_ACCEPTABLE_IN_COLA = 721 / 1043


def rows_scored(task: str, split: str) -> int | None:
    """Return the official number of rows in a split, or None if it is unknown."""
    sizes = BENCHMARKS[task].sizes if task in BENCHMARKS else {}
    family = sum(size for name, size in sizes.items() if name.partition("_")[0] == split)
    return sizes.get(split) or family or _OTHER_SPLITS.get((task, split))


def margin(row: ResultRow) -> float | None:
    """Return half the width of the score's 95% interval, or None if its metric or split rules that out."""
    n = rows_scored(row.task, row.split)
    full_scale = _error_rate_at_zero(row)
    if n is None or full_scale is None:
        return None
    wrong = min((1 - row.score / 100) * full_scale, 1)
    # Agresti and Coull's pseudo-counts, two of each outcome, keep a perfect score from looking exact.
    wrong = (wrong * n + 2) / (n + 4)
    return 100 * _Z * math.sqrt(wrong * (1 - wrong) / (n + 4)) / full_scale


def interval(row: ResultRow) -> Interval | None:
    """Return the score's 95% interval if it can be known. Accuracy gets the exact one, as a run does."""
    n, half_width = rows_scored(row.task, row.split), margin(row)
    if n is None or half_width is None:
        return None
    low, high = row.score - half_width, row.score + half_width
    if row.metric == "accuracy":
        low, high = clopper_pearson(round(row.score / 100 * n), n)
    return round(low, 2), round(high, 2)


def margin_of_gap(one: ResultRow, other: ResultRow) -> float | None:
    """Return the 95% margin of error of the gap between two scores, or None if it is unknown."""
    first, second = margin(one), margin(other)
    return None if first is None or second is None else math.hypot(first, second)


def significantly_above(one: ResultRow, other: ResultRow) -> bool:
    """Return whether the first score exceeds the second by more than their gap's margin of error."""
    noise = margin_of_gap(one, other)
    return noise is not None and one.score - other.score > noise


def _error_rate_at_zero(row: ResultRow) -> float | None:
    """Return the fraction of wrong rows at which the metric falls from 100 to 0, or None if unknown."""
    if row.metric == "accuracy":
        return 1.0
    if (row.task, row.split, row.metric) == ("glue/cola", "validation", "mcc"):
        # Where each class is predicted as often as it occurs, MCC is 1 - errors / errors by chance.
        return 2 * _ACCEPTABLE_IN_COLA * (1 - _ACCEPTABLE_IN_COLA)
    return None
