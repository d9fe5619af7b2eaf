"""LM-CPPF: contrastive paraphrasing-guided prompt-based fine-tuning (Abaskohi et al. 2023).

A masked language model fills in a cloze prompt, which is followed by one demonstration (a solved example) of
each class. Each training example has two views, its text and a paraphrase. Every batch makes two updates,
with separate optimisers: the first minimises the supervised contrastive loss of the views' features
`tanh(W·h_mask + b)`, and the second the cross-entropy of the label words.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.batch import Batch, Encoded, TokenSequence, on
from gluetune.core.forward import Clock, Site, Where, upcast
from gluetune.core.interfaces import Lesson, Loss
from gluetune.core.model import Model
from gluetune.core.seeds import derive
from gluetune.methods.basic.adamw import AdamW
from gluetune.methods.few_shot import LmCppfOptions
from gluetune.methods.few_shot.supcon import supcon_loss
from gluetune.readouts.prompted import Cloze, prompted
from gluetune.tasks.task import Example, Task

_MAX_DEMONSTRATIONS_PER_CLASS = 16
_STATES = Site("states")


class LmCppf(Cloze):
    """A cloze readout that follows each prompt with a demonstration of every class, as far as they fit.

    The run stores the tokens of up to 16 training rows per class, and draws among them anew at each step. The
    authors draw among the rows that are most like the text, and average 16 draws.
    """

    compares_rows = True
    #: The demonstrations' token ids end to end, and the length and the class of each demonstration.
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
        """Choose the training rows that serve as demonstrations, and store their tokens."""
        rows = random.Random(lesson.data_seed).sample(lesson.rows.examples, len(lesson.rows))
        demonstrations, classes = [], []
        for index, name in enumerate(self.task.classes):
            if kept := [row for row in rows if row.label == name][:_MAX_DEMONSTRATIONS_PER_CLASS]:
                demonstrations += [self._demonstration(row, index) for row in super().encode(kept)]
                classes += [index] * len(kept)
        self.shown = torch.tensor([token for ids in demonstrations for token in ids])
        self.lengths = torch.tensor(list(map(len, demonstrations)))
        self.classes = torch.tensor(classes)
        vars(self).pop("_pools", None)  # Forget the demonstrations that were cached from the old buffers.

    def _demonstration(self, row: Encoded, answer: int) -> list[int]:
        """Return the token ids of the row's prompt, with class `answer`'s label word in place of the mask."""
        (line,) = row.source
        ids = list(line.ids)
        ids[line.read[0]] = row.picks[answer].column
        return ids[self._builder.opening :]

    def _possible_demonstrations(self, row: Encoded) -> list[list[int]]:
        """Return the row as a demonstration of each class in turn, since its label may be unknown."""
        return [self._demonstration(row, answer) for answer in range(len(row.picks))]

    @cached_property
    def _pools(self) -> list[list[list[int]]]:
        """The stored demonstrations as lists of token ids, grouped by class."""
        pools: list[list[list[int]]] = [[] for _ in self.task.classes]
        for index, ids in zip(self.classes.tolist(), self.shown.split(self.lengths.tolist()), strict=True):
            pools[index].append(ids.tolist())
        return pools

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        """Encode each example as one or more prompts with demonstrations, whose scores are averaged.

        A training row carries the seed of its one draw in the note `draw`. Any other row gets `options.draws`
        draws that depend only on its text, so that predictions repeat.
        """
        encoded = []
        for row in super().encode(examples):
            draw = row.example.note("draw")
            seeds = range(self.options.draws) if draw is None else [draw]
            lines = [self._demonstrated_prompt(row, seed) for seed in seeds]
            weight = 1 / len(lines)
            picks = [pick._replace(row=i, weight=weight) for i in range(len(lines)) for pick in row.picks]
            encoded.append(row._replace(source=lines, picks=picks))
        return encoded

    def _demonstrated_prompt(self, row: Encoded, seed: object) -> TokenSequence:
        """Return the row's prompt followed by one random demonstration of each class that still fits."""
        (line,) = row.source
        ids, rng = list(line.ids), random.Random(derive(seed, *line.ids))
        # A row must not be its own demonstration, which would give its answer away.
        barred = row.example.note("solved") or self._possible_demonstrations(row)
        for pool in self._pools:
            allowed = [demonstration for demonstration in pool if demonstration not in barred]
            if allowed and len(ids) + len(chosen := rng.choice(allowed)) <= self._builder.room:
                ids += chosen
        return TokenSequence(ids, read=line.read)

    def views(self, examples: Sequence[Example], draw: object) -> list[Encoded]:
        """Encode all the examples and then all their paraphrases, with demonstrations seeded by `draw`.

        Neither view is given the original example as a demonstration.
        """
        originals = map(self._possible_demonstrations, super().encode(examples))
        paraphrases = [
            replace(row, fields=row.note("paraphrase")).noting(solved=original, draw=(draw, "second"))
            for row, original in zip(examples, originals, strict=True)
        ]
        return self.encode([*(row.noting(draw=draw, view=True) for row in examples), *paraphrases])

    def contrastive_loss(self, model: Model, batch: Batch, *, dropout: int | None, **_: Any) -> Tensor:
        """Return each example's supervised contrastive loss, averaged over its two views, `[examples]`."""
        views = model.batch(self.views(batch.examples, dropout), labelled=True)
        states = model(views, dropout=dropout).recorded(_STATES)[on(model.device, views.source.read)]
        features, classes = self.projection(upcast(states)).tanh(), views.columns["gold"].int().argmax(-1)
        return supcon_loss(features, features, classes, self.options.temperature).view(2, -1).mean(0)


def _record_views(states: Tensor, where: Where) -> None:
    """Record the last hidden states, but only in a pass over the views of the contrastive loss."""
    if where.run.batch.examples[0].note("view"):
        where.record(states)


class ContrastFirst(AdamW):
    """A step that updates the weights twice per batch: for the contrastive loss, and then for the labels."""

    @cached_property
    def contrastive(self) -> AdamW:
        """The separate optimiser of the contrastive loss. The inherited one serves the labels."""
        step = AdamW(self.options, self.parameters, self.rate, derive(self.seed, "contrast"))
        step.attach(self.model, self.recipe)
        return step

    def __call__(self, loss: Loss, batches: Sequence[Batch], clock: Clock) -> Tensor | None:
        model, readout = self.model, cast(LmCppf, self.model.readout)
        self.contrastive(partial(readout.contrastive_loss, model), batches, clock)
        redrawn = [[row.noting(draw=(self.seed, clock.step)) for row in batch.examples] for batch in batches]
        batches = [model.batch(readout.encode(rows), labelled=True) for rows in redrawn]
        return super().__call__(loss, batches, clock)

    def forget(self, parameter: nn.Parameter) -> None:
        super().forget(parameter)
        self.contrastive.forget(parameter)

    def state(self) -> dict[str, Tensor]:
        return super().state() | {f"first:{key}": value for key, value in self.contrastive.state().items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        prefixed = {key: value for key, value in state.items() if key.startswith("first:")}
        self.contrastive.restore({key.removeprefix("first:"): value for key, value in prefixed.items()})
        super().restore({key: value for key, value in state.items() if key not in prefixed})
