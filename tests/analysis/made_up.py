"""Tasks, splits and predictions made of labels alone."""

import numpy as np

from gluetune.data.dataset import Split
from gluetune.tasks.catalog import BENCHMARKS
from gluetune.tasks.task import Example, Task

_HEADLINES = {"class": "accuracy", "multilabel": "macro_f1", "number": "spearman"}


def table_task(kind="class", classes=("no", "yes")):
    classes = () if kind == "number" else tuple(classes)
    return Task("own.csv", kind, ("text",), (_HEADLINES[kind],), ("{text}",), classes)


def task_named(name):
    return BENCHMARKS[name].task


def split_of(labels, *, name="validation", groups=None, tags=None, full_size=None):
    blank = [None] * len(labels)
    examples = [
        Example(str(row), {"text": f"text {row}"}, label, group, tags=tag)
        for row, (label, group, tag) in enumerate(zip(labels, groups or blank, tags or blank, strict=True))
    ]
    return Split(name, examples, full_size or len(examples))


def random_labels(task, n, seed=0):
    rng = np.random.default_rng(seed)
    if task.kind == "number":
        return rng.uniform(0, 5, n).round(1).tolist()
    if task.kind == "multilabel":
        return [tuple(name for name in task.classes if rng.random() < 0.3) for _ in range(n)]
    if task.kind == "entity":
        return [(f"Entity {number}", "Another") for number in rng.integers(5, size=n)]
    return [task.classes[number] for number in rng.integers(len(task.classes), size=n)]


def benchmark_split(task, n=24, name="validation", seed=0):
    """Rows with the groups and tags that the benchmark's metrics need."""
    rows_per_group = {"superglue/multirc": 6, "superglue/record": 3, "superglue/axg": 2}.get(task.name)
    groups = [str(row // rows_per_group) for row in range(n)] if rows_per_group else None
    tags = [{"question": str(row // 3)} for row in range(n)] if "f1a" in task.metrics else None
    labels = random_labels(task, n, seed)
    if "gender_parity" in task.metrics:
        labels = [labels[row // 2] for row in range(n)]
    return split_of(labels, name=name, groups=groups, tags=tags)


def gold_predictions(task, split):
    return [row.label[0] if task.kind == "entity" else row.label for row in split.examples]


def noisy_predictions(task, split, right=0.7, seed=1):
    others = gold_predictions(task, split_of(random_labels(task, len(split), seed)))
    kept = np.random.default_rng([seed, 1]).random(len(split)) < right
    rows = zip(gold_predictions(task, split), others, kept, strict=True)
    return [gold if keep else other for gold, other, keep in rows]
