"""The linear probe: a head that is fitted on frozen features, and tuned and calibrated on held-out rows."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gluetune.core.batch import Indices
from gluetune.core.interfaces import Lesson, Part
from gluetune.core.model import Model
from gluetune.data import sampling
from gluetune.data.dataset import Split
from gluetune.data.units import classes_of
from gluetune.errors import UsageError
from gluetune.methods.baselines import ProbeOptions, sample_size
from gluetune.methods.baselines.linear import Layer, c_values, solve
from gluetune.readouts.answers import Decision
from gluetune.readouts.calibration import calibrate, fit_temperature
from gluetune.tasks.task import Example, Task

_FOLDS = 5
_MAX_CROSS_VALIDATED_ROWS = 2500
_MAX_HELD_OUT_ROWS = 2000


class HeldOut(NamedTuple):
    """The out-of-fold results of fitting a head.

    Attributes:
        examples: The rows of each fold in turn.
        scores: `[E, answers]`, their calibrated logits, each from the head that was fitted without its fold.
        first_layer: The calibrated head that was fitted without the first fold.
    """

    examples: Sequence[Example]
    scores: Tensor
    first_layer: Layer


class Probe(Part):
    """Fits the readout's linear layer with a convex solver, before or after any training of the backbone."""

    options: ProbeOptions

    def prepare(self, model: Model, lesson: Lesson) -> None:
        if self.options.when == "before":
            rows = self._rows(model.readout.task, lesson)
            folds = held_out_folds(model.readout.task, rows, lesson.data_seed)
            fit_head(model, rows.examples, folds, lesson.metric)
            lesson.protocol.trained_rows = len(rows)
            if folds and model.readout.task.kind != "number":
                lesson.protocol.calibrated_on = "cross-validation" if len(folds) > 1 else "holdout"

    def finish(self, model: Model, lesson: Lesson) -> None:
        if self.options.when == "after":  # The backbone has seen every row, so none is held out any more.
            rows = self._rows(model.readout.task, lesson)
            fit_head(model, rows.examples, [], lesson.metric)
            lesson.protocol.trained_rows = len(rows)

    def _rows(self, task: Task, lesson: Lesson) -> Split:
        """Return the rows to fit on: all of them, or a random sample with a few rows of every rare class."""
        rows = lesson.rows
        if self.options.rows_per_class is None:
            return rows
        size = sample_size(self.options.rows_per_class, len(task.classes))
        seen: Counter[str] = Counter()
        drawn: list[int] = []
        for row in np.random.default_rng(lesson.data_seed).permutation(len(rows)):
            classes = classes_of(task, rows.examples[row])
            if len(drawn) < size or any(seen[name] < _FOLDS for name in classes):
                drawn.append(row)
                seen.update(classes)
        return replace(rows, examples=[rows.examples[row] for row in sorted(drawn)])


def held_out_folds(task: Task, rows: Split, seed: int) -> list[Indices]:
    """Return folds of row indices: up to five for small data, one for large data, and none for too little."""
    if len(rows) <= _MAX_CROSS_VALIDATED_ROWS and not task.has_phrases:
        for count in range(_FOLDS, 1, -1):
            with suppress(UsageError):
                return sampling.folds(task, rows, count, seed)
    try:
        _, held = sampling.hold_out(task, rows, 1 / _FOLDS, seed, name="held", at_most=_MAX_HELD_OUT_ROWS)
    except UsageError:
        return []
    chosen = set(map(id, held.examples))
    return [np.flatnonzero([id(example) in chosen for example in rows.examples])]


def fit_head(
    model: Model,
    examples: Sequence[Example],
    folds: Sequence[Indices],
    metric: str | None,
    seconds: float = math.inf,
) -> HeldOut | None:
    """Fit the model's linear head on all of `examples`, with the C whose held-out loss is lowest.

    Args:
        model: Its readout must be a `LinearReadout`.
        examples: The labelled rows.
        folds: Indices into `examples`, each held out in turn. With none, the default C is used.
        metric: The metric for which decision thresholds are chosen, or None for the task's default.
        seconds: A rough time budget. To meet it, only the first fold is used, and then fewer values of C.

    Returns:
        The out-of-fold results, or None without folds.
    """
    readout: Any = model.readout
    answer, kind = readout.answer, readout.task.kind
    features, gold = readout.features(model, examples), answer.gold(examples).numpy()
    if not folds:
        set_head(model, solve(kind, features, gold, c_values(features)[1]))
        return None

    @cache
    def solve_without(fold: int, c: float) -> Layer:
        rows = np.setdiff1d(np.arange(len(examples)), folds[fold])
        return solve(kind, features[rows], gold[rows], c)

    began = time.monotonic()
    solve_without(0, c_values(features)[0])
    solve_seconds = time.monotonic() - began
    if solve_seconds * len(folds) * len(c_values(features)) > seconds:
        folds = folds[:1]
    held = [examples[row] for fold in folds for row in fold]
    lowest = math.inf
    for c in c_values(features):
        by_fold = [solve_without(index, c)(features[fold]) for index, fold in enumerate(folds)]
        scores = torch.from_numpy(np.concatenate(by_fold))
        if (loss := fit_temperature(answer, scores, held)) >= lowest:
            break
        lowest, best = loss, (c, scores, solve_without(0, c))
        solve_without.cache_clear()
        if time.monotonic() - began + solve_seconds * (len(folds) + 1) > seconds:
            break
    c, scores, first_layer = best
    layer = solve(kind, features, gold, c)
    calibrate(answer, scores, held, metric)
    if isinstance(answer, Decision):
        # The calibration is merged into the weights, so that later training starts from a calibrated loss.
        temperature, shift = answer.temperature.item(), answer.shift.item()
        layer = Layer(layer.weight / temperature, layer.bias / temperature + shift)
        first_layer = Layer(first_layer.weight / temperature, first_layer.bias / temperature + shift)
        scores = answer.calibrated(scores)
        answer.temperature.fill_(1)
        answer.shift.zero_()
    set_head(model, layer)
    return HeldOut(held, scores, first_layer)


def set_head(model: Model, layer: Layer) -> None:
    """Put a fitted `layer` into the model's linear head."""
    head: Any = model.readout.layer
    head.weight.data = torch.tensor(layer.weight, device=model.device)
    if head.bias is not None:
        head.bias.data = torch.tensor(layer.bias, device=model.device)


class Quick(Part):
    """Turns dropout off for `quick`, which reads each row once and so cannot overfit it."""

    def attach(self, model: Model) -> None:
        model.backbone.turn_off_dropout()
