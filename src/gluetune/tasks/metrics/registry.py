"""Lists the metrics by name, and decides which of them suit a task."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gluetune.errors import UsageError, unknown
from gluetune.tasks.metrics import confusion, proportions, regression
from gluetune.tasks.metrics.answers import Answers, Floats, Tally
from gluetune.tasks.task import Kind, Task


@dataclass(frozen=True)
class Metric:
    """A metric, defined by the statistics that it counts in each row and a formula over their sums."""

    name: str
    count: Callable[[Answers], Tally]
    formula: Callable[[Floats], Floats]
    #: Errors keep the label's unit; the rest are times 100. Each family has its own kind of interval.
    family: Literal["counted", "correlation", "error"] = "counted"

    @property
    def higher_is_better(self) -> bool:
        return self.family != "error"

    def tally(self, answers: Answers) -> Tally:
        """Return each row's contribution to the metric's sums."""
        with np.errstate(all="ignore"):
            return answers.tally(self.count)

    def of_sums(self, sums: Floats) -> Floats:
        """Compute the metric from sums, [..., sums] to [...], with NaN where it is undefined."""
        with np.errstate(all="ignore"):
            return self.formula(sums)

    def score(self, answers: Answers) -> float | None:
        """Return the metric on all the rows, or None if it is undefined or there are no rows."""
        if not answers:
            return None
        score = float(self.of_sums(self.tally(answers).rows.sum(axis=0)))
        return score if math.isfinite(score) else None


METRICS = {
    metric.name: metric
    for metric in [
        Metric("accuracy", proportions.right_rows, proportions.percentage),
        Metric("em", proportions.exact_matches, proportions.percentage),
        Metric("token_f1", proportions.token_overlaps, proportions.percentage),
        Metric("gender_parity", proportions.agreeing_pairs, proportions.percentage),
        Metric("precision", confusion.class_counts, confusion.precision),
        Metric("recall", confusion.class_counts, confusion.recall),
        Metric("f1", confusion.class_counts, confusion.f1),
        Metric("f1a", confusion.class_counts, confusion.f1),  # MultiRC's name: F1 over all answers.
        Metric("macro_f1", confusion.class_counts, confusion.macro_f1),
        Metric("micro_f1", confusion.class_counts, confusion.micro_f1),
        Metric("mcc", confusion.class_counts, confusion.mcc),
        Metric("pearson", regression.moments, regression.pearson, "correlation"),
        Metric("spearman", regression.rank_influences, regression.spearman, "correlation"),
        Metric("mae", regression.errors, regression.mae, "error"),
        Metric("rmse", regression.errors, regression.rmse, "error"),
    ]
}

_FOR_TWO_CLASSES = ("accuracy", "precision", "recall", "f1", "macro_f1", "mcc")
_FOR_KIND: dict[Kind, tuple[str, ...]] = {
    "class": ("accuracy", "macro_f1", "mcc"),
    "multilabel": ("macro_f1", "micro_f1", "accuracy"),
    "number": ("pearson", "spearman", "mae", "rmse"),
    "choice": ("accuracy",),
    "entity": ("token_f1", "em"),
}


def fitting_metrics(task: Task) -> list[Metric]:
    """Return the metrics that can score a task: those that it declares, then the others for its kind."""
    common = _FOR_TWO_CLASSES if task.kind == "class" and len(task.classes) == 2 else _FOR_KIND[task.kind]
    return [METRICS[name] for name in dict.fromkeys([*task.metrics, *common])]


def check_metric(task: Task, name: str) -> Metric:
    """Return the metric of that name, and refuse one that is unknown or cannot score the task."""
    fitting = [metric.name for metric in fitting_metrics(task)]
    if name not in METRICS:
        raise unknown("metric", name, fitting)
    if name not in fitting:
        raise UsageError(
            "unfit_metric", f"{task.name} cannot be scored by {name}. The choices are: {', '.join(fitting)}."
        )
    return METRICS[name]


def headline_metrics(task: Task, name: str | None = None) -> list[Metric]:
    """Return the metrics whose mean is the headline score: the named one, or else the task's."""
    return [METRICS[declared] for declared in task.metrics] if name is None else [check_metric(task, name)]
