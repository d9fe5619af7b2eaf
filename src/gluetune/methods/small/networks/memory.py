"""Two memory networks: the neural semantic encoder and the dynamic memory network."""

import torch
from torch import Tensor, nn

from gluetune.core.interfaces import ABSENT
from gluetune.methods.small.backbone import Network, Text
from gluetune.methods.small.networks.layers import State, last_state, run_recurrence
from gluetune.methods.small.options import DmnOptions, NseOptions
from gluetune.tasks.task import Task


def write_memory(memory: Tensor, attention: Tensor, written: Tensor) -> Tensor:
    """Return the memory with each slot moved towards `written` by its attention: `(1 − z_j)·M_j + z_j·h`."""
    return memory + attention[..., None] * (written[:, None] - memory)


class Nse(Network):
    """The neural semantic encoder (Munkhdalai and Yu 2017), whose memory M starts as the word vectors.

    At each word, the reading LSTM's state o attends to the memory by `z = softmax(M·o)`. The writing LSTM
    takes o and `zᵀ·M`, and its state h is written to the slots that were read. The last h gives the features.
    """

    def __init__(self, options: NseOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        self.read, self.compose = nn.LSTM(width, width, batch_first=True), nn.Linear(2 * width, width)
        self.write, self.features = nn.LSTMCell(width, width), width

    def forward(self, text: Text) -> Tensor:
        padding = ~text.mask

        def step(state: State, current: State) -> tuple[State, Tensor]:
            (memory, h, c), (key,) = state, current
            attention = (memory * key[:, None]).sum(-1).masked_fill(padding, ABSENT).softmax(-1)
            recalled = (attention[..., None] * memory).sum(1)
            h, c = self.write(self.compose(torch.cat([key, recalled], -1)), (h, c))
            return (write_memory(memory, attention, h), h, c), h

        zero = torch.zeros_like(text.vectors[:, 0])
        states = run_recurrence(step, (text.vectors, zero, zero), [self.read(text.vectors)[0]])
        return last_state(states, text.mask)


class Dmn(Network):
    """The dynamic memory network (Kumar et al. 2016), with a learned vector in place of a question.

    A GRU turns the words into facts, and the memory starts as the question. Each pass gates the facts by the
    question and the memory, reads them as an episode, and updates the memory with another GRU.
    """

    def __init__(self, options: DmnOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        units = self.features = options.units
        self.words = nn.GRU(width, units, batch_first=True)
        self.question = nn.Parameter(torch.randn(units) / units**0.5)
        self.bilinear = nn.Linear(units, units, bias=False)
        self.gate = nn.Sequential(
            nn.Linear(7 * units + 2, units), nn.Tanh(), nn.Linear(units, 1), nn.Sigmoid()
        )
        self.attend, self.remember = nn.GRUCell(units, units), nn.GRUCell(units, units)

    def gates(self, facts: Tensor, memory: Tensor) -> Tensor:
        """Return how much each fact matters given the question and the memory, `[sequences, length, 1]`."""
        c, m, q = facts, memory[:, None].expand_as(facts), self.question.expand_as(facts)
        similarities = [(self.bilinear(c) * other).sum(-1, keepdim=True) for other in (q, m)]
        return self.gate(torch.cat([c, m, q, c * q, c * m, (c - q).abs(), (c - m).abs(), *similarities], -1))

    def episode(self, facts: Tensor, gates: Tensor) -> Tensor:
        """Read the facts by `h ← g·GRU(c, h) + (1 − g)·h`, and return the last h, `[sequences, units]`."""

        def step(state: State, current: State) -> tuple[State, Tensor]:
            (h,), (fact, gate) = state, current
            h = h + gate * (self.attend(fact, h) - h)
            return (h,), h

        return run_recurrence(step, (torch.zeros_like(facts[:, 0]),), [facts, gates])[:, -1]

    def forward(self, text: Text) -> Tensor:
        facts, _ = self.words(text.vectors)
        memory = self.question.expand_as(facts[:, 0])
        for _ in range(self.options.passes):
            gates = self.gates(facts, memory) * text.mask[..., None]
            memory = self.remember(self.episode(facts, gates), memory)
        return memory
