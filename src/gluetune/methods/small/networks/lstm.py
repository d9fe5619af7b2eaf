"""The plain recurrent baselines of Tai et al. (2015) and Tang et al. (2019)."""

import torch
from torch import Tensor, nn

from gluetune.methods.small.backbone import Network, Text
from gluetune.methods.small.networks.layers import BothWays, hidden_layer, last
from gluetune.methods.small.options import BiLstmOptions, LstmOptions
from gluetune.tasks.task import Task


class Lstm(Network):
    """Every layer's last state."""

    def __init__(self, options: LstmOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        inputs = [width] + [options.units] * (options.layers - 1)
        self.layers = nn.ModuleList(nn.LSTM(own, options.units, batch_first=True) for own in inputs)
        self.features = options.layers * options.units

    def forward(self, text: Text) -> Tensor:
        states, ends = text.vectors, []
        for layer in self.layers:
            states, _ = layer(states)
            ends.append(last(states, text.mask))
        return torch.cat(ends, -1)


class BiLstm(Network):
    def __init__(self, options: BiLstmOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        self.lstm = BothWays(width, options.units)
        self.hidden = hidden_layer(2 * options.units, options.hidden)
        self.features = options.hidden or 2 * options.units

    def forward(self, text: Text) -> Tensor:
        ahead, back = self.lstm(text.vectors, text.mask)
        return self.hidden(torch.cat([last(ahead, text.mask), back[:, 0]], -1))
