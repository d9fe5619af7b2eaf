"""Dropout that is several times faster on a CPU than torch's, which draws a whole float for each entry."""

from typing import Any

import torch
from torch import Tensor, nn

_LEVELS = 2**16


def dropout(x: Tensor, probability: float) -> Tensor:
    """Apply dropout to `x`. On a CPU it draws 16 random bits for each entry, and elsewhere it is torch's."""
    if x.device.type != "cpu" or not 0 < probability < 1:
        return nn.functional.dropout(x, probability)
    count = x.numel()
    words = torch.empty((count + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    dropped = min(round(probability * _LEVELS), _LEVELS - 1)
    # The comparison is made in place, because one that returns booleans is not vectorised.
    kept = words.view(torch.int16)[:count].view(x.shape).ge_(dropped - _LEVELS // 2)
    return _Masked.apply(x, kept.to(torch.uint8), _LEVELS / (_LEVELS - dropped))


class _Masked(torch.autograd.Function):
    """Multiplies by a dropout mask, and saves one byte per entry for the backward pass in place of four."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kept: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(kept)
        ctx.scale = scale
        return kept.to(x.dtype).mul_(x).mul_(scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (kept,) = ctx.saved_tensors
        return kept.to(gradient.dtype).mul_(gradient).mul_(ctx.scale), None, None


class Dropout(nn.Dropout):
    """A replacement for `nn.Dropout` that is faster on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training and self.p else input


def use_cheap_dropout(model: nn.Module) -> None:
    """Replace every `nn.Dropout` in `model` with the faster `Dropout`."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Dropout:
                setattr(parent, name, Dropout(child.p).train(child.training))
