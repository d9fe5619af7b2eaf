"""The test of one side against another, from their predictions alone.

A side is a method's runs, one per seed, or a single run:

    ours, theirs = resample([[our_answers], [their_answers]])
    difference([ours], [theirs]).p
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from gluetune.analysis.intervals import Interval
from gluetune.analysis.significance.noise import Noise, Side
from gluetune.analysis.significance.resampled import Resampled, check_same_rows
from gluetune.analysis.significance.swaps import can_swap, swap_tests

Runs = Sequence[Resampled]


@dataclass(frozen=True)
class Difference:
    #: A's mean score minus B's.
    difference: float
    #: None if the rows are all one unit.
    interval: Interval | None
    #: Two-sided, and not corrected for other tests. For one run each it decides, and the interval does not.
    p: float
    noise: Noise


def difference(a: Runs, b: Runs) -> Difference:
    """Raises `UsageError` unless all the runs have the same ids and gold labels."""
    return differences([(a, b)])[0]


def differences(pairs: Sequence[tuple[Runs, Runs]]) -> list[Difference]:
    """`difference` for many pairs on the same rows, which share the cost of the swap tests."""
    check_same_rows([run.parts for run in dict.fromkeys(run for a, b in pairs for run in (*a, *b))])
    sides = [(distinct(a), distinct(b)) for a, b in pairs]
    single = [(a[0], b[0]) for a, b in sides if len(a) == len(b) == 1 and can_swap(a[0])]
    swapped = dict(zip(single, swap_tests(single, among=len(pairs)), strict=True))
    found = []
    for a, b in sides:
        gap, noise = _mean(a) - _mean(b), noise_of(a, b)
        p = swapped.get((a[0], b[0])) if len(a) == len(b) == 1 else None
        found.append(Difference(gap, _around(gap, noise), noise.p(gap) if p is None else p, noise))
    return found


def mean_interval(runs: Runs) -> Interval | None:
    """The 95% interval of one method's mean score, over its seeds and the rows together."""
    return _around(_mean(runs), noise_of(distinct(runs)))


def distinct(runs: Runs) -> Runs:
    """Runs that all predict the same are one run. Their seeds did nothing, so they show no stability."""
    return runs[:1] if all(run.predicts_like(runs[0]) for run in runs[1:]) else runs


def _mean(runs: Runs) -> float:
    return fmean(run.score for run in runs)


def noise_of(*sides: Runs) -> Noise:
    """In one side's mean score, or in the gap between two sides'."""
    first = sides[0][0]
    rows = sum(len(part.answers) for part in first.parts)
    return Noise.of(
        *(
            Side(np.array([run.score for run in side]), np.array([run.draws for run in side]))
            for side in sides
        ),
        units=min(part.units.count for part in first.parts),
        one_row=100 / rows if first.higher_is_better else 0,  # An error has the label's unit, and no steps.
    )


def _around(centre: float, noise: Noise) -> Interval | None:
    reach = noise.reach()
    return (centre - reach, centre + reach) if math.isfinite(reach) else None
