"""The paired permutation test between two single runs.

If neither run is better, swapping their predictions on any unit leaves the gap's distribution unchanged.
"""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from scipy.special import bdtr

from gluetune.analysis.bootstrap import RESAMPLES
from gluetune.analysis.intervals import is_exact
from gluetune.analysis.significance.paired import BootstrappedRun
from gluetune.tasks.metrics import Floats

#: Enough permutations that the smallest possible p-value survives the Holm correction for all the pairs.
_DRAWS_PER_PAIR = 40
_ROUNDING = 1e-9


def can_permute(run: BootstrappedRun) -> bool:
    """Return whether the permutation test applies: the run is on one task, scored by no correlation.

    A correlation's sums are of values centred or ranked within one run, so two runs cannot exchange them.
    """
    first = run.parts[0]
    one_task = all(part.answers.task.name == first.answers.task.name for part in run.parts)
    return one_task and first.metrics[0].family != "correlation"


def permutation_tests(
    pairs: Sequence[tuple[BootstrappedRun, BootstrappedRun]], num_tests: int
) -> list[float]:
    """Return the two-sided p-value of each pair of runs, which are all scored on the same rows.

    `num_tests` counts all the tests in the family, and sets how many permutations are drawn.
    """
    if not pairs:
        return []
    parts = pairs[0][0].parts
    if is_exact(parts[0].metrics, [part.answers for part in parts]):
        return [_mcnemar(a, b) for a, b in pairs]
    draws = max(RESAMPLES, _DRAWS_PER_PAIR * num_tests)
    gaps = np.array([[abs(a.score - b.score)] for a, b in pairs])
    as_large = np.zeros(len(pairs))
    for splits in zip(*(_permuted_gaps(pairs, split, draws) for split in range(len(parts))), strict=True):
        as_large += (abs(np.mean(splits, axis=0)) >= gaps * (1 - _ROUNDING) - _ROUNDING).sum(axis=1)
    return ((1 + as_large) / (1 + draws)).tolist()


def _mcnemar(a: BootstrappedRun, b: BootstrappedRun) -> float:
    """Return the p-value of McNemar's exact test, which is the permutation test for accuracy."""
    right_a, right_b = (run.metrics[0].tally(run.parts[0].answers).rows.toarray()[:, 0] for run in (a, b))
    only_a, only_b = int((right_a > right_b).sum()), int((right_b > right_a).sum())
    return min(1.0, 2 * float(bdtr(min(only_a, only_b), only_a + only_b, 0.5)))


def _permuted_gaps(
    pairs: Sequence[tuple[BootstrappedRun, BootstrappedRun]], split: int, draws: int
) -> Iterator[Floats]:
    """Yield batches of the score gaps on one split after random swaps of units, [pairs, draws]."""
    runs = dict.fromkeys(run for pair in pairs for run in pair)
    first = pairs[0][0].parts[split]
    measures = {(run, metric): (metric, run.parts[split].answers) for run in runs for metric in first.metrics}
    totals = {key: metric.tally(answers).rows.sum(axis=0) for key, (metric, answers) in measures.items()}
    for batch in first.units.random_halves(list(measures.values()), draws):
        halves = dict(zip(measures, batch, strict=True))
        gaps = np.zeros((len(pairs), len(batch[0])))
        for (row, (a, b)), metric in product(enumerate(pairs), first.metrics):
            moved = halves[b, metric] - halves[a, metric]
            swapped = np.array([totals[a, metric] + moved, totals[b, metric] - moved])
            score_a, score_b = np.nan_to_num(metric.of_sums(swapped))
            gaps[row] += (score_a - score_b) / len(first.metrics)
        yield gaps
