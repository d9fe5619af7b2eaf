"""A q8bert run's layers as real integer products, with the scales that it trained under."""

from typing import cast

import torch
from torch import Tensor, nn

from gluetune.backbones.transformer import Transformer
from gluetune.core.interfaces import Projection
from gluetune.core.model import Model
from gluetune.errors import UsageError
from gluetune.methods.quantised.q8bert import Q8Bert, largest
from gluetune.methods.quantised.rounding import LARGEST_INT8, symmetric_step

# Both sides are unsigned, about this zero, because mixed products overflow on CPUs without VNNI.
_ZERO = 128


def _levels(x: Tensor, step: Tensor) -> Tensor:
    return ((x / step).round().clamp(-LARGEST_INT8, LARGEST_INT8) + _ZERO).to(torch.uint8)


class IntegerLinear(nn.Module):
    """It can only be traced: torch has no such product to run."""

    def __init__(self, projection: Projection, reach: Tensor) -> None:
        super().__init__()
        weight, bias = projection.weight.detach(), projection.bias
        self.input_step, weight_step = nn.Buffer(symmetric_step(reach)), symmetric_step(largest(weight))
        self.step = nn.Buffer(self.input_step * weight_step)
        self.levels, self.zero = (
            nn.Buffer(_levels(weight, weight_step).T.contiguous()),
            nn.Buffer(torch.tensor(_ZERO, dtype=torch.uint8)),
        )
        self.bias = nn.Buffer(
            torch.zeros(len(weight)) if bias is None else (bias.detach() / self.step).round() * self.step
        )

    def forward(self, x: Tensor) -> Tensor:
        sums = torch.onnx.ops.symbolic(
            "MatMulInteger",
            (_levels(x, self.input_step), self.levels, self.zero, self.zero),
            dtype=torch.int32,
            shape=(*x.shape[:-1], len(self.bias)),
        )
        return sums.float() * self.step + self.bias


class Fused(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([share(x) for share in self], -1) if len(self) > 1 else self[0](x)


class IntegerTable(nn.Module):
    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.step = nn.Buffer(symmetric_step(largest(table)))
        self.levels = nn.Buffer(_levels(table.detach(), self.step))

    def forward(self, ids: Tensor) -> Tensor:
        return (nn.functional.embedding(ids, self.levels).float() - _ZERO) * self.step


def use_integers(model: Model) -> None:
    part, backbone = cast(Q8Bert, model.parts["q8bert"]), cast(Transformer, model.backbone)
    if not part.ranges.bounds.any(1).all():
        raise UsageError(
            "cannot_export", "This q8bert run has measured no ranges. Train it for a step or more."
        )
    replaced: dict[nn.Module, nn.Module] = {
        backbone.word_embeddings: IntegerTable(backbone.word_embeddings.weight)
    }
    for (_, reach), projection in zip(part.ranges.bounds, part.sites.values(), strict=True):
        cast(Fused, replaced.setdefault(projection.module, Fused())).append(IntegerLinear(projection, reach))
    for path, module in list(backbone.hf_model.named_modules()):
        if module in replaced:
            backbone.hf_model.set_submodule(path, replaced[module])
