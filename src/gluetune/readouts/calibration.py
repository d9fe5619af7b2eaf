"""Confidences and decisions, fitted on rows that the model did not train on."""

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
_POSITIVES_FOR_OWN_THRESHOLD = 10


def fit_temperature(answer: Answer, scores: Tensor, examples: Sequence[Example]) -> float:
    """Set the temperature that makes the labels likeliest, and return the mean loss at it."""
    gold = answer.gold(examples)
    if not isinstance(answer, Decision):
        return answer.loss(scores, gold).mean().item()
    scores, present = scores.double(), scores > ABSENT / 2
    # Without this doubt, rows that are all answered rightly would drive the temperature to zero.
    doubt = 1 / (len(examples) + 2)

    def loss(point: Sequence[float]) -> float:
        logits = scores / math.exp(point[0])
        if isinstance(answer, AnyOf):
            targets = gold.double() * (1 - 2 * doubt) + doubt
            return nn.functional.binary_cross_entropy_with_logits(logits + point[1], targets).item()
        evenly = -(logits.log_softmax(-1) * present).sum(-1) / present.sum(-1)
        return ((1 - doubt) * answer.loss(logits, gold) + doubt * evenly).mean().item()

    best = minimize(loss, [0.0, 0.0], bounds=[_LOG_TEMPERATURES, _SHIFTS])
    answer.temperature.fill_(math.exp(best.x[0]))
    answer.shift.fill_(best.x[1])
    return float(best.fun)


def calibrate(answer: Answer, scores: Tensor, examples: Sequence[Example], metric: str | None) -> None:
    """Fit the temperature, and then the class weights or thresholds that do best by the headline metric."""
    fit_temperature(answer, scores, examples)
    if not isinstance(answer, Decision) or not answer.task.has_decisions_to_fit(metric):
        return
    rows, gold = Split("held", examples, len(examples)), answer.gold(examples)

    def merit(offsets: Tensor) -> float:
        answer.offsets.copy_(offsets)
        labels = [each.prediction for each in answer.predictions(scores, examples)]
        return selection_score(answer.task, [(rows, labels)], metric)

    if isinstance(answer, AnyOf):
        best = _thresholds(answer.calibrated(scores), gold, merit)
    else:
        rarity = -(gold.sum(0) + 1).log()
        best = max((power * (rarity - rarity.mean()) for power in _WEIGHT_POWERS), key=merit)
    answer.offsets.copy_(best)


def _thresholds(logits: Tensor, gold: Tensor, merit: Callable[[Tensor], float]) -> Tensor:
    """One threshold for all labels, from which a frequent label may move halfway to its own best."""
    shared = max((-torch.full(gold.shape[1:], level).logit() for level in _THRESHOLDS), key=merit)
    ranked, order = logits.sort(0, descending=True)
    positives = gold.sum(0)
    f1 = 2 * gold.gather(0, order).cumsum(0) / (torch.arange(1, len(gold) + 1)[:, None] + positives)
    own = -ranked.gather(0, f1.argmax(0)[None])[0]
    return max(
        (shared, torch.where(positives >= _POSITIVES_FOR_OWN_THRESHOLD, (shared + own) / 2, shared)),
        key=merit,
    )


def cross_fitted(
    answer: Answer, scores: Tensor, examples: Sequence[Example], metric: str | None
) -> list[Prediction]:
    """Predictions that can be scored fairly: each half of the rows is calibrated on the other."""
    trial = copy.deepcopy(answer)
    predictions = trial.predictions(scores, examples)
    for half, other in ((0, 1), (1, 0)) if len(examples) > 1 else ():
        calibrate(trial, scores[other::2], examples[other::2], metric)
        predictions[half::2] = trial.predictions(scores[half::2], examples[half::2])
    return predictions
