"""Two variants of the bidirectional LSTM, each max-pooled over the positions.

In cell-aware stacked LSTMs (CAS-LSTM, Choi et al. 2019), an upper layer receives the cell of the layer below
as well as its output, through an extra gate g:

    c_t = i ⊙ u + (1 − λ)·f ⊙ c_{t−1} + λ·g ⊙ c_below

The suffix BiLSTM (Brahma 2018) encodes both the prefix and the suffix at each position, in both directions
and each from a zero state, so its cost is quadratic in the length. Its paper puts it inside a BCN with CoVe.

    h_i = [max(forward(1..i), forward(i..n)); max(backward(1..i), backward(i..n))]
"""

import torch
from torch import Tensor, nn

from gluetune.methods.small.backbone import Network, Text
from gluetune.methods.small.networks import layers
from gluetune.methods.small.options import CasOptions, SuffixOptions
from gluetune.tasks.task import Task


class CasLayer(nn.Module):
    """One LSTM layer that mixes in the cell below with weight λ. With λ = 0 it is an ordinary LSTM."""

    def __init__(self, inputs: int, units: int, below_weight: float) -> None:
        super().__init__()
        self.units, self.below_weight = units, below_weight
        gates = (5 if below_weight else 4) * units
        self.from_input, self.from_state = nn.Linear(inputs, gates), nn.Linear(units, gates, bias=False)

    def forward(self, x: Tensor, cells_below: Tensor) -> tuple[Tensor, Tensor]:
        """Return the layer's outputs and its cells, each `[sequences, length, units]`."""

        def step(state: layers.State, current: layers.State) -> tuple[layers.State, Tensor]:
            (h, c), (input_gates, below) = state, current
            gates = input_gates + self.from_state(h)
            i, f, o, *g = gates[:, self.units :].sigmoid().split(self.units, -1)
            c = i * gates[:, : self.units].tanh() + (1 - self.below_weight) * f * c
            if g:
                c = c + self.below_weight * g[0] * below
            h = o * c.tanh()
            return (h, c), torch.cat([h, c], -1)

        zero = x.new_zeros(x.shape[0], self.units)
        outputs = layers.run_recurrence(step, (zero, zero), [self.from_input(x), cells_below])
        return outputs[..., : self.units], outputs[..., self.units :]


class CasStack(nn.ModuleList):
    """An ordinary LSTM layer with cell-aware layers on top, all reading in one direction."""

    def __init__(self, options: CasOptions, width: int) -> None:
        upper = (CasLayer(options.units, options.units, options.share) for _ in range(options.layers - 1))
        super().__init__([CasLayer(width, options.units, 0.0), *upper])

    def forward(self, x: Tensor) -> Tensor:
        cells = x
        for layer in self:
            x, cells = layer(x, cells)
        return x


class BiCasLstm(Network):
    """Runs a CAS-LSTM stack in each direction, and max-pools their top states."""

    def __init__(self, options: CasOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        self.ahead, self.back = CasStack(options, width), CasStack(options, width)
        self.hidden = layers.hidden_layer(2 * options.units, options.hidden)
        self.features = options.hidden or 2 * options.units

    def forward(self, text: Text) -> Tensor:
        reversed_text = layers.reverse_tokens(text.vectors, text.mask)
        states = torch.cat([self.ahead(text.vectors), self.back(reversed_text)], -1)
        return self.hidden(layers.max_pool(states, text.mask))


class PrefixAndSuffix(nn.Module):
    """Gives each position the element-wise maximum of its prefix's and its suffix's last LSTM states."""

    def __init__(self, options: SuffixOptions, width: int) -> None:
        super().__init__()
        self.prefix = nn.LSTM(width, options.units, batch_first=True)
        self.suffix = None if options.tied else nn.LSTM(width, options.units, batch_first=True)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        read = _read_suffixes_together if layers.shares_input_products(x) else _read_suffixes_apart
        return torch.maximum(self.prefix(x)[0], read(self.suffix or self.prefix, x, mask))


def _read_suffixes_apart(lstm: nn.LSTM, x: Tensor, mask: Tensor) -> Tensor:
    """Return the last state of the suffix that starts at each position, `[sequences, length, units]`."""
    count, length = mask.shape
    positions = torch.arange(length, device=x.device)
    suffix_positions = positions[:, None] + positions
    indices = suffix_positions.clamp(max=length - 1).flatten().expand(count, -1)
    suffixes = layers.gather_positions(x, indices).reshape(count * length, length, -1)
    real = (suffix_positions < mask.sum(1)[:, None, None]) | (positions == 0)
    return layers.last_state(lstm(suffixes)[0], real.flatten(0, 1)).unflatten(0, mask.shape)


def _read_suffixes_together(lstm: nn.LSTM, x: Tensor, mask: Tensor) -> Tensor:
    """Return the same states in one pass, in which each token starts a suffix and extends the others."""
    # With the padding moved to the left, every suffix ends at the last step.
    gates = layers.input_gates(lstm, layers.reverse_tokens(x, mask).flip(1))
    state: layers.State = (gates.new_zeros(0, len(x), lstm.hidden_size),) * 2
    for token in gates.unbind(1):
        state = tuple(nn.functional.pad(each, (0, 0, 0, 0, 0, 1)) for each in state)
        state = layers.lstm_step(lstm, token, state)
    return layers.reverse_tokens(state[0].transpose(0, 1).flip(1), mask)


class SuffixBiLstm(Network):
    """Encodes every prefix and suffix in both directions, and max-pools over the positions."""

    def __init__(self, options: SuffixOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        self.ahead, self.back = PrefixAndSuffix(options, width), PrefixAndSuffix(options, width)
        self.features = 2 * options.units

    def states(self, x: Tensor, mask: Tensor) -> Tensor:
        """Return h at every position, `[sequences, length, 2 × units]`."""
        forward, backward = self.ahead(x, mask), self.back(layers.reverse_tokens(x, mask), mask)
        return torch.cat([forward, layers.reverse_tokens(backward, mask)], -1)

    def forward(self, text: Text) -> Tensor:
        return layers.max_pool(self.states(text.vectors, text.mask), text.mask)
