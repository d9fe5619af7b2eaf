"""Estimates how much a difference of mean scores varies over random seeds and over samples of rows.

A test over seeds alone ignores that the rows are a sample, and a test over rows alone ignores that the seeds
are. Either has a false-positive rate of several times its nominal level.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from gluetune.analysis.bootstrap import bootstrap_variance
from gluetune.analysis.intervals import t_quantile
from gluetune.tasks.metrics import Floats

ALPHA = 0.05

#: A true gap of this many half-widths is detected with 80% power: (1.96 + 0.84) / 1.96.
_DETECTABLE = 1.43
_MAX_SEEDS = 1000
_MIN_P = 1e-16
_BISECTIONS = 40


class SeedScores(NamedTuple):
    """One method's scores, [runs], and their paired bootstrap replicates, [runs, resamples]."""

    scores: Floats
    replicates: Floats


class _SeedVariance(NamedTuple):
    """The variance that one side's seeds contribute to its mean score."""

    runs: int
    variance: float
    #: The seed-by-row interaction. The variance over seeds and the variance over rows both contain it.
    interaction: float


@dataclass(frozen=True)
class VarianceComponents:
    """The variance of a mean score or of a gap, in two components: one from seeds and one from rows."""

    seeds: tuple[_SeedVariance, ...]
    #: The variance of the difference over samples of rows, with the seeds held fixed.
    row_variance: float
    units: int
    #: How far one row moves the score. It is a floor for the standard error, even between identical runs.
    one_row: float

    @classmethod
    def of(cls, a: SeedScores, b: SeedScores | None = None, *, units: int, one_row: float) -> Self:
        """Estimate the components for the mean of `a` minus that of `b` or, without `b`, for `a`'s mean.

        Args:
            a: The scores of one side.
            b: The scores of the other side, under the same bootstrap weights.
            units: The number of independent rows, or groups of rows.
            one_row: How far one row moves the score.
        """
        if units < 2:
            return cls((), math.inf, units, one_row)
        gaps = a.replicates.mean(axis=0) - (0 if b is None else b.replicates.mean(axis=0))
        seeds = [_seed_variance(side, units) for side in (a, b) if side is not None and len(side.scores) > 1]
        return cls(tuple(seeds), bootstrap_variance(gaps, units), units, one_row)

    @property
    def seed_variance(self) -> float:
        return sum(side.variance for side in self.seeds)

    @property
    def seed_df(self) -> float:
        """Welch's degrees of freedom, computed as if each side had as few seeds as the smaller one."""
        fractions = (side.variance / self.seed_variance for side in self.seeds)
        return (min(side.runs for side in self.seeds) - 1) / sum(fraction**2 for fraction in fractions)

    @property
    def irreducible_variance(self) -> float:
        """The part of `row_variance` that would remain with any number of seeds."""
        return max(0.0, self.row_variance - _total_interaction(self.seeds))

    def half_width(self, alpha: float = ALPHA) -> float:
        """Return half the width of the confidence interval at level `alpha`, or infinity for one unit.

        Seeds and rows each get a separate t quantile. Pooling their degrees of freedom would let many rows
        hide the uncertainty of a variance that was estimated from two seeds.
        """
        if self.units < 2:
            return math.inf
        t_row = t_quantile(self.units - 1, alpha)
        squared = t_row**2 * self.irreducible_variance
        if self.seed_variance > 0:
            squared += t_quantile(self.seed_df, alpha) ** 2 * self.seed_variance
        return math.sqrt(max(squared, t_row**2 * max(self.row_variance, self.one_row**2)))

    def p(self, gap: float) -> float:
        """Return the two-sided p-value of `gap`: the α at which its interval just touches zero."""
        low, high = _MIN_P, 1.0
        for _ in range(_BISECTIONS):
            middle = math.sqrt(low * high)
            low, high = (low, middle) if self.half_width(middle) < abs(gap) else (middle, high)
        return high

    def detectable(self, alpha: float = ALPHA) -> float:
        """Return the minimum detectable effect: the true gap that would be found with 80% power."""
        return _DETECTABLE * self.half_width(alpha)

    def seeds_to_detect(self, gap: float, alpha: float = ALPHA) -> int | None:
        """Estimate how many seeds per side would detect `gap`. Return None if it needs more rows."""
        if not self.seeds:
            return None
        counts = range(min(side.runs for side in self.seeds) + 1, _MAX_SEEDS + 1)
        enough = bisect_left(counts, True, key=lambda n: self._with_seeds(n).detectable(alpha) <= abs(gap))
        return counts[enough] if enough < len(counts) else None

    def _with_seeds(self, count: int) -> Self:
        """Return the variance components to expect if each side had at least `count` seeds."""

        def grown(side: _SeedVariance) -> _SeedVariance:
            fraction = min(side.runs / count, 1)
            return _SeedVariance(max(side.runs, count), side.variance * fraction, side.interaction * fraction)

        seeds = tuple(map(grown, self.seeds))
        return replace(self, seeds=seeds, row_variance=self.irreducible_variance + _total_interaction(seeds))


def _seed_variance(side: SeedScores, units: int) -> _SeedVariance:
    """Estimate the variance of a side's mean over seeds, and the seed-by-row interaction within it."""
    count = len(side.scores)
    residuals = side.replicates - side.replicates.mean(axis=0)
    interaction = sum(bootstrap_variance(run, units) for run in residuals) / (count - 1)
    return _SeedVariance(count, float(side.scores.var(ddof=1)) / count, interaction / count)


def _total_interaction(seeds: Sequence[_SeedVariance]) -> float:
    return sum(side.interaction for side in seeds)
