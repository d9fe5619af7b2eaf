"""A head that is solved for, with its regularisation and its calibration chosen on held-out rows."""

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
from gluetune.methods.baselines.linear import Layer, solve, strengths
from gluetune.readouts.answers import Decision
from gluetune.readouts.calibration import calibrate, fit_temperature
from gluetune.tasks.task import Example, Task

_FOLDS = 5
_MOST_ROWS_CROSS_VALIDATED = 2500
_MOST_HELD_ROWS = 2000


class HeldOut(NamedTuple):
    #: The rows of each fold in turn.
    examples: Sequence[Example]
    #: Their scores, each from the head that was solved without its fold.
    scores: Tensor
    #: The calibrated head that never saw the first fold.
    first_layer: Layer


class Probe(Part):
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
        """A class that a sample missed could hardly be learned later, so rare ones are topped up."""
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
    """Up to five folds of small data, one fold of large data, and none where the rows are too few."""
    if len(rows) <= _MOST_ROWS_CROSS_VALIDATED and not task.has_phrases:
        for count in range(_FOLDS, 1, -1):
            with suppress(UsageError):
                return sampling.folds(task, rows, count, seed)
    try:
        _, held = sampling.hold_out(task, rows, 1 / _FOLDS, seed, name="held", at_most=_MOST_HELD_ROWS)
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
    """Solve for the head on all of `examples`, at the strength whose held-out loss is lowest.

    To spend about `seconds` at most on solving, it uses only the first fold, and then fewer strengths.
    """
    readout: Any = model.readout
    answer, kind = readout.answer, readout.task.kind
    features, gold = readout.features(model, examples), answer.gold(examples).numpy()
    if not folds:
        set_head(model, solve(kind, features, gold, strengths(features)[1]))
        return None

    @cache
    def without(fold: int, strength: float) -> Layer:
        rows = np.setdiff1d(np.arange(len(examples)), folds[fold])
        return solve(kind, features[rows], gold[rows], strength)

    began = time.monotonic()
    without(0, strengths(features)[0])
    each_solve = time.monotonic() - began
    if each_solve * len(folds) * len(strengths(features)) > seconds:
        folds = folds[:1]
    held = [examples[row] for fold in folds for row in fold]
    lowest = math.inf
    for strength in strengths(features):
        each = [without(index, strength)(features[fold]) for index, fold in enumerate(folds)]
        scores = torch.from_numpy(np.concatenate(each))
        if (loss := fit_temperature(answer, scores, held)) >= lowest:
            break
        lowest, best = loss, (strength, scores, without(0, strength))
        without.cache_clear()
        if time.monotonic() - began + each_solve * (len(folds) + 1) > seconds:
            break
    strength, scores, first_layer = best
    layer = solve(kind, features, gold, strength)
    calibrate(answer, scores, held, metric)
    if isinstance(answer, Decision):
        # Folded into the weights, so that any training that follows starts from a calibrated loss.
        temperature, shift = answer.temperature.item(), answer.shift.item()
        layer, first_layer = (
            Layer(own.weight / temperature, own.bias / temperature + shift) for own in (layer, first_layer)
        )
        scores = answer.calibrated(scores)
        answer.temperature.fill_(1)
        answer.shift.zero_()
    set_head(model, layer)
    return HeldOut(held, scores, first_layer)


def set_head(model: Model, layer: Layer) -> None:
    head: Any = model.readout.layer
    head.weight.data = torch.tensor(layer.weight, device=model.device)
    if head.bias is not None:
        head.bias.data = torch.tensor(layer.bias, device=model.device)
