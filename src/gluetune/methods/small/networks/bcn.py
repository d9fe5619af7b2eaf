"""BCN: the biattentive classification network (McCann et al. 2017), on one text and without CoVe.

A ReLU layer and a BiLSTM encode the words as X, and self-attention gives their contexts
`C = softmax(X·Xᵀ)·X`. A second BiLSTM integrates `[X; X − C; X ⊙ C]`. Its states are pooled by maximum,
minimum, mean and attention, and pass through a maxout network. The last layer is linear, where the paper's is
a third maxout.
"""

import torch
from torch import Tensor, nn

from gluetune.core.interfaces import ABSENT
from gluetune.methods.small.backbone import Network, Text
from gluetune.methods.small.networks import layers
from gluetune.methods.small.options import BcnOptions
from gluetune.tasks.task import Task

_MAXOUT_PIECES = 4


class Maxout(nn.Linear):
    """A maxout layer: each output is the largest of four linear functions of the input."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs * _MAXOUT_PIECES)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).unflatten(-1, (-1, _MAXOUT_PIECES)).amax(-1)


class Bcn(Network):
    """Encodes a text, attends over it, integrates the two, and pools the result in four ways."""

    def __init__(self, options: BcnOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        units = options.units
        self.lift, self.encode = layers.hidden_layer(width, units), layers.BidirectionalLstm(units, units)
        self.integrate, self.attention = layers.BidirectionalLstm(6 * units, units), nn.Linear(2 * units, 1)
        self.maxout = nn.Sequential(Maxout(8 * units, 4 * units), Maxout(4 * units, 2 * units))
        self.features = 2 * units

    def pooled(self, text: Text) -> list[Tensor]:
        """Return the maximum, minimum, mean and attention-weighted mean of the integrated states."""
        mask = text.mask
        x = torch.cat(self.encode(self.lift(text.vectors), mask), -1)
        context = (x @ x.mT).masked_fill(~mask[:, None], ABSENT).softmax(-1) @ x
        y = torch.cat(self.integrate(torch.cat([x, x - context, x * context], -1), mask), -1)
        return [
            layers.max_pool(y, mask),
            -layers.max_pool(-y, mask),
            layers.mean_pool(y, mask),
            layers.attention_pool(y, self.attention(y), mask),
        ]

    def forward(self, text: Text) -> Tensor:
        return self.maxout(torch.cat(self.pooled(text), -1))
