"""Kim's convolutional network (2014)."""

import torch
from torch import Tensor, nn

from gluetune.methods.small.backbone import Network, Text
from gluetune.methods.small.networks.layers import hidden_layer, maximum, windows
from gluetune.methods.small.options import CnnOptions
from gluetune.tasks.task import Task


class Cnn(Network):
    def __init__(self, options: CnnOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        self.filters = nn.ModuleList(nn.Linear(size * width, options.filters) for size in options.widths)
        self.hidden = hidden_layer(len(options.widths) * options.filters, options.hidden)
        self.features = options.hidden or len(options.widths) * options.filters
        self.shortest = max(options.widths)

    def forward(self, text: Text) -> Tensor:
        pooled = []
        for size, filters in zip(self.options.widths, self.filters, strict=True):
            runs, inside = windows(text.vectors, text.mask, size)
            pooled.append(maximum(filters(runs), inside))
        return self.hidden(torch.cat(pooled, -1).relu())
