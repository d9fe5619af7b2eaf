"""ConMeZO, zeroth-order optimisation in a cone around the momentum (Behric et al. 2025)."""

import math

import torch
from torch import Tensor

from gluetune.core.forward import Clock
from gluetune.methods.zeroth_order import ConmezoOptions
from gluetune.methods.zeroth_order.base import ZerothOrderStep
from gluetune.methods.zeroth_order.directions import Dense, Direction, Perturbation, add_scaled, blocks
from gluetune.methods.zeroth_order.probed_loss import ProbedLoss

_FIRST_MOMENTUM = 0.1
_MIN_NORM = 1e-8


class Conmezo(ZerothOrderStep):
    """Probes in a cone around the momentum: `Δ = √d cos φ · m / ‖m‖ + sin φ · u`, with `u ~ N(0, I)`.

    Then `θ ← θ − η g Δ` and `m ← β m + (1 − β) g Δ`. The authors' code tracks an estimate of ‖m‖; here it
    is measured. Their warm-up has a fixed length, and here it is a fraction of the run.
    """

    options: ConmezoOptions

    def direction(self, probe: ProbedLoss, step: int) -> Direction:
        noise = self.gaussian(step)
        momenta = {name: self.momentum(name) for name in noise}
        norm = math.hypot(*(float(m[rows].norm()) for m in momenta.values() for rows in blocks(m)))
        if norm < _MIN_NORM:
            return noise
        along = math.sqrt(sum(m.numel() for m in momenta.values())) * math.cos(self.options.angle) / norm
        across = math.sin(self.options.angle)

        def combine(m: Tensor, u: Perturbation) -> Perturbation:
            return Dense(lambda rows: u(rows).mul_(across).add_(m[rows], alpha=along))

        return {name: combine(momenta[name], u) for name, u in noise.items()}

    def update(self, probe: ProbedLoss, clock: Clock) -> float:
        direction, beta = self.direction(probe, clock.step), self.beta(clock)
        slope, loss = self.central_slope(probe, direction)
        for name, weight in self.active.items():
            for rows in blocks(weight):
                delta = direction[name](rows)
                add_scaled(weight, rows, delta, -self.lr_of(name) * slope)
                self.momentum(name)[rows].mul_(beta).add_(delta, alpha=(1 - beta) * slope)
        return loss

    def momentum(self, name: str) -> Tensor:
        """Return the momentum m of the parameter `name`, which starts as N(0, I)."""
        if not self.buffers[name]:
            momentum = self.buffers[name]["momentum"] = torch.zeros_like(self.parameters[name])
            self.noise(momentum, name, "momentum").add_to(momentum, 1.0)
        return self.buffers[name]["momentum"]

    def beta(self, clock: Clock) -> float:
        """Return the momentum coefficient β at this step, which rises from 0.1 during the warm-up."""
        final, warmup = self.options.momentum, self.options.warmup * clock.total
        if not warmup or clock.step > warmup:
            return final
        progress = max(0.0, (clock.step - 0.1 * warmup) / (0.9 * warmup))
        return final - (final - _FIRST_MOMENTUM) / (1 + 8 * progress**1.8) ** 3
