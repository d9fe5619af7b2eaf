"""Simple word-embedding models (Shen et al. 2018)."""

import torch
from torch import Tensor

from gluetune.methods.small.backbone import Network, Text
from gluetune.methods.small.networks.layers import hidden_layer, maximum, mean
from gluetune.methods.small.options import SwemOptions
from gluetune.tasks.task import Task


class Swem(Network):
    def __init__(self, options: SwemOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        self._pools = (mean, maximum) if options.pooling == "concat" else (mean,)
        self.hidden = hidden_layer(len(self._pools) * width, options.hidden)
        self.features = options.hidden or len(self._pools) * width

    def forward(self, text: Text) -> Tensor:
        return self.hidden(torch.cat([pool(text.vectors, text.mask) for pool in self._pools], -1))
