"""Turn a model's logits into predictions, for each kind of label. This needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax

from gluetune.tasks.task import Example, Prediction, Task

Floats = NDArray[np.floating[Any]]

#: The logit of an answer that an example does not have. It is finite, so that differences stay defined.
ABSENT = -1e9


class Decider(ABC):
    """The rule that reads `[E, answers]` logits as predictions. It is immutable."""

    @abstractmethod
    def gold(self, examples: Sequence[Example]) -> NDArray[Any]:
        """Return the labels of `examples` in the form that the logits are trained towards, with E rows."""

    @abstractmethod
    def predictions(self, scores: Floats, examples: Sequence[Example]) -> list[Prediction]:
        """Return a calibrated prediction for each of `examples`."""


@dataclass(frozen=True, eq=False)
class ClassDecider(Decider):
    """The base of the deciders whose answers are named classes, which holds their calibration.

    Probabilities come from `scores / temperature + shift`, and decisions also add `offsets`. The offsets are
    the logarithms of class weights or, with several labels, the negated thresholds.
    """

    task: Task
    offsets: Floats
    temperature: float = 1.0
    shift: float = 0.0

    def gold(self, examples: Sequence[Example]) -> NDArray[np.bool_]:
        return correct_answers(self.task, examples)

    def calibrated(self, scores: Floats) -> Floats:
        """Return `scores` with the temperature and the shift applied."""
        return scores / self.temperature + self.shift


class SoftmaxDecider(ClassDecider):
    """Picks one class, choice or entity."""

    def predictions(self, scores: Floats, examples: Sequence[Example]) -> list[Prediction]:
        logits = self.calibrated(scores)
        chosen = (logits + self.offsets).argmax(-1).tolist()
        predictions = []
        for example, row, best in zip(examples, softmax(logits, -1).tolist(), chosen, strict=True):
            names = self.task.answers(example)
            predictions.append(Prediction(names[best], row[best], dict(zip(names, row, strict=False))))
        return predictions


class SigmoidDecider(ClassDecider):
    """Decides each label by itself (multi-label). A row's confidence is that of its least sure label."""

    def predictions(self, scores: Floats, examples: Sequence[Example]) -> list[Prediction]:
        logits, names = self.calibrated(scores), self.task.classes
        chosen = logits + self.offsets > 0
        least_sure = expit(np.where(chosen, logits, -logits).min(-1))
        return [
            Prediction(tuple(compress(names, applies)), confidence, dict(zip(names, row, strict=True)))
            for applies, confidence, row in zip(
                chosen.tolist(), least_sure.tolist(), expit(logits).tolist(), strict=True
            )
        ]


@dataclass(frozen=True)
class NumberDecider(Decider):
    """Predicts a number as `centre + unit * score`, so that one learning rate suits labels of any scale."""

    centre: float = 0.0
    unit: float = 1.0

    @classmethod
    def for_task(cls, task: Task) -> "NumberDecider":
        """Return the scaling that maps the task's range of labels, if any, onto scores from -2 to 2."""
        if not task.bounds:
            return cls()
        low, high = task.bounds
        return cls((low + high) / 2, (high - low) / 4 or 1.0)

    def gold(self, examples: Sequence[Example]) -> Floats:
        scaled = [(cast(float, example.label) - self.centre) / self.unit for example in examples]
        return np.array(scaled, dtype=np.float32)

    def predictions(self, scores: Floats, examples: Sequence[Example]) -> list[Prediction]:
        return [Prediction(self.centre + self.unit * score) for score in scores[:, 0].tolist()]


@dataclass(frozen=True)
class ExpectationDecider(Decider):
    """Predicts a number as the expectation over label words, each of which stands for one of `values`."""

    values: Sequence[float]
    #: Whether a label goes wholly to the nearest word, and is not split between the two nearest.
    rounded: bool

    def gold(self, examples: Sequence[Example]) -> Floats:
        ranks = np.arange(len(self.values))
        positions = np.interp([cast(float, example.label) for example in examples], self.values, ranks)
        positions = positions.round() if self.rounded else positions
        return (1 - abs(positions[:, None] - ranks)).clip(0).astype(np.float32)

    def predictions(self, scores: Floats, examples: Sequence[Example]) -> list[Prediction]:
        return [Prediction(mean) for mean in (softmax(scores, -1) @ np.array(self.values)).tolist()]


def correct_answers(task: Task, examples: Sequence[Example]) -> NDArray[np.bool_]:
    """Return a mask, `[E, answers]`, that is true at each example's correct answers."""
    widest = max(len(task.answers(example)) for example in examples)
    mask = np.zeros((len(examples), widest), dtype=bool)
    for row, example in zip(mask, examples, strict=True):
        correct = example.label if isinstance(example.label, tuple) else (example.label,)
        names = task.answers(example)
        row[: len(names)] = [name in correct for name in names]
    return mask


def decider_for(task: Task) -> Decider:
    """Return the uncalibrated decider for the task's kind of label."""
    if task.kind == "number":
        return NumberDecider.for_task(task)
    kind = SigmoidDecider if task.kind == "multilabel" else SoftmaxDecider
    return kind(task, np.zeros(len(task.classes) or 1, dtype=np.float32))
