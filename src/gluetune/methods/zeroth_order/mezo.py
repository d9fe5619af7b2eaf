"""MeZO, memory-efficient zeroth-order SGD (Malladi et al. 2023)."""

from gluetune.core.forward import Clock
from gluetune.methods.zeroth_order import MezoOptions
from gluetune.methods.zeroth_order.base import ZerothOrderStep
from gluetune.methods.zeroth_order.directions import Direction
from gluetune.methods.zeroth_order.probed_loss import ProbedLoss


class Mezo(ZerothOrderStep):
    """Updates `θ ← θ − η (g z + λθ)`, where `z ~ N(0, I)` and `g = (L(θ + εz) − L(θ − εz)) / 2ε`.

    The authors add and subtract εz in place, which lets rounding drift into the weights. Here each probe
    works on a temporary.
    """

    options: MezoOptions

    def direction(self, probe: ProbedLoss, step: int) -> Direction:
        return self.gaussian(step)

    def update(self, probe: ProbedLoss, clock: Clock) -> float:
        direction = self.direction(probe, clock.step)
        slope, loss = self.central_slope(probe, direction)
        self.descend(direction, slope, self.options.weight_decay)
        return loss
