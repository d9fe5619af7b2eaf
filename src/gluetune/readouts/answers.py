"""The losses for each kind of label: one class, several classes or a number."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from gluetune.core.deciders import (
    ClassDecider,
    Decider,
    ExpectationDecider,
    NumberDecider,
    SigmoidDecider,
    SoftmaxDecider,
    correct_answers,
)
from gluetune.core.interfaces import ABSENT, Answer
from gluetune.tasks.task import Example, Prediction, Task

# A probability that has been rounded to 0 or 1 would stand for an infinite score.
_MIN_PROBABILITY = 1e-7


def _kl(scores: Tensor, target: Tensor) -> Tensor:
    log_q, log_p = scores.log_softmax(-1), target.log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


class Decision(Answer):
    """The base class of answers that are named classes, whose buffers hold a `ClassDecider`'s calibration."""

    decides_by: type[ClassDecider]
    temperature: Tensor
    shift: Tensor
    offsets: Tensor

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("shift", torch.zeros(()))
        self.register_buffer("offsets", torch.zeros(len(task.classes) or 1))

    @property
    def decider(self) -> ClassDecider:
        offsets = self.offsets.numpy(force=True).copy()
        return self.decides_by(self.task, offsets, self.temperature.item(), self.shift.item())

    def adopt(self, decider: Decider) -> None:
        assert isinstance(decider, ClassDecider)
        self.temperature.fill_(decider.temperature)
        self.shift.fill_(decider.shift)
        self.offsets.copy_(torch.from_numpy(decider.offsets))

    def gold(self, examples: Sequence[Example]) -> Tensor:
        # Labels need no calibration, and reading it from a GPU would make every batch wait.
        return torch.from_numpy(correct_answers(self.task, examples))

    def _probabilities(self, predictions: Sequence[Prediction], examples: Sequence[Example]) -> Tensor:
        """Return the predicted probabilities, `[E, answers]`, with NaN for answers an example lacks."""
        rows = [
            torch.tensor([(given.probabilities or {})[name] for name in self.task.answers(example)])
            for given, example in zip(predictions, examples, strict=True)
        ]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=torch.nan)


class OneOf(Decision):
    """Picks one class, choice or entity by softmax. If several are correct, the loss accepts any of them."""

    decides_by = SoftmaxDecider

    def loss(self, scores: Tensor, gold: Tensor) -> Tensor:
        correct = scores.log_softmax(-1).masked_fill(~gold, ABSENT)
        return -correct.logsumexp(-1) * gold.any(-1)

    def distance(self, scores: Tensor, target: Tensor) -> Tensor:
        return _kl(scores, target)

    def scores_for(self, predictions: Sequence[Prediction], examples: Sequence[Example]) -> Tensor:
        logits = self._probabilities(predictions, examples).clamp(min=_MIN_PROBABILITY).log()
        return (logits - logits.nanmean(-1, keepdim=True)).nan_to_num(ABSENT)


class AnyOf(Decision):
    """Decides each label by a sigmoid (multi-label)."""

    decides_by = SigmoidDecider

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


class Number(Answer):
    """Predicts a number by regression. With no `scale`, the score is the number itself."""

    def __init__(self, scale: NumberDecider | None = None) -> None:
        super().__init__()
        self._scale = scale or NumberDecider()

    @property
    def decider(self) -> NumberDecider:
        return self._scale

    def loss(self, scores: Tensor, gold: Tensor) -> Tensor:
        return (scores[:, 0] - gold).square()

    def distance(self, scores: Tensor, target: Tensor) -> Tensor:
        return (scores - target)[:, 0].square() / 2

    def scores_for(self, predictions: Sequence[Prediction], examples: Sequence[Example]) -> Tensor:
        return self.gold(_as_labels(predictions, examples))[:, None]


class NumberInWords(Answer):
    """Predicts a number as the expectation over label words, each of which stands for one of `values`."""

    def __init__(self, values: Sequence[float], *, rounded: bool) -> None:
        """Split each label between the two nearest words or, if `rounded`, give it to the nearer."""
        super().__init__()
        self._expectation = ExpectationDecider(values, rounded)

    @property
    def decider(self) -> ExpectationDecider:
        return self._expectation

    def loss(self, scores: Tensor, gold: Tensor) -> Tensor:
        return nn.functional.kl_div(scores.log_softmax(-1), gold.to(scores.dtype), reduction="none").sum(-1)

    def distance(self, scores: Tensor, target: Tensor) -> Tensor:
        return _kl(scores, target)

    def scores_for(self, predictions: Sequence[Prediction], examples: Sequence[Example]) -> Tensor:
        return self.gold(_as_labels(predictions, examples)).clamp(min=_MIN_PROBABILITY).log()


def _as_labels(predictions: Sequence[Prediction], examples: Sequence[Example]) -> list[Example]:
    return [replace(row, label=given.prediction) for given, row in zip(predictions, examples, strict=True)]


def answer_for(task: Task) -> Answer:
    """Return the default `Answer` for the task's kind of label."""
    if task.kind == "number":
        return Number(NumberDecider.for_task(task))
    return AnyOf(task) if task.kind == "multilabel" else OneOf(task)
