"""SetFit (Tunstall et al. 2022).

The authors list their pairs in advance. Here a step draws its own, so memory stays linear in the rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.batch import Batch, Encoded
from gluetune.core.forward import Clock, Pass
from gluetune.core.interfaces import BatchSampler
from gluetune.core.seeds import derive
from gluetune.methods.basic.shuffled import shuffled
from gluetune.readouts.head import Head
from gluetune.readouts.options import HeadOptions
from gluetune.recipes.spec import Options
from gluetune.tasks.task import Example, Task


@dataclass(frozen=True, kw_only=True)
class Pair(Example):
    partner: Example


def pairs(options: Options, examples: Sequence[Example], batch_size: int, seed: int) -> BatchSampler:
    anchors = shuffled(options, examples, batch_size, seed)
    by_class = sorted(examples, key=lambda example: str(example.label))
    spans, start = {}, 0
    for label, members in groupby(by_class, lambda example: example.label):
        size = sum(1 for _ in members)
        spans[label], start = (start, size), start + size

    def feed(clock: Clock) -> list[Example]:
        draws = np.random.default_rng(derive(seed, "partners", clock.step))
        made: list[Example] = []
        for place, anchor in enumerate(anchors(clock), clock.step):
            start, size = spans[anchor.label]
            others = len(by_class) - size
            if place % 2 or not others:
                partner = by_class[start + draws.integers(size)]
            else:
                partner = by_class[(start + size + draws.integers(others)) % len(by_class)]
            made.append(Pair(anchor.id, anchor.fields, anchor.label, spans=anchor.spans, partner=partner))
        return made

    return feed


class PairHead(Head):
    """A pair's score is the cosine of its two mean states, trained towards 1 within a class and 0 across."""

    def __init__(self, _: Options, task: Task, pretrained: Pretrained, max_length: int) -> None:
        super().__init__(HeadOptions(pooling="mean"), task, pretrained, max_length)

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        rows = super().encode(examples)
        partners = super().encode([example.partner for example in examples if isinstance(example, Pair)])
        if not partners:
            return rows
        return [
            row._replace(source=[*row.source, *other.source])
            for row, other in zip(rows, partners, strict=True)
        ]

    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        if not isinstance(batch.examples[0], Pair):
            return super().forward(outputs, batch)
        return torch.cosine_similarity(outputs[::2], outputs[1::2])[:, None]

    def loss(self, run: Pass) -> Tensor:
        alike = [pair.label == pair.partner.label for pair in run.batch.examples if isinstance(pair, Pair)]
        return (run.scores[:, 0] - run.scores.new_tensor(alike)).square()
