"""LM-CPPF (Abaskohi et al. 2023)."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.batch import Batch, Encoded, TokenSequence, on
from gluetune.core.forward import Site, Where, widened
from gluetune.core.interfaces import Lesson
from gluetune.core.model import Model
from gluetune.core.seeds import derive
from gluetune.methods.few_shot import LmCppfOptions
from gluetune.methods.few_shot.contrast import contrast
from gluetune.readouts.prompted import Cloze, prompted
from gluetune.tasks.task import Example, Task

_MOST_KEPT_PER_CLASS = 16
_STATES = Site("states")


class LmCppf(Cloze):
    """Each prompt is followed by a solved row of every class, as many as fit, drawn anew for each step.

    The run keeps the tokens of up to 16 rows per class for that. The authors draw among the rows most like
    the text, and average 16 draws.
    """

    compares_rows = True
    #: The solved rows end to end, and for each its length and its class.
    shown: Tensor
    lengths: Tensor
    classes: Tensor

    def __init__(self, options: LmCppfOptions, task: Task, pretrained: Pretrained, max_length: int) -> None:
        super().__init__(task, prompted(options, task, pretrained, max_length).prompt, pretrained, max_length)
        self.options = options
        for name in ("shown", "lengths", "classes"):
            self.register_buffer(name, torch.empty(0, dtype=torch.int64))

    def attach(self, backbone: Any) -> None:
        self.projection = nn.Linear(self._pretrained.width, self._pretrained.width)
        backbone.watch_states(_record_views)

    def prepare(self, lesson: Lesson) -> None:
        rows = random.Random(lesson.data_seed).sample(lesson.rows.examples, len(lesson.rows))
        kept = [
            (at, row)
            for at, name in enumerate(self.task.classes)
            for row in [row for row in rows if row.label == name][:_MOST_KEPT_PER_CLASS]
        ]
        solved = [
            self._solved(own, at)
            for (at, _), own in zip(kept, super().encode([row for _, row in kept]), strict=True)
        ]
        self.shown = torch.tensor([token for own in solved for token in own])
        self.lengths = torch.tensor(list(map(len, solved)))
        self.classes = torch.tensor([at for at, _ in kept])
        vars(self).pop("_pools", None)

    def _solved(self, row: Encoded, answer: int) -> list[int]:
        (line,) = row.source
        ids = list(line.ids)
        ids[line.read[0]] = row.picks[answer].column
        return ids[self._lines.opening :]

    @cached_property
    def _pools(self) -> list[list[list[int]]]:
        """By class, the solved rows."""
        solved = list(zip(self.classes.tolist(), self.shown.split(self.lengths.tolist()), strict=True))
        return [[ids.tolist() for own, ids in solved if own == at] for at in range(len(self.task.classes))]

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        """A row that is noted with a `draw` gets that one. Any other gets a few that its text decides."""
        encoded = []
        for row in super().encode(examples):
            step = row.example.note("draw")
            seeds = range(self.options.draws) if step is None else [step]
            lines = [self._followed(row, random.Random(derive(seed, *row.source[0].ids))) for seed in seeds]
            picks = [
                pick._replace(row=at, weight=1 / len(lines)) for at in range(len(lines)) for pick in row.picks
            ]
            encoded.append(row._replace(source=lines, picks=picks))
        return encoded

    def _followed(self, row: Encoded, draws: random.Random) -> TokenSequence:
        (line,), example = row.source, row.example
        own = example.note("solved") or [self._solved(row, at) for at in range(len(row.picks))]
        ids = list(line.ids)
        for pool in self._pools:
            others = [solved for solved in pool if solved not in own]  # A row must not show its own answer.
            if others and len(ids) + len(solved := draws.choice(others)) <= self._lines.room:
                ids += solved
        return TokenSequence(ids, read=line.read)

    def views(self, examples: Sequence[Example], draw: object) -> list[Encoded]:
        """Each row and then each paraphrase, which must not be shown its original either."""
        originals = [
            [self._solved(row, at) for at in range(len(row.picks))] for row in super().encode(examples)
        ]
        second = [
            replace(row, fields=row.note("paraphrase")).noting(solved=own, draw=(draw, "second"))
            for row, own in zip(examples, originals, strict=True)
        ]
        return self.encode([*(row.noting(draw=draw, view=True) for row in examples), *second])

    def contrast(self, model: Model, batch: Batch, *, dropout: int | None, **_: Any) -> Tensor:
        """[E], the mean over a row's two views of SupCon on `tanh(W·h_mask + b)`."""
        views = model.batch(self.views(batch.examples, dropout), labelled=True)
        states = model(views, dropout=dropout).recorded(_STATES)[on(model.device, views.source.read)]
        features, classes = self.projection(widened(states)).tanh(), views.columns["gold"].int().argmax(-1)
        return contrast(features, features, classes, self.options.temperature).view(2, -1).mean(0)


def _record_views(states: Tensor, where: Where) -> None:
    if where.run.batch.examples[0].note("view"):
        where.record(states)
