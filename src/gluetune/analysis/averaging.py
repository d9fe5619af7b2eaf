"""Averages the predictions of an ensemble's members."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import fmean
from typing import Self, cast

import numpy as np
from safetensors import safe_open
from scipy.special import expit

from gluetune.runs.folder import RunFolder
from gluetune.tasks.task import Prediction, Task


@dataclass(frozen=True)
class EnsembleAverage:
    """Combines members' predictions by the mean of their probabilities, or of their predicted numbers."""

    task: Task
    #: By label, the members' mean class weight as a logarithm, or their mean threshold as a negated logit.
    offsets: Mapping[str, float]

    @classmethod
    def of(cls, members: Sequence[RunFolder]) -> Self:
        """Build the average of these runs, with the mean of their fitted class weights or thresholds."""
        task, by_member = members[0].read().task, list(map(_offsets, members))
        return cls(task, {name: fmean(each.get(name, 0.0) for each in by_member) for name in task.classes})

    def __call__(self, by_member: Sequence[Sequence[Prediction]]) -> list[Prediction]:
        """Return one prediction per row, given each member's predictions in the same row order."""
        return [self._average_row(answers) for answers in zip(*by_member, strict=True)]

    def _average_row(self, answers: Sequence[Prediction]) -> Prediction:
        """Average the members' predictions for one row, and choose the label from the mean probabilities."""
        if self.task.kind == "number":
            return Prediction(fmean(cast(float, each.prediction) for each in answers))
        tables = [each.probabilities or {} for each in answers]
        mean = {name: fmean(table[name] for table in tables) for name in tables[0]}
        probabilities = np.array(list(mean.values()))
        offsets = np.array([self.offsets.get(name, 0.0) for name in mean])
        if self.task.kind == "multilabel":
            applies = probabilities > expit(-offsets)
            least_sure = float(np.where(applies, probabilities, 1 - probabilities).min())
            return Prediction(tuple(compress(mean, applies)), least_sure, mean)
        best = list(mean)[int((probabilities * np.exp(offsets)).argmax())]
        return Prediction(best, mean[best], mean)


def _offsets(member: RunFolder) -> dict[str, float]:
    """Read the logit offset that a member fitted for each label. The result is empty if it fitted none."""
    name = "readout.answer.offsets" if member.task is None else f"readout:{member.task}.answer.offsets"
    with safe_open(member.weights, "numpy") as weights:
        values = weights.get_tensor(name).tolist() if name in weights.keys() else []  # noqa: SIM118
    return dict(zip(member.read().task.classes, values, strict=False))
