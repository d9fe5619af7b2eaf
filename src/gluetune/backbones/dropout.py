"""Dropout that is several times faster on a CPU than torch's, which draws a whole float for each entry."""

from typing import Any

import torch
from torch import Tensor, nn

_LEVELS = 2**16
#: This many entries get their random bits from one number of the generator.
ENTRIES_PER_DRAW = 4


def dropout(x: Tensor, probability: float) -> Tensor:
    """Apply dropout to `x`. On a CPU it draws 16 random bits for each entry, and elsewhere it is torch's."""
    if not x.is_cpu or not 0 < probability < 1 or torch.compiler.is_compiling():
        return nn.functional.dropout(x, probability)
    kept, scale = keep(random_bits(x.numel()).view(x.shape), probability)
    return _Masked.apply(x, kept.to(torch.uint8), scale)


def random_bits(count: int) -> Tensor:
    """Return `count` uniform int16 numbers from the CPU's global generator."""
    words = torch.empty(-(-count // ENTRIES_PER_DRAW), dtype=torch.int64).random_(-(2**63), None)
    return words.view(torch.int16)[:count]


def keep(bits: Tensor, probability: float) -> tuple[Tensor, float]:
    """Turn random `bits` into 0 for a dropped entry and 1 for a kept one, and return the factor on those."""
    dropped = min(round(probability * _LEVELS), _LEVELS - 1)
    # The comparison is made in place, because one that returns booleans is not vectorised.
    return bits.ge_(dropped - _LEVELS // 2), _LEVELS / (_LEVELS - dropped)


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
