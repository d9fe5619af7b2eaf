"""The per-sample gradient quantiser (Chen et al. 2020)."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from gluetune.core.batch import on
from gluetune.core.forward import Where, upcast
from gluetune.core.seeds import derive
from gluetune.methods.quantised import PsqOptions
from gluetune.methods.quantised.fake_quant import AffineQuantiser, affine


def per_sample(gradient: Tensor, example: Tensor, bits: int, seed: int) -> Tensor:
    """Quantise a gradient with one range for each example, and with stochastic rounding.

    Args:
        gradient: The gradient at a layer's output, `[tokens, width]`.
        example: The index of each token's example, `[tokens]`, counted from 0.
        bits: The bits to round to.
        seed: Seeds the rounding.
    """
    wide = upcast(gradient)
    low, high = (
        wide.new_zeros(len(wide)).scatter_reduce(0, example, ends, how, include_self=False)[example, None]
        for ends, how in zip(wide.aminmax(dim=1), ("amin", "amax"), strict=True)
    )
    generator = torch.Generator(wide.device).manual_seed(seed)
    jitter = torch.rand(wide.shape, generator=generator, device=wide.device).sub_(0.5)
    return affine(wide, low, high, bits, jitter).to(gradient.dtype)


class Psq(AffineQuantiser):
    """Quantises the forward pass to eight bits, and in the backward pass each layer's output gradient."""

    options: PsqOptions

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None, where: Where) -> Tensor:
        y = super().product(x, weight, bias, where)
        if y.requires_grad and len(where.places):
            example = on(
                y.device, np.unique(where.sequences.example_index[where.places], return_inverse=True)[1]
            )
            seed = derive(where.run.dropout, where.site, int(where.places[0]))
            y.register_hook(partial(per_sample, example=example, bits=self.options.gradient_bits, seed=seed))
        return y
