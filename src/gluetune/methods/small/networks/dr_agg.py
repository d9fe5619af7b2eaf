"""Aggregation by dynamic routing (Gong et al. 2018)."""

import torch
from torch import Tensor, nn

from gluetune.methods.small.backbone import Network, Text
from gluetune.methods.small.networks.layers import BothWays, hidden_layer
from gluetune.methods.small.networks.routing import route
from gluetune.methods.small.options import DrAggOptions
from gluetune.tasks.task import Task


class DrAgg(Network):
    def __init__(self, options: DrAggOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        size, joined = 2 * options.units, 2 * options.units * options.capsules
        self.lstm, self.votes = BothWays(width, options.units), nn.Linear(size, joined)
        self.hidden, self.features = hidden_layer(joined, options.hidden), options.hidden or joined

    def forward(self, text: Text) -> Tensor:
        votes = self.votes(torch.cat(self.lstm(text.vectors, text.mask), -1)).tanh()
        by_capsule = votes.unflatten(-1, (self.options.capsules, -1)).transpose(1, 2)
        capsules, _ = route(by_capsule, text.mask, reverse=self.options.routing == "reverse")
        return self.hidden(capsules.flatten(1))
