"""The kinds of answer: one of several, any of several, or a number."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from gluetune.core.axes import Answer
from gluetune.core.batch import Batch
from gluetune.tasks.task import Example, Prediction, Task

# The score of an answer that an example does not have. Finite, so that differences stay defined.
ABSENT = -1e9


def picked_scores(values: Tensor, batch: Batch, answers: int) -> Tensor:
    """[E, answers], the weighted sums of `values` that the batch's picks name."""
    example, answer, row, column = batch.columns["picks"]
    shares = values[row, column] * batch.columns["pick_weights"]
    scores = values.new_full((len(batch) * answers,), ABSENT)
    return scores.scatter_reduce(0, example * answers + answer, shares, "sum", include_self=False).view(
        -1, answers
    )


def _marks(task: Task, examples: Sequence[Example]) -> Tensor:
    """[E, answers], true at each example's right answers."""
    marks = np.zeros((len(examples), max(len(task.answers(example)) for example in examples)), dtype=bool)
    for row, example in zip(marks, examples, strict=True):
        right = example.label if isinstance(example.label, tuple) else (example.label,)
        names = task.answers(example)
        row[: len(names)] = [name in right for name in names]
    return torch.from_numpy(marks)


def _kl(scores: Tensor, target: Tensor) -> Tensor:
    log_q, log_p = scores.log_softmax(-1), target.log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


class OneOf(Answer):
    """A class, a choice or an entity. Where several are right, any of them will do."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def gold(self, examples: Sequence[Example]) -> Tensor:
        return _marks(self.task, examples)

    def loss(self, scores: Tensor, gold: Tensor) -> Tensor:
        right = scores.log_softmax(-1).masked_fill(~gold, ABSENT)
        return -right.logsumexp(-1) * gold.any(-1)

    def distance(self, scores: Tensor, target: Tensor) -> Tensor:
        return _kl(scores, target)

    def predictions(self, scores: Tensor, examples: Sequence[Example]) -> list[Prediction]:
        predictions = []
        for example, row in zip(examples, scores.softmax(-1).tolist(), strict=True):
            probabilities = dict(zip(self.task.answers(example), row, strict=False))
            best = max(probabilities, key=probabilities.__getitem__)
            predictions.append(Prediction(best, probabilities[best], probabilities))
        return predictions


class AnyOf(Answer):
    """Several labels per row, each decided on its own."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def gold(self, examples: Sequence[Example]) -> Tensor:
        return _marks(self.task, examples)

    def loss(self, scores: Tensor, gold: Tensor) -> Tensor:
        each = nn.functional.binary_cross_entropy_with_logits(scores, gold.to(scores.dtype), reduction="none")
        return each.sum(-1)

    def distance(self, scores: Tensor, target: Tensor) -> Tensor:
        yes_or_no = (torch.stack([logits, torch.zeros_like(logits)], -1) for logits in (scores, target))
        return _kl(*yes_or_no).sum(-1)

    def predictions(self, scores: Tensor, examples: Sequence[Example]) -> list[Prediction]:
        predictions = []
        for row in scores.sigmoid().tolist():
            probabilities = dict(zip(self.task.classes, row, strict=True))
            chosen = tuple(name for name, probability in probabilities.items() if probability >= 0.5)
            least_sure = min(max(probability, 1 - probability) for probability in row)
            predictions.append(Prediction(chosen, least_sure, probabilities))
        return predictions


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

    def predictions(self, scores: Tensor, examples: Sequence[Example]) -> list[Prediction]:
        return [Prediction(mean) for mean in (scores.softmax(-1).cpu().numpy() @ self.values).tolist()]


def answer_for(task: Task) -> Answer:
    if task.kind == "number":
        return Number.within(*task.bounds) if task.bounds else Number()
    return AnyOf(task) if task.kind == "multilabel" else OneOf(task)
