"""The input of every metric, and the per-row statistics that a metric reduces it to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from gluetune.tasks.task import UNPARSED, Example, Label, Task

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Tally:
    """Each row's contribution to the sums from which a metric is computed."""

    #: [rows, sums]; sparse, because a row touches three of the 450 sums that 150 classes have.
    rows: csr_array
    #: [2, sums]: the totals of as many rows, all wrong and all right. Numbers have no such extremes.
    extremes: Floats | None = None


class Answers:
    """A run's predictions on one split beside the gold labels, sorted by id so that order cannot matter."""

    def __init__(self, task: Task, examples: Sequence[Example], predictions: Sequence[Label]) -> None:
        if len(examples) != len(predictions):
            raise ValueError(f"{len(predictions)} predictions were given for {len(examples)} rows.")
        order = sorted(range(len(examples)), key=[example.id for example in examples].__getitem__)
        self.task = task
        self.examples = [examples[row] for row in order]
        # The task's kind says which sort of `Label` these are.
        self.gold: list[Any] = [example.label for example in self.examples]
        self.predicted: list[Any] = [predictions[row] for row in order]
        if None in self.gold:
            raise ValueError("Rows without a label cannot be scored.")
        if task.classes and (UNPARSED in self.predicted or (UNPARSED,) in self.predicted):
            rows = zip(self.gold, self.predicted, strict=True)
            unparsed = (UNPARSED, (UNPARSED,))
            self.predicted = [_wrong(task, gold) if label in unparsed else label for gold, label in rows]
        self._tallies: dict[Callable[[Answers], Tally], Tally] = {}

    def __len__(self) -> int:
        return len(self.examples)

    def select(self, rows: Sequence[int]) -> "Answers":
        """Return only the rows at these positions."""
        return Answers(self.task, [self.examples[row] for row in rows], [self.predicted[row] for row in rows])

    def tally(self, count: "Callable[[Answers], Tally]") -> Tally:
        """Return `count(self)`, which is cached because several metrics use the same statistics."""
        if count not in self._tallies:
            self._tallies[count] = count(self)
        return self._tallies[count]


def _wrong(task: Task, gold: Label) -> Label:
    """Return a wrong answer. A class of its own would not do: F1 ignores it on a negative row."""
    if task.kind == "multilabel":
        return () if gold else task.classes[:1]
    after = task.classes.index(str(gold)) + 1 if gold in task.classes else 0
    return task.classes[after % len(task.classes)]
