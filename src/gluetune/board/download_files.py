"""Write what entrants download: the training rows, and the test rows without their labels."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gluetune.board.hidden_test import as_benchmark
from gluetune.board.official_files import official_path, write_official
from gluetune.data.tables.names import fold
from gluetune.data.tables.options import flag
from gluetune.data.tables.writing import write_table
from gluetune.tasks.task import Example, Task

#: A text column must not take the name of a column that the download or `predict` adds.
_RESERVED = ("id", "label", "prediction", "confidence", "probabilities")


def write_download(
    folder: Path, task: Task, splits: Mapping[str, Sequence[Example]], *, alone: bool
) -> dict[str, str]:
    """Write one task's splits, and return each one's path inside `folder`.

    A user's task is written as CSV, in a subfolder unless it is `alone` on the board. A benchmark keeps its
    official layout.
    """
    benchmark = as_benchmark(task)
    paths = {}
    for name, examples in splits.items():
        if task.columns:
            path = Path("" if alone else benchmark.title, f"{name}.csv")
            write_table(folder / path, (_table_row(task, example) for example in examples))
        else:
            path = official_path(benchmark, name)
            write_official(folder / path, task, examples)
        paths[name] = path.as_posix()
    return paths


def joined_columns(task: Task) -> list[str]:
    """Return the columns that were joined into one text, which the download keeps apart."""
    return [
        name for field in task.fields if len(columns := task.columns.get(field, ())) > 1 for name in columns
    ]


def train_options(task: Task, *, has_validation_rows: bool) -> str:
    """Return the flags that make `gluetune train` read the download as this task, without guessing."""
    if not task.columns:
        return "" if has_validation_rows else "--validation 0.1"
    texts = [word for field in task.fields for name in _headings(task, field) for word in (flag(field), name)]
    positive = ["--positive", name] if (name := task.positive_class_for(task.metrics)) is not None else []
    return shlex.join([*texts, "--kind", task.kind, "--metric", task.metrics[0], *positive])


def _headings(task: Task, field: str) -> list[str]:
    """Return the download's column names for one of the task's text fields."""
    columns = task.columns[field]
    if len(columns) == 1 and columns[0].startswith("column "):  # The file had no header.
        return [field]
    return [f"{name}_text" if fold(name) in _RESERVED else name for name in columns]


def shown_texts(task: Task, example: Example) -> Mapping[str, str]:
    """Return an example's texts, keyed by the download's column names."""
    if not task.columns:
        return example.fields
    shown: dict[str, str] = {}
    for field in task.fields:
        columns, apart = task.columns[field], example.tags or {}
        texts = [apart[name] for name in columns] if len(columns) > 1 else [example.fields[field]]
        shown |= zip(_headings(task, field), texts, strict=True)
    return shown


def _table_row(task: Task, example: Example) -> dict[str, Any]:
    row = {"id": example.id, **shown_texts(task, example)}
    return row if example.label is None else row | {"label": example.label}
