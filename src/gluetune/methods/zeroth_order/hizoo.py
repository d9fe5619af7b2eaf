"""HiZOO, zeroth-order optimisation with a diagonal Hessian estimate (Zhao et al. 2024)."""

import torch
from torch import Tensor

from gluetune.core.forward import Clock
from gluetune.methods.zeroth_order import HizooOptions
from gluetune.methods.zeroth_order.base import ZerothOrderStep
from gluetune.methods.zeroth_order.directions import Dense, Direction, Perturbation, add_scaled, blocks
from gluetune.methods.zeroth_order.probed_loss import ProbedLoss


class Hizoo(ZerothOrderStep):
    """Probes along `Δ = z / √h`, where h is a running estimate of each value's curvature.

    With `c = |L₊ + L₋ − 2L₀| / 2ε²`, it sets `h ← (1 − α) h + α c h z²` and then, with the new h,
    `θ ← θ − η (g z / √h + λθ)`. The paper derives z² − 1; its pseudo-code and its code have z².
    """

    options: HizooOptions

    def direction(self, probe: ProbedLoss, step: int) -> Direction:
        return self._scaled(self.gaussian(step))

    def update(self, probe: ProbedLoss, clock: Clock) -> float:
        noise, alpha = self.gaussian(clock.step), self.options.smoothing
        centre = probe()
        slope, around = self.central_slope(probe, self._scaled(noise))
        curvature = abs(around - centre) / self.options.scale**2
        for name, weight in self.active.items():
            self.decay(name, self.options.weight_decay)
            for rows in blocks(weight):
                z, h = noise[name](rows), self.curvatures(name)[rows]
                h.addcmul_(h, z.square().mul_(curvature).sub_(1), value=alpha)
                add_scaled(weight, rows, z.mul_(h.rsqrt()), -self.lr_of(name) * slope)
        return centre

    def curvatures(self, name: str) -> Tensor:
        """Return the curvature estimate h of the parameter `name`, which starts at 1."""
        if not self.buffers[name]:
            self.buffers[name]["curvatures"] = torch.ones_like(self.parameters[name])
        return self.buffers[name]["curvatures"]

    def _scaled(self, noise: Direction) -> Direction:
        def combine(z: Perturbation, h: Tensor) -> Perturbation:
            return Dense(lambda rows: z(rows).mul_(h[rows].rsqrt()))

        return {name: combine(z, self.curvatures(name)) for name, z in noise.items()}
