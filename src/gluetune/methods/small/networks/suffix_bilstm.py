"""The suffix bidirectional LSTM (Brahma 2018), max-pooled. The paper puts it inside a BCN with CoVe."""

import torch
from torch import Tensor, nn

from gluetune.methods.small.backbone import Network, Text
from gluetune.methods.small.networks.layers import at, backwards, last, maximum
from gluetune.methods.small.options import SuffixOptions
from gluetune.tasks.task import Task


class PrefixAndSuffix(nn.Module):
    """At position i, the larger of the last states of words 1..i and of words i..n, each read from zero."""

    def __init__(self, options: SuffixOptions, width: int) -> None:
        super().__init__()
        self.prefix = nn.LSTM(width, options.units, batch_first=True)
        self.suffix = None if options.tied else nn.LSTM(width, options.units, batch_first=True)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        lines, length = mask.shape
        places = torch.arange(length, device=x.device)
        later = places[:, None] + places
        suffixes = at(x, later.clamp(max=length - 1).flatten().expand(lines, -1)).reshape(
            lines * length, length, -1
        )
        real = (later < mask.sum(1)[:, None, None]) | (places == 0)
        ends = last((self.suffix or self.prefix)(suffixes)[0], real.flatten(0, 1))
        return torch.maximum(self.prefix(x)[0], ends.unflatten(0, mask.shape))


class SuffixBiLstm(Network):
    def __init__(self, options: SuffixOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        self.ahead, self.back = PrefixAndSuffix(options, width), PrefixAndSuffix(options, width)
        self.features = 2 * options.units

    def states(self, x: Tensor, mask: Tensor) -> Tensor:
        return torch.cat([self.ahead(x, mask), backwards(self.back(backwards(x, mask), mask), mask)], -1)

    def forward(self, text: Text) -> Tensor:
        return maximum(self.states(text.vectors, text.mask), text.mask)
