"""LOZO and LOZO-M (Chen et al. 2024)."""

import torch
from torch import Tensor

from gluetune.core.forward import Clock
from gluetune.methods.zeroth_order import LozoMOptions, LozoOptions
from gluetune.methods.zeroth_order.directions import Direction, Kept, LowRank, Share
from gluetune.methods.zeroth_order.mezo import Mezo
from gluetune.methods.zeroth_order.probed_loss import ProbedLoss


class Lozo(Mezo):
    """MeZO along `Δ = U Vᵀ` for each matrix, with a new U in each step and a new V every ν steps.

    The paper divides by the rank; its code, to which its rates belong, does not. On the steps that redraw V,
    that code probes one U and moves along another. Here U and V have separate streams.
    """

    options: LozoOptions

    def direction(self, probe: ProbedLoss, step: int) -> Direction:
        return {name: self.share(name, self.fresh(name, step), step) for name in self.moving}

    def fresh(self, name: str, step: int) -> Tensor:
        """What each step draws anew: a matrix's U, or a vector's z."""
        weight = self.parameters[name]
        like = weight.new_empty(len(weight), self.options.rank) if weight.ndim > 1 else weight
        return self.source(like, step, name)()

    def held(self, name: str, step: int) -> Tensor:
        """V"""
        weight = self.parameters[name]
        like = weight.new_empty(*weight.shape[1:], self.options.rank)
        return self.source(like, step // self.options.interval, name, "held")()

    def share(self, name: str, fresh: Tensor, step: int) -> Share:
        return LowRank(fresh, self.held(name, step)) if self.parameters[name].ndim > 1 else Kept(fresh)


class LozoM(Lozo):
    """`N ← βN + (1 − β) g U` and `W ← W − η (N Vᵀ + λW)`. A new V first takes over: `N ← N V_oldᵀ V / n`."""

    options: LozoMOptions

    def advance(self, probe: ProbedLoss, clock: Clock) -> float:
        step = clock.step
        slope, loss = self.central_slope(probe, self.direction(probe, step))
        averaged = {name: self.share(name, self._average(name, slope, step), step) for name in self.moving}
        self.descend(averaged, 1.0, self.options.weight_decay)
        return loss

    def _average(self, name: str, slope: float, step: int) -> Tensor:
        kept, average = self.kept[name], slope * self.fresh(name, step)
        if kept:
            average = average.lerp(self._carried(name, step), self.options.momentum)
        kept.update(momentum=average, step=torch.tensor(step))
        return average

    def _carried(self, name: str, step: int) -> Tensor:
        """A parameter that sits steps out may have missed the step that redrew V."""
        momentum, last = self.kept[name]["momentum"], int(self.kept[name]["step"])
        if momentum.ndim < 2 or last // self.options.interval == step // self.options.interval:
            return momentum
        old, new = (self.held(name, at).flatten(0, -2) for at in (last, step))
        return momentum @ (old.T @ new) / len(new)
