"""How far a score could move on other rows, judged from the score and the number of rows alone.

Papers publish no predictions, so no gap can be tested row by row. Two scores are taken to be
independent, which overstates the noise in their gap: systems tend to miss the same rows.
"""

import math
from statistics import NormalDist

from gluetune.analysis.intervals import Interval, clopper_pearson
from gluetune.analysis.published.entries import Entry
from gluetune.tasks.catalog import BENCHMARKS

_Z = NormalDist().inv_cdf(0.975)
_OTHER_SPLITS = {("glue/sst2", "sst-test"): 1821, ("glue/rte", "half-validation"): 139}
_ACCEPTABLE_IN_COLA = 721 / 1043


def rows_scored(task: str, split: str) -> int | None:
    sizes = BENCHMARKS[task].sizes if task in BENCHMARKS else {}
    family = sum(size for name, size in sizes.items() if name.partition("_")[0] == split)
    return sizes.get(split) or family or _OTHER_SPLITS.get((task, split))


def margin(entry: Entry) -> float | None:
    """Half the width of the score's 95% interval, where the metric lets it be known."""
    n = rows_scored(entry.task, entry.split)
    span = _span(entry)
    if n is None or span is None:
        return None
    wrong = min((1 - entry.score / 100) * span, 1)
    # Two more rows of each outcome, after Agresti and Coull, keep a perfect score from looking exact.
    wrong = (wrong * n + 2) / (n + 4)
    return 100 * _Z * math.sqrt(wrong * (1 - wrong) / (n + 4)) / span


def interval(entry: Entry) -> Interval | None:
    """For an accuracy, the interval that a run with that score would get."""
    n, reach = rows_scored(entry.task, entry.split), margin(entry)
    if n is None or reach is None:
        return None
    low, high = entry.score - reach, entry.score + reach
    if entry.metric == "accuracy":
        low, high = clopper_pearson(round(entry.score / 100 * n), n)
    return round(low, 2), round(high, 2)


def noise_between(one: Entry, other: Entry) -> float | None:
    """The largest gap that the choice of rows explains."""
    first, second = margin(one), margin(other)
    return None if first is None or second is None else math.hypot(first, second)


def clearly_above(one: Entry, other: Entry) -> bool:
    noise = noise_between(one, other)
    return noise is not None and one.score - other.score > noise


def _span(entry: Entry) -> float | None:
    """The share of wrong rows that takes the metric from 100 to 0."""
    if entry.metric == "accuracy":
        return 1.0
    if (entry.task, entry.split, entry.metric) == ("glue/cola", "validation", "mcc"):
        # Where each class is predicted as often as it occurs, MCC is 1 - errors / errors by chance.
        return 2 * _ACCEPTABLE_IN_COLA * (1 - _ACCEPTABLE_IN_COLA)
    return None
