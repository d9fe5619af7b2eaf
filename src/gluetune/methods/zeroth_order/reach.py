"""The length of a method's directions, in the one norm that means the same for every model and part.

The Euclidean norm of Δ is mostly embedding rows that no batch reads, and ignores how strongly the rest act.
So a direction is measured by what it does: its reach is the ε at which θ + εΔ has moved the scores a set way.
"""

import math
from collections.abc import Callable
from statistics import fmean

import torch

from gluetune.errors import UsageError
from gluetune.methods.zeroth_order.directions import Direction
from gluetune.methods.zeroth_order.probed_loss import ProbedLoss

# A KL divergence from an even guess. Between two classes, it is a shift of about 0.4 in the log-odds.
_DISTANCE = 0.02
_FIRST_GUESS, _LARGEST_CORRECTION = 1e-3, 30.0
_ROUGH_ROUNDS, _ROUGH_SHARE = 3, 8
# So far apart that no method holds any of a direction from one trial to the next.
_STEPS_APART = 10**9


def measure_reach(probe: ProbedLoss, direction: Callable[[ProbedLoss, int], Direction], trials: int) -> float:
    """Rough rounds come first, because the scores need not be linear in ε: lora's are quadratic."""
    unmoved = [probe.scores(batch) for batch in probe.batches]

    def distance(trial: int, offset: float) -> float:
        along, each = direction(probe, trial * _STEPS_APART), []
        for batch, before in zip(probe.batches, unmoved, strict=True):
            shift = (probe.scores(batch, along, offset) - before).cpu().double()
            each += probe.model.readouts[batch.task].answer.distance(shift, torch.zeros_like(shift)).tolist()
        return fmean(each)

    rough = trials // _ROUGH_SHARE
    reach, done = _FIRST_GUESS, 0
    for count in [*[rough] * _ROUGH_ROUNDS, trials - rough * _ROUGH_ROUNDS]:
        moved = fmean(distance(trial, reach) for trial in range(done + 1, done + count + 1))
        reach *= min(math.sqrt(_DISTANCE / moved), _LARGEST_CORRECTION) if moved > 0 else _LARGEST_CORRECTION
        done += count
    if not 0 < moved < math.inf:
        raise UsageError(
            "no_rate", "The trained weights do not move the scores, so no rate follows. Give --lr."
        )
    return reach
