"""An ensemble's answer: the mean of its members' probabilities, or of their numbers."""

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
class Average:
    task: Task
    #: By label, the members' mean class weight as a logarithm, or their mean threshold as a negated logit.
    offsets: Mapping[str, float]

    @classmethod
    def of(cls, members: Sequence[RunFolder]) -> Self:
        task, each = members[0].read().task, list(map(_offsets, members))
        return cls(task, {name: fmean(own.get(name, 0.0) for own in each) for name in task.classes})

    def __call__(self, by_member: Sequence[Sequence[Prediction]]) -> list[Prediction]:
        return [self._row(answers) for answers in zip(*by_member, strict=True)]

    def _row(self, answers: Sequence[Prediction]) -> Prediction:
        if self.task.kind == "number":
            return Prediction(fmean(cast(float, each.prediction) for each in answers))
        tables = [each.probabilities or {} for each in answers]
        mean = {name: fmean(table[name] for table in tables) for name in tables[0]}
        chances = np.array(list(mean.values()))
        offsets = np.array([self.offsets.get(name, 0.0) for name in mean])
        if self.task.kind == "multilabel":
            applies = chances > expit(-offsets)
            least_sure = float(np.where(applies, chances, 1 - chances).min())
            return Prediction(tuple(compress(mean, applies)), least_sure, mean)
        best = list(mean)[int((chances * np.exp(offsets)).argmax())]
        return Prediction(best, mean[best], mean)


def _offsets(member: RunFolder) -> dict[str, float]:
    name = "readout.answer.offsets" if member.task is None else f"readout:{member.task}.answer.offsets"
    with safe_open(member.weights, "numpy") as weights:
        values = weights.get_tensor(name).tolist() if name in weights.keys() else []  # noqa: SIM118
    return dict(zip(member.read().task.classes, values, strict=False))
