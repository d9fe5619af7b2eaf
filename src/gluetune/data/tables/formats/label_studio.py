"""Label Studio's exports. JSON has a task per row, and CSV and JSON-MIN have an annotation per row."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gluetune.data.tables.cells import as_container, as_text, is_blank
from gluetune.data.tables.formats.annotations import Row, consensus, first_filled, map_rows, merged, parsed
from gluetune.data.tables.names import fold
from gluetune.data.tables.table import NoLabel, Table, column_names

_TOOL = "Label Studio"
#: The kinds of control that answer for a whole text. Each is also the key of its value.
_CONTROLS = ("choices", "taxonomy", "rating", "number")
_TASK_KEYS = {"annotations", "completions", "predictions"}  # Versions before 1.0 say `completions`.
_METADATA = {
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
    """Return whether the rows are Label Studio's JSON tasks. Unannotated ones have nothing but `data`."""
    annotated = bool(_TASK_KEYS & set(table.columns))
    if annotated and _flattened_fields(table):
        return True
    is_task = annotated or set(table.columns) <= {"id", "data", "meta"}
    return is_task and isinstance(parsed(first_filled(table, "data")), Mapping)


def _flattened_fields(table: Table) -> tuple[str, ...]:
    """Return the `data.*` columns that pandas' `json_normalize` leaves in place of `data`."""
    fields = tuple(column for column in table.columns if column.startswith("data."))
    return () if "data" in table.columns else fields


def read_tasks(table: Table) -> Table:
    """Add a column for each field of the tasks' `data`, and one for each labelling control's answers."""
    flattened = _flattened_fields(table)
    data = map_rows(table, _TOOL, lambda task: {} if flattened else dict(parsed(task["data"]).items()))
    annotations = map_rows(table, _TOOL, _annotations)
    fields = dict.fromkeys(key for values in data for key in values)
    controls = dict.fromkeys(name for task in annotations for answers in task or () for name in answers)
    titles = [*table.columns, *(f"data.{key}" for key in fields), *controls]
    added = column_names(titles)[len(table.columns) :]
    control_of = dict(zip(added[len(fields) :], controls, strict=True))

    def labels(_: Table, column: str) -> list[Any]:
        name = control_of[column]
        return [
            _CANCELLED if task is None else consensus(answers.get(name) for answers in task)
            for task in annotations
        ]

    cells = [[values.get(key) for values in data] for key in fields]
    cells += [[_as_cell(label) for label in labels(table, column)] for column in control_of]
    return replace(
        table.with_columns(dict(zip(added, cells, strict=True))),
        text_columns=flattened or added[: len(fields)],
        label_columns=tuple(control_of),
        read_labels=labels,
    )


def _annotations(task: Row) -> list[dict[str, Any]] | None:
    """Return each annotation's answers by control, or None if all were withdrawn. Ground truth overrules."""
    given = parsed(task.get("annotations") or task.get("completions") or [])
    kept = [annotation for annotation in given if not _is_withdrawn(annotation)]
    if given and not kept:
        return None
    ground_truth = [annotation for annotation in kept if annotation.get("ground_truth")]
    return [
        {
            str(result["from_name"]): answer
            for result in annotation.get("result") or []
            if (answer := _answer(result.get("value"))) is not None
        }
        for annotation in ground_truth or kept
    ]


def _is_withdrawn(annotation: Row) -> bool:
    cancelled = annotation.get("was_cancelled") or annotation.get("skipped")
    return bool(cancelled) or annotation.get("last_action") == "rejected"


def _answer(value: Any) -> list[str] | float | None:
    """Return a control's choices or number, or None if it is about a span instead of the whole text."""
    if not isinstance(value, Mapping) or value.get("start") is not None:
        return None
    control = next((name for name in _CONTROLS if value.get(name) is not None), None)
    if control is None:
        return None
    if control in ("rating", "number"):
        return float(value[control])
    # A taxonomy's choice, or a nested one, is a path from the root.
    return [" / ".join(choice) if isinstance(choice, list) else choice for choice in value[control][:]]


def _as_cell(label: Any) -> Any:
    """Return a label as a table's cell: None for no label, and a lone choice without its list."""
    if isinstance(label, NoLabel):
        return None
    return label[0] if isinstance(label, list) and len(label) == 1 else label


def matches_rows(table: Table) -> bool:
    """Return whether the table is Label Studio's CSV or JSON-MIN export, with an annotation per row."""
    return all(map(table.find, ("id", "annotation_id", "annotator")))


def read_rows(table: Table) -> Table:
    """Mark every column that is not metadata as a possible text or label, since these exports do not say."""
    others = tuple(column for column in table.columns if fold(column) not in _METADATA)
    return replace(table, text_columns=others, label_columns=others, read_labels=_row_labels)


def _row_labels(table: Table, column: str) -> list[Any]:
    """Give each task's first row the majority answer of all its rows, and leave out the others."""
    answers = map_rows(table, _TOOL, lambda row: _cell_answer(row[column]))
    if any(isinstance(answer, list) for answer in answers):  # A lone choice is bare, and may hold a comma.
        answers = [[cell] if isinstance(cell, str) and not is_blank(cell) else cell for cell in answers]
    tasks = [as_text(cell) or index for index, cell in enumerate(table.cells("id"))]
    return merged(tasks, answers, consensus)


def _cell_answer(cell: Any) -> Any:
    """Read `{"choices": [...]}` or `[{"rating": 4}]`, and leave any other cell as it is."""
    value = as_container(cell)
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    return cell if (answer := _answer(value)) is None else answer
