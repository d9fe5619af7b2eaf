"""FZOO, zeroth-order optimisation with several normalised probes a step (Dang et al. 2025)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gluetune.core.forward import Clock
from gluetune.methods.zeroth_order import FzooOptions
from gluetune.methods.zeroth_order.base import BASE_RATE, ZerothOrderStep, long_run_factor
from gluetune.methods.zeroth_order.directions import Dense, Direction, Perturbation
from gluetune.methods.zeroth_order.noise import Rows
from gluetune.methods.zeroth_order.probed_loss import ProbedLoss

# The usual standard deviation of the slopes over the directions, in units of 1 / reach, on batches of 16.
_USUAL_SLOPE = 0.04


class Fzoo(ZerothOrderStep):
    """Probes N directions uᵢ with entries of ±1, and scales the update by the spread of their losses.

    With `lᵢ = L(θ + εuᵢ)` and σ their standard deviation, `θ ← θ − η Σᵢ (lᵢ − L₀) uᵢ / Nσ`.

    This is the form of the authors' code; the paper also divides by ε, and has N − 1 in σ. Where the lᵢ tie,
    that code divides by zero, and this step moves nothing.
    """

    options: FzooOptions

    def direction(self, probe: ProbedLoss, step: int, index: int = 0) -> Direction:
        weights = self.active.items()
        return {name: self.noise(weight, step, name, index, kind="signs") for name, weight in weights}

    def update(self, probe: ProbedLoss, clock: Clock) -> float:
        directions = [self.direction(probe, clock.step, index) for index in range(self.options.directions)]
        centre = probe()
        losses = np.array([probe(direction, self.options.scale) for direction in directions])
        rounding = max((torch.finfo(weight.dtype).eps for weight in self.active.values()), default=0.0)
        std = losses.std() if losses.std() > rounding * abs(losses).max() else 0.0
        if self.count_tie(float(std)):
            weights = ((losses - centre) / (len(losses) * std)).tolist()
            estimate = {
                name: _weighted_sum([delta[name] for delta in directions], weights) for name in self.active
            }
            self.descend(estimate, 1.0)
        return centre

    def rate_for(self, reach: float) -> float:
        """Return the default rate. A step is worth N of MeZO's, with their slopes divided by σ."""
        count = self.options.directions
        return BASE_RATE * _USUAL_SLOPE * reach * count * long_run_factor(count * self.recipe.steps)


def _weighted_sum(deltas: Sequence[Perturbation], weights: Sequence[float]) -> Perturbation:
    def draw(rows: Rows) -> Tensor:
        total = deltas[0](rows).mul_(weights[0])
        for delta, weight in zip(deltas[1:], weights[1:], strict=True):
            total.add_(delta(rows), alpha=weight)
        return total

    return Dense(draw)
