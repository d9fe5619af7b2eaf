"""MeZO (Malladi et al. 2023)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gluetune.core.axes import Loss, Step
from gluetune.core.batch import Batch
from gluetune.core.passes import Clock
from gluetune.core.seeds import generator
from gluetune.methods.forward_only import MezoOptions


class Mezo(Step):
    """`θ ← θ − η (g z + λθ)`, where `z ~ N(0, I)` and `g = (L(θ + εz) − L(θ − εz)) / 2ε` with dropout off.

    The authors add and subtract εz in place, which lets rounding drift into the weights. Here each
    probe works on a temporary, and z is drawn again from its seed whenever it is needed.
    """

    options: MezoOptions

    @torch.no_grad()
    def __call__(self, loss: Loss, batches: Sequence[Batch], clock: Clock) -> Tensor:
        scale = self.options.scale
        ahead, behind = (self._loss_at(offset, loss, batches, clock) for offset in (scale, -scale))
        slope = (ahead - behind).item() / (2 * scale)
        for name, parameter in self.parameters.items():
            if self.options.weight_decay and parameter.ndim > 1:
                parameter.mul_(1 - self.rate * self.options.weight_decay)
            parameter.add_(self.direction(name, clock), alpha=-self.rate * slope)
        return (ahead + behind) / 2

    def direction(self, name: str, clock: Clock) -> Tensor:
        parameter = self.parameters[name]
        draws = generator(self.seed, "direction", clock.step, name, device=parameter.device)
        return torch.empty_like(parameter).normal_(generator=draws)

    def _loss_at(self, offset: float, loss: Loss, batches: Sequence[Batch], clock: Clock) -> Tensor:
        def shifted(name: str, parameter: nn.Parameter) -> Tensor:
            return self.direction(name, clock).mul_(offset).add_(parameter)

        return torch.cat([loss(batch, dropout=None, weights=shifted) for batch in batches]).mean()
