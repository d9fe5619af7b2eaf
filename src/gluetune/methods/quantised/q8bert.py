"""Q8BERT (Zafrir et al. 2019)."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from gluetune.core.forward import EMBEDDINGS, Layer, Where
from gluetune.core.model import Model
from gluetune.methods.quantised.base import Quantiser
from gluetune.methods.quantised.rounding import Ranges, straight_through, symmetric, symmetric_step
from gluetune.methods.transformer import transformer_of

_DECAY = 0.9999


def largest(weight: Tensor) -> Tensor:
    low, high = weight.detach().aminmax()
    return torch.maximum(-low, high)


class Q8Bert(Quantiser):
    """Symmetric, per tensor: weights by their largest value, and activations by its moving average."""

    def attach(self, model: Model) -> None:
        super().attach(model)
        self.ranges = Ranges(len(self.sites), _DECAY)
        model.backbone.edit(EMBEDDINGS, partial(_rounded_rows, transformer_of(model).word_embeddings.weight))

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None, where: Where) -> Tensor:
        magnitudes = x.detach().abs().amax(1, keepdim=True).expand(-1, 2)
        _, reach = self.ranges.follow(self.place[where.site], magnitudes, where)
        y = linear(symmetric(x, reach), symmetric(weight, top := largest(weight)))
        if bias is None:
            return y
        step = symmetric_step(reach) * symmetric_step(top)  # That of the 32-bit sums, which the bias joins.
        return y + straight_through(bias, (bias.detach() / step).round() * step).to(y.dtype)


def _rounded_rows(table: Tensor, inner: Layer, ids: Tensor, where: Where) -> Tensor:
    return symmetric(inner(ids), largest(table))
