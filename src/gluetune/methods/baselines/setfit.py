"""SetFit, which fine-tunes a sentence encoder on contrastive pairs (Tunstall et al. 2022).

The authors list their pairs in advance. Here a step draws its own, so memory stays linear in the rows.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.batch import Batch, Encoded
from gluetune.core.forward import Clock, Pass
from gluetune.core.interfaces import BatchSampler
from gluetune.core.seeds import derive
from gluetune.methods.basic.samplers import shuffled
from gluetune.readouts.head import Head
from gluetune.readouts.options import EmbeddingOptions, HeadOptions
from gluetune.recipes.spec import Options
from gluetune.tasks.task import Example, Task


@dataclass(frozen=True, kw_only=True)
class Pair(Example):
    """An example together with the partner that it is compared with."""

    partner: Example


def pairs(options: Options, examples: Sequence[Example], batch_size: int, seed: int) -> BatchSampler:
    """Return a sampler that gives each row a random partner, alternately of its class and of another."""
    anchors = shuffled(options, examples, batch_size, seed)
    by_class = sorted(examples, key=lambda example: str(example.label))
    spans, start = {}, 0
    for label, size in Counter(example.label for example in by_class).items():
        spans[label], start = (start, size), start + size

    def sample(clock: Clock) -> list[Example]:
        rng = np.random.default_rng(derive(seed, "partners", clock.step))
        batch: list[Example] = []
        for index, anchor in enumerate(anchors(clock), clock.step):
            start, size = spans[anchor.label]
            others = len(by_class) - size
            if index % 2 or not others:
                partner = by_class[start + rng.integers(size)]
            else:
                partner = by_class[(start + size + rng.integers(others)) % len(by_class)]
            batch.append(Pair(anchor.id, anchor.fields, anchor.label, spans=anchor.spans, partner=partner))
        return batch

    return sample


class PairHead(Head):
    """A head on pooled tokens that scores a pair by its cosine, trained to 1 within a class and 0 across."""

    def __init__(
        self, options: EmbeddingOptions, task: Task, pretrained: Pretrained, max_length: int
    ) -> None:
        super().__init__(HeadOptions(**options.model_dump()), task, pretrained, max_length)

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        rows = super().encode(examples)
        partners = super().encode([example.partner for example in examples if isinstance(example, Pair)])
        if not partners:
            return rows
        paired = zip(rows, partners, strict=True)
        return [row._replace(source=[*row.source, *partner.source]) for row, partner in paired]

    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        if not isinstance(batch.examples[0], Pair):
            return super().forward(outputs, batch)
        embeddings = self.dense(outputs)
        return torch.cosine_similarity(embeddings[::2], embeddings[1::2])[:, None]

    def loss(self, run: Pass) -> Tensor:
        same_class = [
            pair.label == pair.partner.label for pair in run.batch.examples if isinstance(pair, Pair)
        ]
        return (run.scores[:, 0] - run.scores.new_tensor(same_class)).square()
