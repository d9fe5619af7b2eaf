"""Measure how strongly random directions act on a model, which sets the default learning rate.

The Euclidean norm of Δ is a poor guide, since it is mostly embedding rows that no batch reads.
"""

import math
from collections.abc import Callable
from statistics import fmean

import torch

from gluetune.errors import UsageError
from gluetune.methods.zeroth_order.directions import Direction
from gluetune.methods.zeroth_order.probed_loss import ProbedLoss

# The target is this KL divergence from a uniform guess. For two classes, the log-odds shift by about 0.4.
_DISTANCE = 0.02
_FIRST_GUESS, _LARGEST_CORRECTION = 1e-3, 30.0
_ROUGH_ROUNDS, _ROUGH_DIVISOR = 3, 8
# Trials use step numbers this far apart, so that no two share a subspace, as nearby steps do in LOZO.
_STEPS_APART = 10**9


def measure_reach(probe: ProbedLoss, direction: Callable[[ProbedLoss, int], Direction], trials: int) -> float:
    """Return the reach of a method's directions: the ε at which θ + εΔ moves the logits by a fixed KL.

    It is refined over a few rounds, because the logits need not be linear in ε. LoRA's are quadratic.

    Args:
        probe: The objective on some training rows.
        direction: Returns the method's direction for a step.
        trials: How many directions to try in all.
    """
    baseline = [probe.scores(batch) for batch in probe.batches]

    def distance(trial: int, offset: float) -> float:
        along, distances = direction(probe, trial * _STEPS_APART), []
        for batch, before in zip(probe.batches, baseline, strict=True):
            shift = (probe.scores(batch, along, offset) - before).cpu().double()
            answer = probe.model.readouts[batch.task].answer
            distances += answer.distance(shift, torch.zeros_like(shift)).tolist()
        return fmean(distances)

    rough = trials // _ROUGH_DIVISOR
    reach, done = _FIRST_GUESS, 0
    for count in [*[rough] * _ROUGH_ROUNDS, trials - rough * _ROUGH_ROUNDS]:
        moved = fmean(distance(trial, reach) for trial in range(done + 1, done + count + 1))
        reach *= min(math.sqrt(_DISTANCE / moved), _LARGEST_CORRECTION) if moved > 0 else _LARGEST_CORRECTION
        done += count
    if not 0 < moved < math.inf:
        cause = "The trained weights do not move the scores, so no default learning rate can be measured."
        raise UsageError("no_rate", f"{cause} Give --lr.")
    return reach
