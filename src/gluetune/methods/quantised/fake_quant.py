"""Fake quantisation: rounding in floating point, with a straight-through estimator for the gradient.

It also holds the base classes of the quantisation-aware methods.
"""

from functools import partial
from typing import get_args

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from gluetune.core.forward import Layer, Site, Where, upcast
from gluetune.core.interfaces import Part
from gluetune.core.model import Model
from gluetune.core.projection import Projection
from gluetune.methods.peft.site_names import LinearSite

LARGEST_INT8 = 127
_NARROWEST = 1e-12
_AFFINE_DECAY = 0.99


def straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    """Return the values of `rounded`, with gradients that flow to `x` as if it had not been rounded."""
    return rounded + (x - x.detach()) if x.requires_grad else rounded


def symmetric_step(largest: Tensor) -> Tensor:
    """Return the int8 scale, the distance between two levels, for values within ±`largest`."""
    return largest.detach().clamp(min=_NARROWEST) / LARGEST_INT8


def symmetric(x: Tensor, largest: Tensor) -> Tensor:
    """Round `x` to 255 evenly spaced levels, of which the outermost are ±`largest`."""
    step = symmetric_step(largest)
    return straight_through(x, (x.detach() / step).round_().clamp_(-LARGEST_INT8, LARGEST_INT8).mul_(step))


def affine(x: Tensor, low: Tensor, high: Tensor, bits: int, jitter: Tensor | float = 0.0) -> Tensor:
    """Round `x` to 2^bits evenly spaced levels from `low` to `high`.

    A `jitter` drawn from U(−½, ½) makes this stochastic rounding, which is unbiased.
    """
    low, top = low.detach(), 2**bits - 1
    step = (high.detach() - low).clamp(min=_NARROWEST) / top
    levels = (x.detach() - low).div_(step).add_(jitter).round_().clamp_(0, top)
    return straight_through(x, levels.mul_(step).add_(low))


class Ranges(nn.Module):
    """Tracks a moving average of the minimum and maximum of each layer's input, during training only."""

    #: [sites, 2], and zero until a site's first batch.
    bounds: Tensor

    def __init__(self, sites: int, decay: float) -> None:
        super().__init__()
        self.decay = decay
        self.register_buffer("bounds", torch.zeros(sites, 2))

    def observe(self, site: int, extremes: Tensor, where: Where) -> tuple[Tensor, Tensor]:
        """Update a layer's range if this is a training pass, and return the low and high ends to quantise to.

        Args:
            site: The layer's index.
            extremes: The minimum and maximum of each input row, `[n, 2]`.
            where: The call in progress.

        Returns:
            Two tensors, each `[n, 1]`. Until the layer has a range, they are each row's extremes.
        """
        bounds = self.bounds[site]
        if where.commit and len(where.places):
            seen = torch.stack([extremes[:, 0].min(), extremes[:, 1].max()]).to(bounds)
            bounds.copy_(torch.where(bounds.any(), bounds.lerp(seen, 1 - self.decay), seen))
        low, high = torch.where(bounds.any(), bounds, extremes).split(1, -1)
        return low, high


class Quantiser(Part):
    """The base of methods that replace each linear layer with a quantised one, beneath any adapters.

    The heads, and any embeddings of positions and segments, stay in floating point.
    """

    @property
    def kinds(self) -> tuple[str, ...]:
        """The kinds of linear layer to quantise."""
        return get_args(LinearSite)

    def attach(self, model: Model) -> None:
        sites = model.backbone.sites
        self.sites = {site: projection for kind in self.kinds for site, projection in sites(kind).items()}
        self.site_index = {site: index for index, site in enumerate(self.sites)}
        for site, projection in self.sites.items():
            model.backbone.edit(site, partial(self._replace_layer, projection))

    def _replace_layer(self, projection: Projection, _: Layer, x: Tensor, where: Where) -> Tensor:
        return self.product(upcast(x), upcast(projection.weight), projection.bias, where)

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None, where: Where) -> Tensor:
        """Return the quantised layer's output, for `x: [n, inputs]` and `weight: [outputs, inputs]`."""
        raise NotImplementedError


class AffineQuantiser(Quantiser):
    """Rounds activations to eight bits in a moving range, so that no prediction depends on its batch."""

    def attach(self, model: Model) -> None:
        super().attach(model)
        self.ranges = Ranges(len(self.sites), _AFFINE_DECAY)

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None, where: Where) -> Tensor:
        extremes = torch.stack(x.detach().aminmax(dim=1), 1)
        low, high = self.ranges.observe(self.site_index[where.site], extremes, where)
        return linear(affine(x, low, high, 8), self.rounded(weight, where.site), bias)

    def rounded(self, weight: Tensor, site: Site) -> Tensor:
        """Return the quantised weight of the layer at `site`: by default, eight bits per tensor."""
        return affine(weight, *weight.detach().aminmax(), 8)
