"""How far a difference of mean scores could move on other seeds and other rows.

Testing over seeds alone takes the rows for the whole world, and testing over rows alone takes the seeds
for the method. Either finds wins between equal methods several times as often as it claims.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from gluetune.analysis.intervals import student_quantile
from gluetune.analysis.resampling import resampled_variance
from gluetune.tasks.metrics import Floats

ALPHA = 0.05

#: A gap of this many half-widths is found four times in five: (1.96 + 0.84) / 1.96.
_DETECTABLE = 1.43
_MOST_SEEDS = 1000
_LEAST_P = 1e-16
_HALVINGS = 40


class Side(NamedTuple):
    """One method's runs: their scores [runs], and their scores under shared weights [runs, resamples]."""

    scores: Floats
    resampled: Floats


class _Seeds(NamedTuple):
    """What a side with several runs adds to the variance of its mean."""

    runs: int
    variance: float
    #: Seeds that differ on single rows. The variance over seeds and that over rows both contain it.
    seed_by_row: float


@dataclass(frozen=True)
class Noise:
    seeds: tuple[_Seeds, ...]
    #: The variance of the difference over samples of rows, with the seeds held fixed.
    row_variance: float
    units: int
    #: What one row is worth. No deviation is taken to be smaller, even between identical runs.
    one_row: float

    @classmethod
    def of(cls, a: Side, b: Side | None = None, *, units: int, one_row: float) -> Self:
        """The noise in the mean of `a` minus that of `b` or, without `b`, in the mean of `a`."""
        if units < 2:
            return cls((), math.inf, units, one_row)
        gaps = a.resampled.mean(axis=0) - (0 if b is None else b.resampled.mean(axis=0))
        seeds = [_seeds(side, units) for side in (a, b) if side is not None and len(side.scores) > 1]
        return cls(tuple(seeds), resampled_variance(gaps, units), units, one_row)

    @property
    def seed_variance(self) -> float:
        return sum(side.variance for side in self.seeds)

    @property
    def seed_freedom(self) -> float:
        """Welch's degrees of freedom, as if no side had more seeds than the one with the fewest."""
        shares = (side.variance / self.seed_variance for side in self.seeds)
        return (min(side.runs for side in self.seeds) - 1) / sum(share**2 for share in shares)

    @property
    def lasting_variance(self) -> float:
        """The part of `row_variance` that no number of seeds would remove."""
        return max(0.0, self.row_variance - _seed_by_row(self.seeds))

    def reach(self, alpha: float = ALPHA) -> float:
        """Half the width of the interval. It is infinite for a lone unit.

        Seeds and rows each keep their own quantile. Pooling the degrees of freedom would let many rows
        vouch for a variance that was estimated from two seeds.
        """
        if self.units < 2:
            return math.inf
        t_row = student_quantile(self.units - 1, alpha)
        both = t_row**2 * self.lasting_variance
        if self.seed_variance > 0:
            both += student_quantile(self.seed_freedom, alpha) ** 2 * self.seed_variance
        return math.sqrt(max(both, t_row**2 * max(self.row_variance, self.one_row**2)))

    def p(self, gap: float) -> float:
        """The α at which the interval around `gap` just touches zero."""
        low, high = _LEAST_P, 1.0
        for _ in range(_HALVINGS):
            middle = math.sqrt(low * high)
            low, high = (low, middle) if self.reach(middle) < abs(gap) else (middle, high)
        return high

    def detectable(self, alpha: float = ALPHA) -> float:
        """The true gap that these seeds and rows would find about four times in five."""
        return _DETECTABLE * self.reach(alpha)

    def seeds_to_detect(self, gap: float, alpha: float = ALPHA) -> int | None:
        """Roughly how many runs a side would make `gap` detectable, or None if only more rows would."""
        if not self.seeds:
            return None
        counts = range(min(side.runs for side in self.seeds) + 1, _MOST_SEEDS + 1)
        enough = bisect_left(counts, True, key=lambda count: self._with(count).detectable(alpha) <= abs(gap))
        return counts[enough] if enough < len(counts) else None

    def _with(self, count: int) -> Self:
        def grown(side: _Seeds) -> _Seeds:
            share = min(side.runs / count, 1)
            return _Seeds(max(side.runs, count), side.variance * share, side.seed_by_row * share)

        seeds = tuple(map(grown, self.seeds))
        return replace(self, seeds=seeds, row_variance=self.lasting_variance + _seed_by_row(seeds))


def _seeds(side: Side, units: int) -> _Seeds:
    count = len(side.scores)
    departures = side.resampled - side.resampled.mean(axis=0)
    seed_by_row = sum(resampled_variance(run, units) for run in departures) / (count - 1)
    return _Seeds(count, float(side.scores.var(ddof=1)) / count, seed_by_row / count)


def _seed_by_row(seeds: Sequence[_Seeds]) -> float:
    return sum(side.seed_by_row for side in seeds)
