"""The plain baselines: pooled word vectors, a stacked LSTM and a BiLSTM."""

import torch
from torch import Tensor, nn

from gluetune.methods.small.backbone import Network, Text
from gluetune.methods.small.networks import layers
from gluetune.methods.small.options import BiLstmOptions, LstmOptions, SwemOptions
from gluetune.tasks.task import Task


class Swem(Network):
    """The simple word-embedding model (Shen et al. 2018): the mean and the maximum of the word vectors."""

    def __init__(self, options: SwemOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        self._pools = [layers.mean_pool]
        if options.pooling == "concat":
            self._pools.append(layers.max_pool)
        self.hidden = layers.hidden_layer(len(self._pools) * width, options.hidden)
        self.features = options.hidden or len(self._pools) * width

    def forward(self, text: Text) -> Tensor:
        return self.hidden(torch.cat([pool(text.vectors, text.mask) for pool in self._pools], -1))


class Lstm(Network):
    """A stack of LSTMs (Tai et al. 2015), whose features are the last state of every layer."""

    def __init__(self, options: LstmOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        inputs = [width] + [options.units] * (options.layers - 1)
        self.layers = nn.ModuleList(nn.LSTM(size, options.units, batch_first=True) for size in inputs)
        self.features = options.layers * options.units

    def forward(self, text: Text) -> Tensor:
        states, last_states = text.vectors, []
        for layer in self.layers:
            states, _ = layer(states)
            last_states.append(layers.last_state(states, text.mask))
        return torch.cat(last_states, -1)


class BiLstm(Network):
    """A bidirectional LSTM (Tang et al. 2019), whose features come from the last state of each direction."""

    def __init__(self, options: BiLstmOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        self.lstm = layers.BidirectionalLstm(width, options.units)
        self.hidden = layers.hidden_layer(2 * options.units, options.hidden)
        self.features = options.hidden or 2 * options.units

    def forward(self, text: Text) -> Tensor:
        ahead, back = self.lstm(text.vectors, text.mask)
        return self.hidden(torch.cat([layers.last_state(ahead, text.mask), back[:, 0]], -1))
