"""The per-sample gradient quantiser (Chen et al. 2020)."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from gluetune.core.batch import on
from gluetune.core.forward import Where, widened
from gluetune.core.seeds import derive
from gluetune.methods.quantised import PsqOptions
from gluetune.methods.quantised.base import AffineQuantiser
from gluetune.methods.quantised.rounding import affine


def per_sample(gradient: Tensor, example: Tensor, bits: int, seed: int) -> Tensor:
    """Each example's rows within that example's own range, rounded at random so that the mean is right."""
    wide = widened(gradient)
    low, high = (
        own.new_zeros(len(wide)).scatter_reduce(0, example, own, how, include_self=False)[example, None]
        for own, how in zip(wide.aminmax(dim=1), ("amin", "amax"), strict=True)
    )
    draws = torch.Generator(wide.device).manual_seed(seed)
    jitter = torch.rand(wide.shape, generator=draws, device=wide.device).sub_(0.5)
    return affine(wide, low, high, bits, jitter).to(gradient.dtype)


class Psq(AffineQuantiser):
    """Eight bits per tensor going forward. Going back, the gradient of each layer's output is quantised."""

    options: PsqOptions

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None, where: Where) -> Tensor:
        y = super().product(x, weight, bias, where)
        if y.requires_grad and len(where.places):
            example = on(y.device, np.unique(where.lines.example_index[where.places], return_inverse=True)[1])
            seed = derive(where.run.dropout, where.site, int(where.places[0]))
            y.register_hook(partial(per_sample, example=example, bits=self.options.gradient_bits, seed=seed))
        return y
