"""Tests whether the scores of two sides differ, from their predictions alone.

A side is a method's runs, one per seed, or a single run:

    ours, theirs = paired_bootstrap([[our_answers], [their_answers]])
    difference([ours], [theirs]).p
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from gluetune.analysis.intervals import Interval
from gluetune.analysis.significance.paired import BootstrappedRun, check_same_rows
from gluetune.analysis.significance.permutation import can_permute, permutation_tests
from gluetune.analysis.significance.variance import SeedScores, VarianceComponents

Runs = Sequence[BootstrappedRun]


@dataclass(frozen=True)
class Difference:
    """The result of testing side A against side B."""

    #: A's mean score minus B's.
    difference: float
    #: The 95% confidence interval, or None if all the rows are in one group.
    interval: Interval | None
    #: Two-sided and unadjusted. Between single runs it comes from a permutation test, and so may disagree
    #: with the interval.
    p: float
    noise: VarianceComponents


def difference(a: Runs, b: Runs) -> Difference:
    """Test the mean score of the runs `a` against that of the runs `b`.

    Raises:
        UsageError: The runs do not all have the same ids and gold labels.
    """
    return differences([(a, b)])[0]


def differences(pairs: Sequence[tuple[Runs, Runs]]) -> list[Difference]:
    """Test several pairs of sides on the same rows, in less time than a `difference` for each takes.

    Two single runs get a permutation test where the metric allows it. Other pairs get a t test whose variance
    covers both the seeds and the rows.
    """
    check_same_rows([run.parts for run in dict.fromkeys(run for a, b in pairs for run in (*a, *b))])
    sides = [(distinct_runs(a), distinct_runs(b)) for a, b in pairs]
    single = [(a[0], b[0]) for a, b in sides if len(a) == len(b) == 1 and can_permute(a[0])]
    permutation_p = dict(zip(single, permutation_tests(single, num_tests=len(pairs)), strict=True))
    results = []
    for a, b in sides:
        gap, noise = _mean(a) - _mean(b), variance_components(a, b)
        p = permutation_p.get((a[0], b[0])) if len(a) == len(b) == 1 else None
        results.append(Difference(gap, _interval_around(gap, noise), noise.p(gap) if p is None else p, noise))
    return results


def mean_interval(runs: Runs) -> Interval | None:
    """Return the 95% interval of one method's mean score, over its seeds and the rows together."""
    return _interval_around(_mean(runs), variance_components(distinct_runs(runs)))


def distinct_runs(runs: Runs) -> Runs:
    """Return only the first run if all of them predict the same, and otherwise all the runs.

    In identical runs the seed had no effect, so they are no evidence that a method is stable.
    """
    return runs[:1] if all(run.predicts_like(runs[0]) for run in runs[1:]) else runs


def _mean(runs: Runs) -> float:
    return fmean(run.score for run in runs)


def variance_components(*sides: Runs) -> VarianceComponents:
    """Estimate the variance components of one side's mean score, or of the gap between two sides."""
    first = sides[0][0]
    rows = sum(len(split.answers) for split in first.parts)
    # An error metric is continuous and has the label's unit, so one row has no fixed effect on it.
    one_row = 100 / rows if first.higher_is_better else 0
    scores = [
        SeedScores(np.array([run.score for run in side]), np.array([run.replicates for run in side]))
        for side in sides
    ]
    return VarianceComponents.of(
        *scores, units=min(split.units.count for split in first.parts), one_row=one_row
    )


def _interval_around(centre: float, noise: VarianceComponents) -> Interval | None:
    half_width = noise.half_width()
    return (centre - half_width, centre + half_width) if math.isfinite(half_width) else None
