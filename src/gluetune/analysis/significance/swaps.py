"""One run against one other: if neither is better, it cannot matter whose answers a unit is given."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from scipy.special import bdtr

from gluetune.analysis.intervals import is_exact
from gluetune.analysis.resampling import RESAMPLES
from gluetune.analysis.significance.resampled import Resampled
from gluetune.tasks.metrics import Floats

#: The least p that the draws can give has to stay significant under a correction for all the pairs.
_DRAWS_PER_PAIR = 40
_ROUNDING = 1e-9


def can_swap(run: Resampled) -> bool:
    """Correlations are of centred or ranked values, which two runs do not share."""
    first = run.parts[0]
    one_task = all(part.answers.task.name == first.answers.task.name for part in run.parts)
    return one_task and first.metrics[0].family != "correlation"


def swap_tests(pairs: Sequence[tuple[Resampled, Resampled]], among: int) -> list[float]:
    """The p-value of each pair, all on the same rows. `among` counts all the tests that are being made."""
    if not pairs:
        return []
    parts = pairs[0][0].parts
    if is_exact(parts[0].metrics, [part.answers for part in parts]):
        return [_mcnemar(a, b) for a, b in pairs]
    draws = max(RESAMPLES, _DRAWS_PER_PAIR * among)
    gaps = np.array([[abs(a.score - b.score)] for a, b in pairs])
    as_large = np.zeros(len(pairs))
    for splits in zip(*(_swapped_gaps(pairs, split, draws) for split in range(len(parts))), strict=True):
        as_large += (abs(np.mean(splits, axis=0)) >= gaps * (1 - _ROUNDING) - _ROUNDING).sum(axis=1)
    return ((1 + as_large) / (1 + draws)).tolist()


def _mcnemar(a: Resampled, b: Resampled) -> float:
    """The swap test in closed form: only the rows that one run alone gets right can move the gap."""
    earned_a, earned_b = (
        part.metrics[0].tally(part.answers).rows.toarray()[:, 0] for part in (*a.parts, *b.parts)
    )
    only_a, only_b = int((earned_a > earned_b).sum()), int((earned_b > earned_a).sum())
    return min(1.0, 2 * float(bdtr(min(only_a, only_b), only_a + only_b, 0.5)))


def _swapped_gaps(pairs: Sequence[tuple[Resampled, Resampled]], split: int, draws: int) -> Iterator[Floats]:
    """A batch at a time: [pairs, draws] of the difference on one split, with half its units swapped."""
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
