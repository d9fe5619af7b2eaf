"""Divides scored rows into slices, by a diagnostic set's categories or by a column that the user names."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from gluetune.errors import unknown
from gluetune.tasks.task import Example, Task

_WITH_CATEGORIES = ("glue/ax", "superglue/axb")
_NO_VALUE = "(none)"


def slicing_columns(task: Task, examples: Sequence[Example], by: str | None = None) -> list[str]:
    """Return the columns to score by: a diagnostic set's categories, and `by` if it is given.

    An unknown `by` is refused, so call this before the slow work of predicting.
    """
    tags = sorted({tag for example in examples for tag in example.tags or ()})
    columns = tags if task.name in _WITH_CATEGORIES else []
    if by is None or by in columns:
        return columns
    valid = list(dict.fromkeys([*tags, *task.fields, "label"]))
    if by not in valid:
        raise unknown("column", by, valid)
    return [*columns, by]


def slice_rows(task: Task, examples: Sequence[Example], column: str) -> dict[str, list[int]]:
    """Return the positions of the rows that have each value of `column`, largest slice first.

    A row with several values is in several slices.
    """
    rows = defaultdict(list)
    is_tag = any(column in (example.tags or ()) for example in examples)
    for row, example in enumerate(examples):
        for value in set(_tag_values(task, example, column) if is_tag else _field_values(example, column)):
            rows[value].append(row)
    return dict(sorted(rows.items(), key=lambda item: (-len(item[1]), item[0])))


def _tag_values(task: Task, example: Example, column: str) -> Iterable[str]:
    """Return a row's values for a tag. A diagnostic set lists several, separated by semicolons."""
    value = (example.tags or {}).get(column, "")
    return filter(None, value.split(";")) if task.name in _WITH_CATEGORIES else [value or _NO_VALUE]


def _field_values(example: Example, column: str) -> Iterable[str]:
    """Return a row's value for a text field, or its labels if `column` is `label`."""
    if column in example.fields:
        return [example.fields[column] or _NO_VALUE]
    if column != "label":
        return []
    return (example.label or [_NO_VALUE]) if isinstance(example.label, tuple) else [str(example.label)]
