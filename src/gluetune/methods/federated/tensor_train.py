"""FedTT and FedTT+ (Ghiasvand et al. 2025)."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import cast

import torch
from torch import Tensor, nn

from gluetune.core.forward import Clock
from gluetune.core.interfaces import Part
from gluetune.core.model import Model
from gluetune.methods.federated import TensorTrainOptions
from gluetune.methods.peft.bottleneck import adapt_sublayers

_LARGEST_MODE = 16
_ADAPTER_SPREAD, _HEAD_SPREAD = 0.01, 0.02
#: By the widths on either side, where the paper's modes are not the rule's.
_PUBLISHED_MODES = {(4096, 64): (16, 16, 16, 4, 4, 4), (64, 4096): (16, 16, 16, 4, 4, 4)}


def modes_of(width: int) -> tuple[int, ...]:
    """The fewest factors of at most 16, and at least two, descending and as even as can be."""
    options = [own for own in _factorisations(width, width) if len(own) > 1] or [(width,)]
    return min(options, key=lambda own: (len(own), own))


@cache
def _factorisations(number: int, largest: int) -> list[tuple[int, ...]]:
    if number == 1:
        return [()]
    divisors = [own for own in range(2, min(number, largest) + 1) if number % own == 0]
    usable = [own for own in divisors if own <= _LARGEST_MODE or all(own % less for less in range(2, own))]
    return [(first, *rest) for first in usable for rest in _factorisations(number // first, first)]


class TensorTrain(nn.Module):
    """`y = x W + b`, where entry (i₁ … i_J) of W, read row by row, is `G₁[:, i₁, :] ⋯ G_J[:, i_J, :]`."""

    def __init__(self, inputs: int, outputs: int, modes: Sequence[int], rank: int, spread: float) -> None:
        """W's entries start with the standard deviation `spread`."""
        super().__init__()
        ranks = [1, *[rank] * (len(modes) - 1), 1]
        self.cores = nn.ParameterList(
            torch.randn(before, mode, after) * spread ** (1 / len(modes)) / after**0.5
            for before, mode, after in zip(ranks, modes, ranks[1:], strict=False)
        )
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.inputs = inputs

    def matrix(self) -> Tensor:
        """W, as `[inputs, outputs]`."""
        with torch.autocast(self.bias.device.type, enabled=False):
            product = self.cores[0].flatten(0, 1)
            for core in list(self.cores)[1:]:
                product = (product @ core.flatten(1)).view(-1, core.shape[2])
        return product.view(self.inputs, -1)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.matrix().T, self.bias)


class TensorTrainAdapter(nn.Module):
    """`up(ReLU(down(h)))`, which is added to a sublayer's output h."""

    def __init__(self, width: int, options: TensorTrainOptions) -> None:
        super().__init__()
        self.down, self.up = (
            TensorTrain(*sides, _adapter_modes(*sides), options.rank, _ADAPTER_SPREAD)
            for sides in ((width, options.bottleneck), (options.bottleneck, width))
        )

    def forward(self, h: Tensor) -> Tensor:
        return self.up(self.down(h).relu())


def _adapter_modes(inputs: int, outputs: int) -> tuple[int, ...]:
    return _PUBLISHED_MODES.get((inputs, outputs)) or (*reversed(modes_of(inputs)), *modes_of(outputs))


class FedTT(Part):
    """Two adapters per block, and a tensor train in place of a new head's square layer.

    A square layer that was pretrained, as BERT's pooler is, stays as it is.
    """

    options: TensorTrainOptions

    def attach(self, model: Model) -> None:
        self.adapters = adapt_sublayers(model, lambda width: TensorTrainAdapter(width, self.options))
        self.head = nn.ModuleList(self._replace(layer, model) for layer in _square_head_layers(model))

    def _replace(self, layer: nn.Linear, model: Model) -> TensorTrain:
        width = layer.in_features
        train = TensorTrain(
            width, width, (*modes_of(width), *reversed(modes_of(width))), self.options.rank, _HEAD_SPREAD
        )
        layer.requires_grad_(False).forward = train.forward  # type: ignore[method-assign, assignment]
        unused = {
            name for name, own in model.backbone.weights().items() if own is layer.weight or own is layer.bias
        }
        model.backbone.altered -= unused
        return train

    def trains(self) -> list[TensorTrain]:
        """Those of the adapters."""
        return [module for module in self.adapters.modules() if isinstance(module, TensorTrain)]


def _square_head_layers(model: Model) -> list[nn.Linear]:
    new = {id(own) for name, own in model.backbone.weights().items() if name in model.backbone.altered}
    return [
        layer
        for layer in model.backbone.modules()
        if isinstance(layer, nn.Linear)
        and layer.in_features == layer.out_features
        and layer.weight.requires_grad
        and id(layer.weight) in new
    ]


class FedTTPlus(Part):
    """Each round trains the first core, the last, and the next of those between. The biases stay at zero."""

    def attach(self, model: Model) -> None:
        for train in cast(FedTT, model.parts["fedtt"]).trains():
            train.bias.requires_grad_(False)

    def inactive_parameters(self, model: Model, clock: Clock) -> Iterator[nn.Parameter]:
        for train in cast(FedTT, model.parts["fedtt"]).trains():
            inner = list(train.cores)[1:-1]
            yield from (core for place, core in enumerate(inner) if place != clock.round % len(inner))
