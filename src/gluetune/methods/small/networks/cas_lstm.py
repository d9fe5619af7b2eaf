"""Cell-aware stacked LSTMs (Choi et al. 2019)."""

import torch
from torch import Tensor, nn

from gluetune.methods.small.backbone import Network, Text
from gluetune.methods.small.networks.layers import State, backwards, hidden_layer, maximum, recur
from gluetune.methods.small.options import CasOptions
from gluetune.tasks.task import Task


class CasLayer(nn.Module):
    """`c = i ⊙ u + (1 − λ)·f ⊙ c_before + λ·g ⊙ c_below`. With λ = 0 it is an ordinary LSTM."""

    def __init__(self, inputs: int, units: int, share: float) -> None:
        super().__init__()
        self.units, self.share = units, share
        gates = (5 if share else 4) * units
        self.from_input, self.from_state = nn.Linear(inputs, gates), nn.Linear(units, gates, bias=False)

    def forward(self, x: Tensor, cells_below: Tensor) -> tuple[Tensor, Tensor]:
        def step(state: State, now: State) -> tuple[State, Tensor]:
            (h, c), (given, below) = state, now
            gates = given + self.from_state(h)
            i, f, o, *g = gates[:, self.units :].sigmoid().split(self.units, -1)
            c = i * gates[:, : self.units].tanh() + (1 - self.share) * f * c
            c = c + self.share * g[0] * below if g else c
            h = o * c.tanh()
            return (h, c), torch.cat([h, c], -1)

        zero = x.new_zeros(x.shape[0], self.units)
        both = recur(step, (zero, zero), [self.from_input(x), cells_below])
        return both[..., : self.units], both[..., self.units :]


class CasStack(nn.ModuleList):
    def __init__(self, options: CasOptions, width: int) -> None:
        upper = (CasLayer(options.units, options.units, options.share) for _ in range(options.layers - 1))
        super().__init__([CasLayer(width, options.units, 0.0), *upper])

    def forward(self, x: Tensor) -> Tensor:
        cells = x
        for layer in self:
            x, cells = layer(x, cells)
        return x


class BiCasLstm(Network):
    def __init__(self, options: CasOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        self.ahead, self.back = CasStack(options, width), CasStack(options, width)
        self.hidden = hidden_layer(2 * options.units, options.hidden)
        self.features = options.hidden or 2 * options.units

    def forward(self, text: Text) -> Tensor:
        states = torch.cat([self.ahead(text.vectors), self.back(backwards(text.vectors, text.mask))], -1)
        return self.hidden(maximum(states, text.mask))
