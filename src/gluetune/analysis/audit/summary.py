"""Descriptive statistics of one split."""

from collections import Counter
from collections.abc import Sequence
from unicodedata import normalize

import numpy as np
from pydantic import BaseModel

from gluetune.analysis.scoring import headline
from gluetune.data.dataset import Split
from gluetune.data.units import classes_of
from gluetune.tasks.task import Task


class Quantiles(BaseModel):
    """The minimum, median, 95th percentile and maximum of some values."""

    min: float
    median: float
    p95: float
    max: float


class SplitSummary(BaseModel):
    """The size, label distribution and text lengths of one split."""

    n: int
    labelled: bool
    #: Rows per class, for every class of the task. Empty without labels or without classes.
    labels: dict[str, int] = {}
    #: The labels, where they are numbers.
    values: Quantiles | None = None
    #: The length of a row, over all its texts.
    words: Quantiles | None
    characters: Quantiles | None
    #: The headline score for always answering the split's commonest label.
    majority: float | None = None
    fingerprint: str


def summarise(task: Task, split: Split) -> SplitSummary:
    """Return the descriptive statistics of a split. Those about labels are left empty if it has none."""
    texts = [example.fields.values() for example in split.examples]
    summary = SplitSummary(
        n=len(split),
        labelled=bool(split) and split.labelled,
        words=_quantiles([sum(len(text.split()) for text in row) for row in texts]),
        characters=_quantiles([sum(len(normalize("NFC", text)) for text in row) for row in texts]),
        fingerprint=split.fingerprint,
    )
    if not summary.labelled:
        return summary
    labels = [example.label for example in split.examples if example.label is not None]
    if task.kind == "number":
        summary.values = _quantiles([label for label in labels if isinstance(label, int | float)])
    elif task.classes:
        counts = Counter(name for example in split.examples for name in classes_of(task, example))
        summary.labels = {name: counts[name] for name in task.classes}
        answers = Counter(labels)
        commonest = max(sorted(answers), key=answers.__getitem__)
        summary.majority = headline(task, [(split, [commonest] * len(split))])
    return summary


def _quantiles(values: Sequence[float]) -> Quantiles | None:
    if not values:
        return None
    lowest, median, p95, highest = np.percentile(values, [0, 50, 95, 100], method="nearest").tolist()
    return Quantiles(min=lowest, median=median, p95=p95, max=highest)
