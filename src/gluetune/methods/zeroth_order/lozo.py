"""LOZO and LOZO-M, zeroth-order optimisation along low-rank directions (Chen et al. 2024)."""

import torch
from torch import Tensor

from gluetune.core.forward import Clock
from gluetune.methods.zeroth_order import LozoMOptions, LozoOptions
from gluetune.methods.zeroth_order.directions import Cached, Direction, LowRank, Perturbation
from gluetune.methods.zeroth_order.mezo import Mezo
from gluetune.methods.zeroth_order.probed_loss import ProbedLoss


class Lozo(Mezo):
    """Runs MeZO along `Δ = U Vᵀ` for each matrix, with a new U in each step and a new V every ν steps.

    The paper divides by the rank; its code, to which its rates belong, does not. On the steps that redraw V,
    that code probes one U and moves along another. Here U and V have separate streams.
    """

    options: LozoOptions

    def direction(self, probe: ProbedLoss, step: int) -> Direction:
        return {name: self._perturbation(name, self.left_factor(name, step), step) for name in self.active}

    def left_factor(self, name: str, step: int) -> Tensor:
        """Return the noise that each step draws anew: a matrix's U, `[rows, rank]`, or a vector's z."""
        weight = self.parameters[name]
        like = weight.new_empty(len(weight), self.options.rank) if weight.ndim > 1 else weight
        return self.noise_source(like, step, name)()

    def right_factor(self, name: str, step: int) -> Tensor:
        """Return a matrix's V, `[columns, rank]`, which stays the same for `interval` steps."""
        weight = self.parameters[name]
        like = weight.new_empty(*weight.shape[1:], self.options.rank)
        return self.noise_source(like, step // self.options.interval, name, "held")()

    def _perturbation(self, name: str, left: Tensor, step: int) -> Perturbation:
        return LowRank(left, self.right_factor(name, step)) if left.ndim > 1 else Cached(left)


class LozoM(Lozo):
    """Runs LOZO with a low-rank momentum: `N ← βN + (1 − β) g U` and `W ← W − η (N Vᵀ + λW)`.

    When V is redrawn, the momentum is first projected onto it: `N ← N V_oldᵀ V / n`.
    """

    options: LozoMOptions

    def update(self, probe: ProbedLoss, clock: Clock) -> float:
        step = clock.step
        slope, loss = self.central_slope(probe, self.direction(probe, step))
        momenta = {name: self._update_momentum(name, slope, step) for name in self.active}
        averaged = {name: self._perturbation(name, momentum, step) for name, momentum in momenta.items()}
        self.descend(averaged, 1.0, self.options.weight_decay)
        return loss

    def _update_momentum(self, name: str, slope: float, step: int) -> Tensor:
        buffers, average = self.buffers[name], slope * self.left_factor(name, step)
        if buffers:
            average = average.lerp(self._projected_momentum(name, step), self.options.momentum)
        buffers.update(momentum=average, step=torch.tensor(step))
        return average

    def _projected_momentum(self, name: str, step: int) -> Tensor:
        """Return the momentum in this step's subspace, even if V changed while it was frozen."""
        momentum, last = self.buffers[name]["momentum"], int(self.buffers[name]["step"])
        if momentum.ndim < 2 or last // self.options.interval == step // self.options.interval:
            return momentum
        old, new = (self.right_factor(name, at).flatten(0, -2) for at in (last, step))
        return momentum @ (old.T @ new) / len(new)
