"""What entrants download: the training rows, and the test rows without their labels."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gluetune.board.exam import as_benchmark
from gluetune.board.official_files import official_path, write_official
from gluetune.data.tables.writing import write_table
from gluetune.tasks.task import Example, Task


def write_handout(
    folder: Path, task: Task, splits: Mapping[str, Sequence[Example]], *, alone: bool
) -> dict[str, str]:
    """Write one task's splits, and return each one's path inside `folder`."""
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
    """The columns that were joined into one text. Entrants get them apart, from the examples' tags."""
    return [
        name for field in task.fields if len(columns := task.columns.get(field, ())) > 1 for name in columns
    ]


def _table_row(task: Task, example: Example) -> dict[str, Any]:
    row: dict[str, Any] = {"id": example.id}
    for field in task.fields:
        columns = task.columns[field]
        if len(columns) > 1 and example.tags:
            row |= {column: example.tags[column] for column in columns}
        else:
            # A file without a header has only positions for names.
            usable = not columns[0].startswith("column ") and columns[0].casefold() not in ("id", "label")
            row[columns[0] if usable else field] = example.fields[field]
    return row if example.label is None else row | {"label": example.label}
