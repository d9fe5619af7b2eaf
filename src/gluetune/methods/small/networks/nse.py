"""The neural semantic encoder (Munkhdalai and Yu 2017)."""

import torch
from torch import Tensor, nn

from gluetune.core.interfaces import ABSENT
from gluetune.methods.small.backbone import Network, Text
from gluetune.methods.small.networks.layers import State, last, recur
from gluetune.methods.small.options import NseOptions
from gluetune.tasks.task import Task


def rewritten(memory: Tensor, focus: Tensor, written: Tensor) -> Tensor:
    """`M_j ← (1 − z_j)·M_j + z_j·h`"""
    return memory + focus[..., None] * (written[:, None] - memory)


class Nse(Network):
    """At each word, one LSTM's state looks into the memory, and another's is written back where it looked."""

    def __init__(self, options: NseOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        self.read, self.compose = nn.LSTM(width, width, batch_first=True), nn.Linear(2 * width, width)
        self.write, self.features = nn.LSTMCell(width, width), width

    def forward(self, text: Text) -> Tensor:
        padding = ~text.mask

        def step(state: State, now: State) -> tuple[State, Tensor]:
            (memory, h, c), (key,) = state, now
            focus = (memory * key[:, None]).sum(-1).masked_fill(padding, ABSENT).softmax(-1)
            recalled = (focus[..., None] * memory).sum(1)
            h, c = self.write(self.compose(torch.cat([key, recalled], -1)), (h, c))
            return (rewritten(memory, focus, h), h, c), h

        zero = torch.zeros_like(text.vectors[:, 0])
        return last(recur(step, (text.vectors, zero, zero), [self.read(text.vectors)[0]]), text.mask)
