"""The Bayesian bootstrap, which scores a split again under random weights.

Each unit (a group of rows, or else a row) gets an Exp(1) weight. Unlike drawing rows with replacement, this
never makes a rare class vanish. The weights depend on the split alone, so all runs and metrics share them,
and the difference between two runs' bootstrap replicates is paired.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy.sparse import csr_array, hstack

from gluetune.tasks.metrics import Answers, Floats, Metric

RESAMPLES = 10_000
#: More units than this are assigned at random to this many blocks, which are resampled in their place.
#: Blocks are as independent as units, and the error that they add to a standard deviation, 0.7%, is
#: what 10,000 resamples have anyway.
MAX_BLOCKS = 10_000

_BATCH_SIZE = 500
_SEED = 20_180_420
#: Above this fraction of non-zero sums, a dense matrix product is the faster one.
_DENSE_FRACTION = 0.03

#: A metric and the answers that it reads.
Measure = tuple[Metric, Answers]
_Fill = Callable[[np.random.Generator, Floats], None]


def _exponentials(generator: np.random.Generator, weights: Floats) -> None:
    generator.standard_exponential(out=weights)


def _coin_flips(generator: np.random.Generator, weights: Floats) -> None:
    """Fill `weights` with zeros and ones, each with probability one half."""
    random_bytes = np.frombuffer(generator.bytes(weights.size // 8 + 1), dtype=np.uint8)
    weights[:] = np.unpackbits(random_bytes, count=weights.size).reshape(weights.shape)


class ResamplingUnits:
    """The independent units of one split (its groups of rows, or else its rows), ready to be resampled.

    Splits with different values of `stream` get independent weights.
    """

    def __init__(self, answers: Answers, stream: int = 0) -> None:
        first_rows: dict[str, int] = {}
        leaders = [
            row if example.group is None else first_rows.setdefault(example.group, row)
            for row, example in enumerate(answers.examples)
        ]
        distinct, unit_of_row = np.unique(leaders, return_inverse=True)
        self.count = len(distinct)
        self._stream = stream
        block_of_row = np.random.default_rng(_SEED).permutation(self.count)[unit_of_row] % MAX_BLOCKS
        self._members = csr_array((np.ones(len(answers)), (block_of_row, np.arange(len(answers)))))

    def sums(self, metric: Metric, answers: Answers) -> csr_array:
        """Return each block's contribution to the metric's sums, [blocks, sums].

        A block is one unit, unless the split has more than `MAX_BLOCKS` units.
        """
        return self._members @ metric.tally(answers).rows

    def resample(self, measures: Sequence[Measure], *, pseudo_count: bool = False) -> Floats:
        """Return bootstrap replicates of each measure, which may come from several runs on this split.

        Args:
            measures: The metrics to compute, each with the predictions that it reads.
            pseudo_count: Add one more unit of average size, once all wrong and once all right. Reweighting
                cannot invent a mistake that the split lacks, so a perfect score would otherwise get an
                interval of no width. This does for any counted metric what Clopper-Pearson does for accuracy.

        Returns:
            [measures, RESAMPLES] or, with `pseudo_count`, [measures, 2, RESAMPLES], pessimistic first.
        """
        batches = []
        for batch, extra_weight in self._weighted_sums(measures, _exponentials, RESAMPLES):
            scores = []
            for (metric, answers), sums in zip(measures, batch, strict=True):
                if pseudo_count:
                    extra_unit = np.asarray(metric.tally(answers).extremes) / self.count
                    sums = sums + extra_weight[:, None] * extra_unit[:, None, :]
                scores.append(metric.of_sums(sums))
            batches.append(scores)
        return np.concatenate(batches, axis=-1)

    def random_halves(self, measures: Sequence[Measure], draws: int) -> Iterator[list[Floats]]:
        """Yield batches of each measure's sums over random halves of the units, [draws, sums]."""
        return (batch for batch, _ in self._weighted_sums(measures, _coin_flips, draws))

    def _weighted_sums(
        self, measures: Sequence[Measure], fill: _Fill, draws: int
    ) -> Iterator[tuple[list[Floats], Floats]]:
        """Yield batches of each measure's randomly weighted sums, [draws, sums].

        Each batch comes with one more weight per draw, which is for the pseudo-count.
        """
        parts = [self.sums(metric, answers) for metric, answers in measures]
        boundaries = np.cumsum([part.shape[1] for part in parts[:-1]], dtype=int)
        # One product for all measures, because reading the weights costs more than multiplying them.
        sums = hstack(parts, format="csr")
        if sums.nnz > _DENSE_FRACTION * np.prod(sums.shape):
            sums = sums.toarray()
        generator = np.random.default_rng([_SEED, 1 + self._stream])
        weights = np.empty((sums.shape[0] + 1, _BATCH_SIZE))  # Reused, to avoid page faults.
        for done in range(0, draws, _BATCH_SIZE):
            fill(generator, weights)
            wanted = weights[:, : draws - done]
            yield np.split((sums.T @ wanted[1:]).T, boundaries, axis=1), wanted[0].copy()


def bootstrap_variance(resampled: Floats, units: int) -> float:
    """Estimate a score's sampling variance from its bootstrap replicates over `units` units.

    Exp(1) weights understate the variance by the factor (n - 1) / (n + 1), which is corrected here.
    """
    return float(resampled.var() * (units + 1) / (units - 1))
