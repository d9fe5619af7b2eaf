"""The kinds of answer: one of several, any of several, or a number."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from gluetune.core.interfaces import ABSENT, Answer
from gluetune.tasks.task import Example, Prediction, Task

# A probability that has been rounded to 0 or 1 would stand for an infinite score.
_LEAST_CHANCE = 1e-7


def _kl(scores: Tensor, target: Tensor) -> Tensor:
    log_q, log_p = scores.log_softmax(-1), target.log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


class Decision(Answer):
    """Named answers. Probabilities come from `scores / temperature + shift`, and decisions add `offsets`.

    The offsets are the logarithms of class weights or, with several labels, the negated thresholds.
    """

    temperature: Tensor
    shift: Tensor
    offsets: Tensor

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("shift", torch.zeros(()))
        self.register_buffer("offsets", torch.zeros(len(task.classes) or 1))

    def gold(self, examples: Sequence[Example]) -> Tensor:
        """[E, answers], true at each example's right answers."""
        widest = max(len(self.task.answers(example)) for example in examples)
        marks = np.zeros((len(examples), widest), dtype=bool)
        for row, example in zip(marks, examples, strict=True):
            right = example.label if isinstance(example.label, tuple) else (example.label,)
            names = self.task.answers(example)
            row[: len(names)] = [name in right for name in names]
        return torch.from_numpy(marks)

    def _chances(self, predictions: Sequence[Prediction], examples: Sequence[Example]) -> Tensor:
        """[E, answers], matched by name, and NaN for the answers that an example does not have."""
        rows = [
            torch.tensor([(each.probabilities or {})[name] for name in self.task.answers(example)])
            for each, example in zip(predictions, examples, strict=True)
        ]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=torch.nan)

    def calibrated(self, scores: Tensor) -> Tensor:
        return scores / self.temperature.to(scores.device) + self.shift.to(scores.device)


class OneOf(Decision):
    """A class, a choice or an entity. Where several are right, any of them will do."""

    def loss(self, scores: Tensor, gold: Tensor) -> Tensor:
        right = scores.log_softmax(-1).masked_fill(~gold, ABSENT)
        return -right.logsumexp(-1) * gold.any(-1)

    def distance(self, scores: Tensor, target: Tensor) -> Tensor:
        return _kl(scores, target)

    def scores_for(self, predictions: Sequence[Prediction], examples: Sequence[Example]) -> Tensor:
        logits = self._chances(predictions, examples).clamp(min=_LEAST_CHANCE).log()
        return (logits - logits.nanmean(-1, keepdim=True)).nan_to_num(ABSENT)

    def predictions(self, scores: Tensor, examples: Sequence[Example]) -> list[Prediction]:
        logits = self.calibrated(scores)
        chosen = (logits + self.offsets.to(scores.device)).argmax(-1).tolist()
        predictions = []
        for example, row, best in zip(examples, logits.softmax(-1).tolist(), chosen, strict=True):
            names = self.task.answers(example)
            predictions.append(Prediction(names[best], row[best], dict(zip(names, row, strict=False))))
        return predictions


class AnyOf(Decision):
    """Several labels per row, each decided on its own. A row is as sure as its least sure decision."""

    def loss(self, scores: Tensor, gold: Tensor) -> Tensor:
        each = nn.functional.binary_cross_entropy_with_logits(scores, gold.to(scores.dtype), reduction="none")
        return each.sum(-1)

    def distance(self, scores: Tensor, target: Tensor) -> Tensor:
        yes_or_no = (torch.stack([logits, torch.zeros_like(logits)], -1) for logits in (scores, target))
        return _kl(*yes_or_no).sum(-1)

    def scores_for(self, predictions: Sequence[Prediction], examples: Sequence[Example]) -> Tensor:
        return self._chances(predictions, examples).logit(_LEAST_CHANCE)

    def predictions(self, scores: Tensor, examples: Sequence[Example]) -> list[Prediction]:
        logits, names = self.calibrated(scores), self.task.classes
        chosen = logits + self.offsets.to(scores.device) > 0
        least_sure = torch.where(chosen, logits, -logits).amin(-1).sigmoid()
        return [
            Prediction(tuple(compress(names, applies)), confidence, dict(zip(names, row, strict=True)))
            for applies, confidence, row in zip(
                chosen.tolist(), least_sure.tolist(), logits.sigmoid().tolist(), strict=True
            )
        ]


class Number(Answer):
    """A score of 0 is `centre` and a score of 1 lies `unit` above it, so one rate suits any scale."""

    def __init__(self, centre: float = 0.0, unit: float = 1.0) -> None:
        super().__init__()
        self.centre = centre
        self.unit = unit

    @classmethod
    def within(cls, low: float, high: float) -> "Number":
        return cls((low + high) / 2, (high - low) / 4 or 1.0)

    def gold(self, examples: Sequence[Example]) -> Tensor:
        return torch.tensor([(cast(float, example.label) - self.centre) / self.unit for example in examples])

    def loss(self, scores: Tensor, gold: Tensor) -> Tensor:
        return (scores[:, 0] - gold).square()

    def distance(self, scores: Tensor, target: Tensor) -> Tensor:
        return (scores - target)[:, 0].square() / 2

    def scores_for(self, predictions: Sequence[Prediction], examples: Sequence[Example]) -> Tensor:
        return self.gold(_as_labels(predictions, examples))[:, None]

    def predictions(self, scores: Tensor, examples: Sequence[Example]) -> list[Prediction]:
        return [Prediction(self.centre + self.unit * score) for score in scores[:, 0].tolist()]


class NumberInWords(Answer):
    """Each word stands for one of `values`, and the prediction is their mean under the model."""

    def __init__(self, values: Sequence[float], *, rounded: bool) -> None:
        """A label is shared between the two nearest words, or if `rounded` given to the nearer."""
        super().__init__()
        self.values = np.array(values)
        self.rounded = rounded

    def gold(self, examples: Sequence[Example]) -> Tensor:
        ranks = np.arange(len(self.values))
        places = np.interp([cast(float, example.label) for example in examples], self.values, ranks)
        places = places.round() if self.rounded else places
        return torch.from_numpy((1 - abs(places[:, None] - ranks)).clip(0)).float()

    def loss(self, scores: Tensor, gold: Tensor) -> Tensor:
        return nn.functional.kl_div(scores.log_softmax(-1), gold.to(scores.dtype), reduction="none").sum(-1)

    def distance(self, scores: Tensor, target: Tensor) -> Tensor:
        return _kl(scores, target)

    def scores_for(self, predictions: Sequence[Prediction], examples: Sequence[Example]) -> Tensor:
        return self.gold(_as_labels(predictions, examples)).clamp(min=_LEAST_CHANCE).log()

    def predictions(self, scores: Tensor, examples: Sequence[Example]) -> list[Prediction]:
        return [Prediction(mean) for mean in (scores.softmax(-1).cpu().numpy() @ self.values).tolist()]


def _as_labels(predictions: Sequence[Prediction], examples: Sequence[Example]) -> list[Example]:
    return [replace(row, label=each.prediction) for each, row in zip(predictions, examples, strict=True)]


def answer_for(task: Task) -> Answer:
    if task.kind == "number":
        return Number.within(*task.bounds) if task.bounds else Number()
    return AnyOf(task) if task.kind == "multilabel" else OneOf(task)
