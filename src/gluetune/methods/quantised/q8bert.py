"""Q8BERT (Zafrir et al. 2019): training with simulated int8, and exporting with real int8."""

from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from gluetune.core.forward import EMBEDDINGS, Layer, Where
from gluetune.core.model import Model
from gluetune.core.projection import Projection
from gluetune.errors import UsageError
from gluetune.methods.quantised.fake_quant import (
    LARGEST_INT8,
    Quantiser,
    Ranges,
    straight_through,
    symmetric,
    symmetric_step,
)
from gluetune.methods.transformer import transformer_of

_DECAY = 0.9999
# Inputs and weights are both unsigned, around this zero point, because mixed products overflow without VNNI.
_ZERO = 128


def _max_abs(weight: Tensor) -> Tensor:
    low, high = weight.detach().aminmax()
    return torch.maximum(-low, high)


class Q8Bert(Quantiser):
    """Quantises linear layers and word embeddings to int8, symmetrically and with one scale per tensor.

    A weight's scale comes from its largest magnitude, and an activation's from a moving average of that.
    """

    def attach(self, model: Model) -> None:
        super().attach(model)
        self.ranges = Ranges(len(self.sites), _DECAY)
        model.backbone.edit(EMBEDDINGS, partial(_rounded_rows, transformer_of(model).word_embeddings.weight))

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None, where: Where) -> Tensor:
        magnitudes = x.detach().abs().amax(1, keepdim=True).expand(-1, 2)
        _, input_max = self.ranges.observe(self.site_index[where.site], magnitudes, where)
        weight_max = _max_abs(weight)
        y = linear(symmetric(x, input_max), symmetric(weight, weight_max))
        if bias is None:
            return y
        step = symmetric_step(input_max) * symmetric_step(weight_max)  # The bias joins the int32 sums.
        return y + straight_through(bias, (bias.detach() / step).round() * step).to(y.dtype)


def _rounded_rows(table: Tensor, inner: Layer, ids: Tensor, where: Where) -> Tensor:
    """Look up embeddings, and round them at the scale of the whole `table`."""
    return symmetric(inner(ids), _max_abs(table))


def _levels(x: Tensor, step: Tensor) -> Tensor:
    """Return `x` as unsigned bytes that count `step`s from the zero point."""
    return ((x / step).round().clamp(-LARGEST_INT8, LARGEST_INT8) + _ZERO).to(torch.uint8)


class IntegerLinear(nn.Module):
    """A linear layer as ONNX's `MatMulInteger`. It can only be traced, since torch cannot run that."""

    def __init__(self, projection: Projection, input_max: Tensor) -> None:
        super().__init__()
        weight, bias = projection.weight.detach(), projection.bias
        weight_step = symmetric_step(_max_abs(weight))
        self.input_step = nn.Buffer(symmetric_step(input_max))
        self.step = nn.Buffer(self.input_step * weight_step)
        self.levels = nn.Buffer(_levels(weight, weight_step).T.contiguous())
        self.zero = nn.Buffer(torch.tensor(_ZERO, dtype=torch.uint8))
        bias = torch.zeros(len(weight)) if bias is None else bias.detach()
        self.bias = nn.Buffer((bias / self.step).round() * self.step)

    def forward(self, x: Tensor) -> Tensor:
        sums = torch.onnx.ops.symbolic(
            "MatMulInteger",
            (_levels(x, self.input_step), self.levels, self.zero, self.zero),
            dtype=torch.int32,
            shape=(*x.shape[:-1], len(self.bias)),
        )
        return sums.float() * self.step + self.bias


class Fused(nn.ModuleList):
    """Concatenates the outputs of the integer layers that replace one module, such as a fused QKV layer."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([layer(x) for layer in self], -1) if len(self) > 1 else self[0](x)


class IntegerTable(nn.Module):
    """An embedding table that is stored as bytes."""

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.step = nn.Buffer(symmetric_step(_max_abs(table)))
        self.levels = nn.Buffer(_levels(table.detach(), self.step))

    def forward(self, ids: Tensor) -> Tensor:
        return (nn.functional.embedding(ids, self.levels).float() - _ZERO) * self.step


def to_integers(part: Q8Bert, model: Model) -> None:
    """Replace the model's layers with real integer ones, at the scales that it trained with, for ONNX."""
    if not part.ranges.bounds.any(1).all():
        raise UsageError("cannot_export", "This q8bert run has no activation ranges. Give it some --steps.")
    backbone = transformer_of(model)
    table = backbone.word_embeddings
    replaced: dict[nn.Module, nn.Module] = {table: IntegerTable(table.weight)}
    for (_, input_max), projection in zip(part.ranges.bounds, part.sites.values(), strict=True):
        layers = cast(Fused, replaced.setdefault(projection.module, Fused()))
        layers.append(IntegerLinear(projection, input_max))
    for path, module in list(backbone.hf_model.named_modules()):
        if module in replaced:
            backbone.hf_model.set_submodule(path, replaced[module])
