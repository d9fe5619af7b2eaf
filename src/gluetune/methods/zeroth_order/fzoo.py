"""FZOO (Dang et al. 2025)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gluetune.core.forward import Clock
from gluetune.methods.zeroth_order import FzooOptions
from gluetune.methods.zeroth_order.base import STRIDE, ForwardOnly, patience
from gluetune.methods.zeroth_order.directions import Dense, Direction, Share
from gluetune.methods.zeroth_order.noise import Rows
from gluetune.methods.zeroth_order.probed_loss import ProbedLoss

# The spread of the slopes over the directions, in units of 1 / reach. It is about this on batches of 16.
_USUAL_SLOPE = 0.04


class Fzoo(ForwardOnly):
    """`θ ← θ − η Σᵢ (lᵢ − L₀) uᵢ / Nσ`, where `lᵢ = L(θ + εuᵢ)`, uᵢ has entries ±1, and σ is the lᵢ's spread.

    This is the form of the authors' code; the paper also divides by ε, and has N − 1 in σ. Where the lᵢ tie,
    that code divides by zero, and this step moves nothing.
    """

    options: FzooOptions

    def direction(self, probe: ProbedLoss, step: int, index: int = 0) -> Direction:
        return {name: self.noise(own, step, name, index, kind="signs") for name, own in self.moving.items()}

    def advance(self, probe: ProbedLoss, clock: Clock) -> float:
        directions = [self.direction(probe, clock.step, index) for index in range(self.options.directions)]
        centre = probe()
        losses = np.array([probe(direction, self.options.scale) for direction in directions])
        rounding = max((torch.finfo(own.dtype).eps for own in self.moving.values()), default=0.0)
        spread = losses.std() if losses.std() > rounding * abs(losses).max() else 0.0
        if self.noted(float(spread)):
            weights = ((losses - centre) / (len(losses) * spread)).tolist()
            self.descend(
                {name: _sum([own[name] for own in directions], weights) for name in self.moving}, 1.0
            )
        return centre

    def rate_for(self, reach: float) -> float:
        """A step is worth N of MeZO's, whose slopes it has divided by their spread."""
        count = self.options.directions
        return STRIDE * _USUAL_SLOPE * reach * count * patience(count * self.recipe.steps)


def _sum(shares: Sequence[Share], weights: Sequence[float]) -> Share:
    def draw(rows: Rows) -> Tensor:
        total = shares[0](rows).mul_(weights[0])
        for share, weight in zip(shares[1:], weights[1:], strict=True):
            total.add_(share(rows), alpha=weight)
        return total

    return Dense(draw)
