"""The biattentive classification network (McCann et al. 2017), on one text and on word vectors alone."""

import torch
from torch import Tensor, nn

from gluetune.core.interfaces import ABSENT
from gluetune.methods.small.backbone import Network, Text
from gluetune.methods.small.networks.layers import BothWays, attended, hidden_layer, maximum, mean
from gluetune.methods.small.options import BcnOptions
from gluetune.tasks.task import Task

_PIECES = 4


class Maxout(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs * _PIECES)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).unflatten(-1, (-1, _PIECES)).amax(-1)


class Bcn(Network):
    """Its last layer is linear, where the paper's is a third maxout."""

    def __init__(self, options: BcnOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        units = options.units
        self.lift, self.encode = hidden_layer(width, units), BothWays(units, units)
        self.integrate, self.attention = BothWays(6 * units, units), nn.Linear(2 * units, 1)
        self.maxout = nn.Sequential(Maxout(8 * units, 4 * units), Maxout(4 * units, 2 * units))
        self.features = 2 * units

    def pooled(self, text: Text) -> list[Tensor]:
        """The maximum, minimum, mean and attended mean of the integrated states."""
        mask = text.mask
        x = torch.cat(self.encode(self.lift(text.vectors), mask), -1)
        context = (x @ x.mT).masked_fill(~mask[:, None], ABSENT).softmax(-1) @ x
        y = torch.cat(self.integrate(torch.cat([x, x - context, x * context], -1), mask), -1)
        return [maximum(y, mask), -maximum(-y, mask), mean(y, mask), attended(y, self.attention(y), mask)]

    def forward(self, text: Text) -> Tensor:
        return self.maxout(torch.cat(self.pooled(text), -1))
