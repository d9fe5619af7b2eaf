"""Scores under random reweighting of a split: the Bayesian bootstrap.

Each unit (a group of rows, or else a row) gets an Exp(1) weight. Unlike drawing rows with replacement,
this never makes a rare class vanish. The weights depend on the split alone, so all runs and metrics
share them, and the difference between two runs' resampled scores is paired.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy.sparse import csr_array, hstack

from gluetune.tasks.metrics import Answers, Floats, Metric

RESAMPLES = 10_000
#: More units than this are dealt at random into this many blocks, which are resampled in their place.
#: Blocks are as independent as units, and the error that they add to a standard deviation, 0.7%, is
#: what 10,000 resamples have anyway.
MAX_BLOCKS = 10_000

_AT_A_TIME = 500
_SEED = 20_180_420
_WORTH_DENSE = 0.03

#: A metric and the answers that it reads.
Measure = tuple[Metric, Answers]
_Fill = Callable[[np.random.Generator, Floats], None]


def _exponentials(generator: np.random.Generator, weights: Floats) -> None:
    generator.standard_exponential(out=weights)


def _coins(generator: np.random.Generator, weights: Floats) -> None:
    eights = np.frombuffer(generator.bytes(weights.size // 8 + 1), dtype=np.uint8)
    weights[:] = np.unpackbits(eights, count=weights.size).reshape(weights.shape)


class Units:
    """The independent units of one split. Splits with different `stream`s get independent weights."""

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
        """[blocks, sums]. Up to `MAX_BLOCKS` units, a block is a unit."""
        return self._members @ metric.tally(answers).rows

    def resample(self, measures: Sequence[Measure]) -> Floats:
        """[measures, RESAMPLES]. The measures may come from several runs on this split."""
        return np.hstack(
            [
                [metric.of_sums(sums) for (metric, _), sums in zip(measures, batch, strict=True)]
                for batch, _ in self._weighted_sums(measures)
            ]
        )

    def resample_with_phantom(self, measures: Sequence[Measure]) -> Floats:
        """[measures, 2, RESAMPLES]: with one more unit of average size, wholly wrong and wholly right.

        Reweighting cannot invent a mistake that the split lacks, so it gives a perfect score an interval
        of no width. The phantom does for any counted metric what Clopper-Pearson does for accuracy.
        """
        phantoms = [np.asarray(metric.tally(answers).extremes) / self.count for metric, answers in measures]
        batches = [
            [
                metric.of_sums(sums + weight[:, None] * phantom[:, None, :])
                for (metric, _), sums, phantom in zip(measures, batch, phantoms, strict=True)
            ]
            for batch, weight in self._weighted_sums(measures)
        ]
        return np.concatenate(batches, axis=-1)

    def random_halves(self, measures: Sequence[Measure], draws: int) -> Iterator[list[Floats]]:
        """A batch at a time: each measure's [draws, sums] over the units for which a coin fell heads."""
        return (batch for batch, _ in self._weighted_sums(measures, _coins, draws))

    def _weighted_sums(
        self, measures: Sequence[Measure], fill: _Fill = _exponentials, draws: int = RESAMPLES
    ) -> Iterator[tuple[list[Floats], Floats]]:
        """A batch at a time: each measure's [resamples, sums], and the phantom's weights."""
        parts = [self.sums(metric, answers) for metric, answers in measures]
        boundaries = np.cumsum([part.shape[1] for part in parts[:-1]], dtype=int)
        # One product for all measures, because reading the weights costs more than multiplying them.
        sums = hstack(parts, format="csr")
        if sums.nnz > _WORTH_DENSE * np.prod(sums.shape):
            sums = sums.toarray()
        generator = np.random.default_rng([_SEED, 1 + self._stream])
        weights = np.empty((sums.shape[0] + 1, _AT_A_TIME))  # Reused, as fresh memory is slow to touch.
        for done in range(0, draws, _AT_A_TIME):
            fill(generator, weights)
            wanted = weights[:, : draws - done]
            yield np.split((sums.T @ wanted[1:]).T, boundaries, axis=1), wanted[0].copy()


def resampled_variance(resampled: Floats, units: int) -> float:
    """The variance of a score over samples of this many units, which Exp(1) weights understate."""
    return float(resampled.var() * (units + 1) / (units - 1))
