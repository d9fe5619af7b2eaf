"""The dynamic memory network (Kumar et al. 2016). Its one question is a learned vector."""

import torch
from torch import Tensor, nn

from gluetune.methods.small.backbone import Network, Text
from gluetune.methods.small.networks.layers import State, recur
from gluetune.methods.small.options import DmnOptions
from gluetune.tasks.task import Task


class Dmn(Network):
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
        c, m, q = facts, memory[:, None].expand_as(facts), self.question.expand_as(facts)
        likeness = [(self.bilinear(c) * other).sum(-1, keepdim=True) for other in (q, m)]
        return self.gate(torch.cat([c, m, q, c * q, c * m, (c - q).abs(), (c - m).abs(), *likeness], -1))

    def episode(self, facts: Tensor, gates: Tensor) -> Tensor:
        """`h ← g·GRU(c, h) + (1 − g)·h`, word by word."""

        def step(state: State, now: State) -> tuple[State, Tensor]:
            (h,), (fact, gate) = state, now
            h = h + gate * (self.attend(fact, h) - h)
            return (h,), h

        return recur(step, (torch.zeros_like(facts[:, 0]),), [facts, gates])[:, -1]

    def forward(self, text: Text) -> Tensor:
        facts, _ = self.words(text.vectors)
        memory = self.question.expand_as(facts[:, 0])
        for _ in range(self.options.passes):
            memory = self.remember(
                self.episode(facts, self.gates(facts, memory) * text.mask[..., None]), memory
            )
        return memory
