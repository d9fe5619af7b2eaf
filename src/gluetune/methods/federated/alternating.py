"""Which of LoRA's two factors trains when. The mean of products BA is not the product of their means,
unless one factor is the same on every client."""

from typing import Literal, cast

import torch
from torch import Tensor, nn

from gluetune.core.forward import Clock
from gluetune.core.interfaces import Part
from gluetune.core.model import Model
from gluetune.methods.federated import LaLoraOptions
from gluetune.methods.peft.lora import Lora

_TAPS = (1 / 16, 4 / 16, 6 / 16, 4 / 16, 1 / 16)


def _factors(model: Model, name: Literal["a", "b"]) -> list[nn.Parameter]:
    return cast(Lora, model.parts["lora"]).factors(name)


def _resting(model: Model, turn: int) -> list[nn.Parameter]:
    """B goes first, since A has no gradient while B is zero."""
    return _factors(model, "b" if turn % 2 else "a")


class FfaLora(Part):
    """FFA-LoRA (Sun et al. 2024). A keeps LoRA's uniform start, which their ablation finds no different."""

    def attach(self, model: Model) -> None:
        for factor in _factors(model, "a"):
            factor.requires_grad_(False)


class RoLora(Part):
    """RoLoRA (Chen et al. 2025). The turn is the server's round, so a client that missed one agrees."""

    def inactive_parameters(self, model: Model, clock: Clock) -> list[nn.Parameter]:
        return _resting(model, clock.round)


class LaLora(Part):
    """LA-LoRA (2026). The filter runs along the features, after any noise, and never on the head.

    The clipping bound is fixed. The paper takes a median of gradient norms, which is itself private.
    """

    options: LaLoraOptions

    def inactive_parameters(self, model: Model, clock: Clock) -> list[nn.Parameter]:
        return _resting(model, clock.local_step)

    def transform_gradients(self, model: Model) -> None:
        for factors, axis in ((_factors(model, "a"), 1), (_factors(model, "b"), 0)):
            for factor in factors:
                if self.options.smooth and factor.grad is not None:
                    factor.grad = smoothed(factor.grad, axis)


def smoothed(values: Tensor, axis: int) -> Tensor:
    """The binomial filter, with each edge mirrored so that constants stay as they are."""
    length = values.shape[axis]
    edges = values.narrow(axis, 0, 2).flip(axis), values.narrow(axis, length - 2, 2).flip(axis)
    padded = torch.cat([edges[0], values, edges[1]], axis)
    return torch.stack([tap * padded.narrow(axis, at, length) for at, tap in enumerate(_TAPS)]).sum(0)
