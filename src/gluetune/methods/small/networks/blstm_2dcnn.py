"""BLSTM-2DCNN (Zhou et al. 2016)."""

import torch
from torch import Tensor, nn

from gluetune.methods.small.backbone import Network, Text
from gluetune.methods.small.networks.layers import BothWays
from gluetune.methods.small.options import Blstm2dOptions
from gluetune.tasks.task import Task

_SIDE, _POOL = 3, 2
_LEAST_FEATURES = 8


class Blstm2dCnn(Network):
    """The summed states are an image, under 3×3 filters and 2×2 pooling. The map goes to a linear layer.

    That layer has weights for every row of a text of full `length`. The rows past a text's end count as zero,
    so they are never computed.
    """

    shortest = _SIDE + _POOL - 1

    def __init__(self, options: Blstm2dOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        self.lstm, self.filters = BothWays(width, options.units), nn.Conv2d(1, options.filters, _SIDE)
        self.features = max(len(task.classes), _LEAST_FEATURES)
        columns = (options.units - _SIDE + 1) // _POOL
        self.flat = nn.Parameter(
            torch.zeros(options.length // _POOL + self.shortest, self.features, columns * options.filters)
        )

    def pooled(self, text: Text) -> Tensor:
        """`[lines, filters, rows, columns]`"""
        image = (torch.add(*self.lstm(text.vectors, text.mask)) * text.mask[..., None])[:, None]
        maps = nn.functional.max_pool2d(
            self.filters(image.to(memory_format=torch.channels_last)), _POOL
        ).relu()
        rows = torch.arange(maps.shape[2], device=maps.device)
        inside = (_POOL * rows + self.shortest <= text.mask.sum(1, keepdim=True)) | (rows == 0)
        return maps * inside[:, None, :, None]

    def forward(self, text: Text) -> Tensor:
        rows = self.pooled(text).permute(2, 0, 3, 1).flatten(2)
        return (rows @ self.flat[: rows.shape[0]].mT).sum(0) / rows.shape[2] ** 0.5
