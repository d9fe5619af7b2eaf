"""Calibrate confidences and decision thresholds on rows that the model did not train on."""

import copy
import math
from collections.abc import Callable, Sequence

import torch
from scipy.optimize import minimize
from torch import Tensor, nn

from gluetune.analysis.scoring import selection_score
from gluetune.core.interfaces import ABSENT, Answer
from gluetune.data.dataset import Split
from gluetune.readouts.answers import AnyOf, Decision
from gluetune.tasks.task import Example, Prediction

_LOG_TEMPERATURES, _SHIFTS = (-5.0, 5.0), (-20.0, 20.0)
_WEIGHT_POWERS = (0.0, 0.25, 0.5, 0.75, 1.0)
_THRESHOLDS = (0.5, 0.4, 0.6, 0.3, 0.25, 0.2, 0.15, 0.1, 0.05)
_MIN_POSITIVES_PER_LABEL = 10


def fit_temperature(answer: Answer, scores: Tensor, examples: Sequence[Example]) -> float:
    """Fit `answer`'s temperature in place by maximum likelihood, and return the mean loss at it.

    Args:
        answer: It is left unchanged if it predicts a number.
        scores: `[E, answers]`, the model's logits on held-out rows.
        examples: Those E rows, with their labels.
    """
    gold = answer.gold(examples)
    if not isinstance(answer, Decision):
        return answer.loss(scores, gold).mean().item()
    scores, present = scores.double(), scores > ABSENT / 2
    # Without label smoothing, rows that are all answered correctly would drive the temperature to zero.
    smoothing = 1 / (len(examples) + 2)

    def loss(point: Sequence[float]) -> float:
        logits = scores / math.exp(point[0])
        if isinstance(answer, AnyOf):
            targets = gold.double() * (1 - 2 * smoothing) + smoothing
            return nn.functional.binary_cross_entropy_with_logits(logits + point[1], targets).item()
        uniform = -(logits.log_softmax(-1) * present).sum(-1) / present.sum(-1)
        return ((1 - smoothing) * answer.loss(logits, gold) + smoothing * uniform).mean().item()

    best = minimize(loss, [0.0, 0.0], bounds=[_LOG_TEMPERATURES, _SHIFTS])
    answer.temperature.fill_(math.exp(best.x[0]))
    answer.shift.fill_(best.x[1])
    return float(best.fun)


def calibrate(answer: Answer, scores: Tensor, examples: Sequence[Example], metric: str | None) -> None:
    """Fit `answer`'s temperature, and then the class weights or thresholds that do best on `metric`."""
    fit_temperature(answer, scores, examples)
    if not isinstance(answer, Decision) or not answer.task.has_decisions_to_fit(metric):
        return
    rows, gold = Split("held", examples, len(examples)), answer.gold(examples)

    def objective(offsets: Tensor) -> float:
        answer.offsets.copy_(offsets)
        labels = [each.prediction for each in answer.predictions(scores, examples)]
        return selection_score(answer.task, [(rows, labels)], metric)

    if isinstance(answer, AnyOf):
        best = _thresholds(answer.calibrated(scores), gold, objective)
    else:
        rarity = -(gold.sum(0) + 1).log()
        best = max((power * (rarity - rarity.mean()) for power in _WEIGHT_POWERS), key=objective)
    answer.offsets.copy_(best)


def _thresholds(logits: Tensor, gold: Tensor, objective: Callable[[Tensor], float]) -> Tensor:
    """Return the best negated logit threshold of each label, `[labels]`, according to `objective`.

    The labels share one threshold, from which a frequent label may move halfway to its best for F1.
    """
    shared = max((-torch.full(gold.shape[1:], level).logit() for level in _THRESHOLDS), key=objective)
    ranked, order = logits.sort(0, descending=True)
    positives = gold.sum(0)
    f1 = 2 * gold.gather(0, order).cumsum(0) / (torch.arange(1, len(gold) + 1)[:, None] + positives)
    best_f1 = -ranked.gather(0, f1.argmax(0)[None])[0]
    per_label = torch.where(positives >= _MIN_POSITIVES_PER_LABEL, (shared + best_f1) / 2, shared)
    return max((shared, per_label), key=objective)


def cross_fitted(
    answer: Answer, scores: Tensor, examples: Sequence[Example], metric: str | None
) -> list[Prediction]:
    """Return calibrated predictions that can be scored fairly: each half is calibrated on the other half."""
    trial = copy.deepcopy(answer)
    predictions = trial.predictions(scores, examples)
    if len(examples) < 2:
        return predictions
    for half, other in ((0, 1), (1, 0)):
        calibrate(trial, scores[other::2], examples[other::2], metric)
        predictions[half::2] = trial.predictions(scores[half::2], examples[half::2])
    return predictions
