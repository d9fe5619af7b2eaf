"""Label Studio's exports. JSON has a task per row, and CSV and JSON-MIN have an annotation per row."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gluetune.data.tables.cells import as_text, is_blank
from gluetune.data.tables.containers import as_container
from gluetune.data.tables.formats.annotations import Row, consensus, first_filled, map_rows, merged
from gluetune.data.tables.names import fold
from gluetune.data.tables.table import NoLabel, Table, column_names

_TOOL = "Label Studio"
#: The kinds of control that answer for a whole text. Each is also the key of its value.
_CONTROLS = ("choices", "taxonomy", "rating", "number")
_TASK_KEYS = {"annotations", "completions", "predictions"}  # Versions before 1.0 say `completions`.
_BOOKKEEPING = {
    "id",
    "annotationid",
    "annotator",
    "leadtime",
    "createdat",
    "updatedat",
    "agreement",
    "history",
}
_CANCELLED = NoLabel("whose annotations were all skipped or rejected")


def matches_tasks(table: Table) -> bool:
    """Tasks that are yet to be imported have nothing but `data`."""
    annotated = bool(_TASK_KEYS & set(table.columns))
    if annotated and _flattened_fields(table):
        return True
    is_task = annotated or set(table.columns) <= {"id", "data", "meta"}
    return is_task and isinstance(_parsed(first_filled(table, "data")), Mapping)


def _flattened_fields(table: Table) -> tuple[str, ...]:
    """pandas' `json_normalize` leaves a column for each field, in place of `data`."""
    fields = tuple(column for column in table.columns if column.startswith("data."))
    return () if "data" in table.columns else fields


def _parsed(cell: Any) -> Any:
    """Return the list or object that pandas printed into a cell, or else the cell."""
    return cell if (container := as_container(cell)) is None else container


def read_tasks(table: Table) -> Table:
    """Add a column for each field of `data`, and one for each control under the name that it has."""
    flattened = _flattened_fields(table)
    data = map_rows(table, _TOOL, lambda task: {} if flattened else dict(_parsed(task["data"]).items()))
    annotations = map_rows(table, _TOOL, _annotations)
    fields = dict.fromkeys(key for each in data for key in each)
    controls = dict.fromkeys(name for task in annotations for each in task or () for name in each)
    titles = [*table.columns, *(f"data.{key}" for key in fields), *controls]
    added = column_names(titles)[len(table.columns) :]
    control_of = dict(zip(added[len(fields) :], controls, strict=True))

    def labels(_: Table, column: str) -> list[Any]:
        name = control_of[column]
        return [
            _CANCELLED if task is None else consensus(each.get(name) for each in task) for task in annotations
        ]

    cells = [[each.get(key) for each in data] for key in fields]
    cells += [[_shown(label) for label in labels(table, column)] for column in control_of]
    return replace(
        table.with_columns(dict(zip(added, cells, strict=True))),
        text_columns=flattened or added[: len(fields)],
        label_columns=tuple(control_of),
        read_labels=labels,
    )


def _annotations(task: Row) -> list[dict[str, Any]] | None:
    """Return each counted annotation's answers by control, or None if every annotation was withdrawn."""
    every = _parsed(task.get("annotations") or task.get("completions") or [])
    kept = [
        each
        for each in every
        if not (each.get("was_cancelled") or each.get("skipped") or each.get("last_action") == "rejected")
    ]
    if every and not kept:
        return None
    return [
        {
            str(result["from_name"]): answer
            for result in each.get("result") or []
            if (answer := _answer(result.get("value"))) is not None
        }
        for each in [each for each in kept if each.get("ground_truth")] or kept
    ]


def _answer(value: Any) -> list[str] | float | None:
    """Read a control's value. One with offsets is about a span, and so is no answer for the whole text."""
    if not isinstance(value, Mapping) or value.get("start") is not None:
        return None
    control = next((name for name in _CONTROLS if value.get(name) is not None), None)
    if control is None:
        return None
    if control in ("rating", "number"):
        return float(value[control])
    # A taxonomy's choice, or a nested one, is a path from the root.
    return [" / ".join(each) if isinstance(each, list) else each for each in value[control][:]]


def _shown(label: Any) -> Any:
    if isinstance(label, NoLabel):
        return None
    return label[0] if isinstance(label, list) and len(label) == 1 else label


def matches_rows(table: Table) -> bool:
    return all(map(table.find, ("id", "annotation_id", "annotator")))


def read_rows(table: Table) -> Table:
    """These exports do not say which columns were imported and which were annotated."""
    others = tuple(column for column in table.columns if fold(column) not in _BOOKKEEPING)
    return replace(table, text_columns=others, label_columns=others, read_labels=_row_labels)


def _row_labels(table: Table, column: str) -> list[Any]:
    answers = map_rows(table, _TOOL, lambda row: _cell_answer(row[column]))
    if any(isinstance(answer, list) for answer in answers):  # A lone choice is bare, and may hold a comma.
        answers = [[each] if isinstance(each, str) and not is_blank(each) else each for each in answers]
    tasks = [as_text(cell) or index for index, cell in enumerate(table.cells("id"))]
    return merged(tasks, answers, consensus)


def _cell_answer(cell: Any) -> Any:
    """Read `{"choices": [...]}` or `[{"rating": 4}]`, and leave any other cell as it is."""
    value = as_container(cell)
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    return cell if (answer := _answer(value)) is None else answer
