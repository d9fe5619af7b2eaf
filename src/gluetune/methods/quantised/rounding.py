"""Integers in floating point. Gradients pass straight through the rounding."""

import torch
from torch import Tensor, nn

from gluetune.core.forward import Where

LARGEST_INT8 = 127
_NARROWEST = 1e-12


def straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    return rounded + (x - x.detach()) if x.requires_grad else rounded


def symmetric_step(largest: Tensor) -> Tensor:
    return largest.detach().clamp(min=_NARROWEST) / LARGEST_INT8


def symmetric(x: Tensor, largest: Tensor) -> Tensor:
    """To 255 levels, of which the outermost are ±`largest`."""
    step = symmetric_step(largest)
    return straight_through(x, (x.detach() / step).round_().clamp_(-LARGEST_INT8, LARGEST_INT8).mul_(step))


def affine(x: Tensor, low: Tensor, high: Tensor, bits: int, jitter: Tensor | float = 0.0) -> Tensor:
    """To 2^bits levels from `low` to `high`. A `jitter` from U(−½, ½) makes the rounding unbiased."""
    low, top = low.detach(), 2**bits - 1
    step = (high.detach() - low).clamp(min=_NARROWEST) / top
    levels = (x.detach() - low).div_(step).add_(jitter).round_().clamp_(0, top)
    return straight_through(x, levels.mul_(step).add_(low))


class Ranges(nn.Module):
    """For each site, a moving average of its input's least and greatest value. Only training moves it."""

    #: [sites, 2], and zero until a site's first batch.
    bounds: Tensor

    def __init__(self, sites: int, decay: float) -> None:
        super().__init__()
        self.decay = decay
        self.register_buffer("bounds", torch.zeros(sites, 2))

    def follow(self, site: int, extremes: Tensor, where: Where) -> tuple[Tensor, Tensor]:
        """The range to use, given the `extremes` of each row as `[n, 2]`. With none yet, each row's own."""
        bounds = self.bounds[site]
        if where.commit and len(where.places):
            seen = torch.stack([extremes[:, 0].min(), extremes[:, 1].max()]).to(bounds)
            bounds.copy_(torch.where(bounds.any(), bounds.lerp(seen, 1 - self.decay), seen))
        low, high = torch.where(bounds.any(), bounds, extremes).split(1, -1)
        return low, high
