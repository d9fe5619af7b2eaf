"""The two kinds of expert: a copy of a feed-forward network, or low-rank updates to a frozen one."""

from functools import partial

import torch
from torch import Tensor, nn

from gluetune.backbones.feed_forward import FeedForward
from gluetune.core.forward import Where
from gluetune.core.interfaces import Projection
from gluetune.methods.peft import LoraOptions
from gluetune.methods.peft.lora import LowRankUpdate


class Copy(nn.Module):
    def __init__(self, dense: FeedForward, dropout: float) -> None:
        super().__init__()
        self.network = dense.copied().requires_grad_(True)
        self.dropout = dropout

    def forward(self, x: Tensor, where: Where) -> Tensor:
        return self.network(x, early_dropout=self.dropout)

    def is_like(self, other: "Copy") -> bool:
        return all(map(torch.equal, self.parameters(), other.parameters()))


class LowRank(nn.Module):
    """All the experts of a layer share the backbone's network, so each costs only its updates."""

    def __init__(self, dense: FeedForward, dropout: float, options: LoraOptions) -> None:
        super().__init__()
        self.updates = nn.ModuleDict(
            {kind: LowRankUpdate(Projection(layer), options) for kind, layer in dense.layers.items()}
        )
        self._layer, self._network = dense.layer, partial(dense, early_dropout=dropout)

    def forward(self, x: Tensor, where: Where) -> Tensor:
        return self._network(
            x, lambda kind, rows: self.updates[kind](partial(self._layer, kind), rows, where)
        )
