"""Dropout that is several times faster on a CPU than torch's, which draws a whole float for each entry."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_LEVELS = 2**16
# Up to this many entries, a mask of floats is cheaper than a custom autograd function with one of bytes.
_SMALL = 2**14


class DrawOrder(NamedTuple):
    """How many random numbers to draw, and the index of the one that each entry of a tensor gets."""

    draws: int
    entries: Tensor


def dropout(x: Tensor, probability: float, order: DrawOrder | None = None) -> Tensor:
    """Apply dropout to `x`. On a CPU it draws 16 random bits for each entry, and elsewhere it is torch's."""
    if not x.is_cpu or not 0 < probability < 1 or torch.compiler.is_compiling():
        return nn.functional.dropout(x, probability)
    count = order.draws if order else x.numel()
    bits = torch.empty((count + 3) // 4, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    if order:
        bits = bits.index_select(0, order.entries)
    elif count % 4:
        bits = bits[:count]
    threshold, scale = _constants(probability, x.dtype)
    # The comparison is made in place, because one that returns booleans is not vectorised.
    kept = bits.view(x.shape).ge_(threshold)
    if count <= _SMALL:
        return x * (kept * scale)
    return _Masked.apply(x, kept.to(torch.uint8), scale)


@cache
def _constants(probability: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the least random number that keeps an entry, and the factor on those that are kept.

    They are tensors, which an operator would otherwise make of them at every call.
    """
    dropped = min(round(probability * _LEVELS), _LEVELS - 1)
    threshold = torch.tensor(dropped - _LEVELS // 2, dtype=torch.int16)
    return threshold, torch.tensor(_LEVELS / (_LEVELS - dropped), dtype=dtype)


class _Masked(torch.autograd.Function):
    """Multiplies by a dropout mask, and saves one byte per entry for the backward pass in place of four."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kept: Tensor, scale: Tensor) -> Tensor:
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
