"""The losses and predictions for each kind of label: one class, several classes or a number."""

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
_MIN_PROBABILITY = 1e-7


def _kl(scores: Tensor, target: Tensor) -> Tensor:
    log_q, log_p = scores.log_softmax(-1), target.log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


class Decision(Answer):
    """The base class of answers that are named classes, which holds their calibration.

    Probabilities come from `scores / temperature + shift`, and decisions also add `offsets`. The offsets are
    the logarithms of class weights or, with several labels, the negated thresholds.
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
        """Return a mask, `[E, answers]`, that is true at each example's correct answers."""
        widest = max(len(self.task.answers(example)) for example in examples)
        mask = np.zeros((len(examples), widest), dtype=bool)
        for row, example in zip(mask, examples, strict=True):
            correct = example.label if isinstance(example.label, tuple) else (example.label,)
            names = self.task.answers(example)
            row[: len(names)] = [name in correct for name in names]
        return torch.from_numpy(mask)

    def _probabilities(self, predictions: Sequence[Prediction], examples: Sequence[Example]) -> Tensor:
        """Return the predicted probabilities, `[E, answers]`, with NaN for answers an example lacks."""
        rows = [
            torch.tensor([(given.probabilities or {})[name] for name in self.task.answers(example)])
            for given, example in zip(predictions, examples, strict=True)
        ]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=torch.nan)

    def calibrated(self, scores: Tensor) -> Tensor:
        """Return `scores` with the fitted temperature and shift applied."""
        return scores / self.temperature.to(scores.device) + self.shift.to(scores.device)


class OneOf(Decision):
    """Picks one class, choice or entity by softmax. If several are correct, the loss accepts any of them."""

    def loss(self, scores: Tensor, gold: Tensor) -> Tensor:
        correct = scores.log_softmax(-1).masked_fill(~gold, ABSENT)
        return -correct.logsumexp(-1) * gold.any(-1)

    def distance(self, scores: Tensor, target: Tensor) -> Tensor:
        return _kl(scores, target)

    def scores_for(self, predictions: Sequence[Prediction], examples: Sequence[Example]) -> Tensor:
        logits = self._probabilities(predictions, examples).clamp(min=_MIN_PROBABILITY).log()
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
    """Decides each label by a sigmoid (multi-label). A row's confidence is that of its least sure label."""

    def loss(self, scores: Tensor, gold: Tensor) -> Tensor:
        losses = nn.functional.binary_cross_entropy_with_logits(
            scores, gold.to(scores.dtype), reduction="none"
        )
        return losses.sum(-1)

    def distance(self, scores: Tensor, target: Tensor) -> Tensor:
        yes_or_no = (torch.stack([logits, torch.zeros_like(logits)], -1) for logits in (scores, target))
        return _kl(*yes_or_no).sum(-1)

    def scores_for(self, predictions: Sequence[Prediction], examples: Sequence[Example]) -> Tensor:
        return self._probabilities(predictions, examples).logit(_MIN_PROBABILITY)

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
    """Predicts a number as `centre + unit * score`, so that one learning rate suits labels of any scale."""

    def __init__(self, centre: float = 0.0, unit: float = 1.0) -> None:
        super().__init__()
        self.centre = centre
        self.unit = unit

    @classmethod
    def within(cls, low: float, high: float) -> "Number":
        """Return the scaling that maps labels from `low` to `high` onto scores from -2 to 2."""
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
    """Predicts a number as the expectation over label words, each of which stands for one of `values`."""

    def __init__(self, values: Sequence[float], *, rounded: bool) -> None:
        """Split each label between the two nearest words or, if `rounded`, give it to the nearer."""
        super().__init__()
        self.values = np.array(values)
        self.rounded = rounded

    def gold(self, examples: Sequence[Example]) -> Tensor:
        ranks = np.arange(len(self.values))
        positions = np.interp([cast(float, example.label) for example in examples], self.values, ranks)
        positions = positions.round() if self.rounded else positions
        return torch.from_numpy((1 - abs(positions[:, None] - ranks)).clip(0)).float()

    def loss(self, scores: Tensor, gold: Tensor) -> Tensor:
        return nn.functional.kl_div(scores.log_softmax(-1), gold.to(scores.dtype), reduction="none").sum(-1)

    def distance(self, scores: Tensor, target: Tensor) -> Tensor:
        return _kl(scores, target)

    def scores_for(self, predictions: Sequence[Prediction], examples: Sequence[Example]) -> Tensor:
        return self.gold(_as_labels(predictions, examples)).clamp(min=_MIN_PROBABILITY).log()

    def predictions(self, scores: Tensor, examples: Sequence[Example]) -> list[Prediction]:
        return [Prediction(mean) for mean in (scores.softmax(-1).cpu().numpy() @ self.values).tolist()]


def _as_labels(predictions: Sequence[Prediction], examples: Sequence[Example]) -> list[Example]:
    return [replace(row, label=given.prediction) for given, row in zip(predictions, examples, strict=True)]


def answer_for(task: Task) -> Answer:
    """Return the default `Answer` for the task's kind of label."""
    if task.kind == "number":
        return Number.within(*task.bounds) if task.bounds else Number()
    return AnyOf(task) if task.kind == "multilabel" else OneOf(task)
