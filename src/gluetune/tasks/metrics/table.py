"""The metrics by name, and which of them fit a task."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gluetune.errors import UsageError, unknown
from gluetune.tasks.metrics import confusion, numbers, shares
from gluetune.tasks.metrics.answers import Answers, Floats, Tally
from gluetune.tasks.task import Kind, Task


@dataclass(frozen=True)
class Metric:
    name: str
    count: Callable[[Answers], Tally]
    formula: Callable[[Floats], Floats]
    #: Errors keep the label's unit; the rest are times 100. Each family has its own kind of interval.
    family: Literal["counted", "correlation", "error"] = "counted"

    @property
    def higher_is_better(self) -> bool:
        return self.family != "error"

    def tally(self, answers: Answers) -> Tally:
        with np.errstate(all="ignore"):
            return answers.tally(self.count)

    def of_sums(self, sums: Floats) -> Floats:
        """[..., sums] to [...], with NaN where the metric is undefined."""
        with np.errstate(all="ignore"):
            return self.formula(sums)

    def score(self, answers: Answers) -> float | None:
        if not answers:
            return None
        score = float(self.of_sums(self.tally(answers).rows.sum(axis=0)))
        return score if math.isfinite(score) else None


METRICS = {
    metric.name: metric
    for metric in [
        Metric("accuracy", shares.right_rows, shares.share),
        Metric("em", shares.exact_matches, shares.share),
        Metric("token_f1", shares.token_overlaps, shares.share),
        Metric("gender_parity", shares.agreeing_pairs, shares.share),
        Metric("precision", confusion.class_counts, confusion.precision),
        Metric("recall", confusion.class_counts, confusion.recall),
        Metric("f1", confusion.class_counts, confusion.f1),
        Metric("f1a", confusion.class_counts, confusion.f1),  # MultiRC's name: F1 over all answers.
        Metric("macro_f1", confusion.class_counts, confusion.macro_f1),
        Metric("micro_f1", confusion.class_counts, confusion.micro_f1),
        Metric("mcc", confusion.class_counts, confusion.mcc),
        Metric("pearson", numbers.moments, numbers.pearson, "correlation"),
        Metric("spearman", numbers.rank_influences, numbers.spearman, "correlation"),
        Metric("mae", numbers.errors, numbers.mae, "error"),
        Metric("rmse", numbers.errors, numbers.rmse, "error"),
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
    """The task's own metrics, then the others that suit its kind of answer."""
    common = _FOR_TWO_CLASSES if task.kind == "class" and len(task.classes) == 2 else _FOR_KIND[task.kind]
    return [METRICS[name] for name in dict.fromkeys([*task.metrics, *common])]


def check_metric(task: Task, name: str) -> Metric:
    """The metric of that name, if it can score `task`."""
    fitting = [metric.name for metric in fitting_metrics(task)]
    if name not in METRICS:
        raise unknown("metric", name, fitting)
    if name not in fitting:
        raise UsageError(
            "unfit_metric", f"{task.name} cannot be scored by {name}. The choices are: {', '.join(fitting)}."
        )
    return METRICS[name]


def headline_metrics(task: Task, name: str | None = None) -> list[Metric]:
    """The metrics whose mean is the headline score: the task's own, unless one is named."""
    return [METRICS[own] for own in task.metrics] if name is None else [check_metric(task, name)]
