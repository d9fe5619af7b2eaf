"""Reads one table of predictions, and matches its rows to a split's by id."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import PurePath
from typing import Any, NamedTuple

from gluetune.analysis.submitted.cells import CellReader, quoted
from gluetune.data.dataset import Split
from gluetune.data.tables.cells import as_text
from gluetune.data.tables.reading import read_table
from gluetune.data.tables.table import Table
from gluetune.data.tables.writing import unescape_cell
from gluetune.errors import UsageError
from gluetune.messages import first_few
from gluetune.tasks.catalog import BENCHMARKS
from gluetune.tasks.task import Prediction, Task

_ID_COLUMNS = ("id", "idx", "index")
_PREDICTION_COLUMNS = ("prediction", "predictions", "predicted", "predicted_label", "pred", "y_pred")
_OPTIONAL_COLUMNS = ("confidence", "probabilities", "split")
#: Spreadsheets open these, so text that looks like a formula was escaped on writing.
_ESCAPED_FORMATS = (".csv", ".tsv", ".xlsx", ".ods")
_IDS_SHOWN = 3


class _Row(NamedTuple):
    """The raw cells of one submitted row, with its number in the file."""

    number: int
    id: Any
    prediction: Any
    confidence: Any = None
    probabilities: Any = None
    split: Any = None


def read_submitted(source: Any, task: Task, split: Split) -> list[Prediction]:
    """Return the predictions for `split` in its row order, from a path or a table in memory."""
    return read_submitted_splits(source, task, [split])[0]


def read_submitted_splits(source: Any, task: Task, splits: Sequence[Split]) -> list[list[Prediction]]:
    """Return the predictions for each split in its row order, from one table.

    Args:
        source: A path, or a table in memory. For several splits it needs a `split` column.
        task: The task that was predicted.
        splits: The rows that were predicted.

    Raises:
        UsageError: An id is missing, repeated or unknown, or a prediction does not suit the task.
    """
    table = _read_table(source, splits)
    nested = task.name == "superglue/multirc" and table.find("passage") and not table.find("prediction")
    rows = list(_nested_rows(table) if nested else _flat_rows(table, task))
    if len(splits) > 1 and all(row.split is None for row in rows):
        raise UsageError(
            "ambiguous_split",
            f"{table.name} does not say which split each row is for. Add a `split` column, or name one "
            f"with --split: {' or '.join(split.name for split in splits)}.",
        )
    return [_align(table.name, _rows_for(table.name, rows, task, split), task, split) for split in splits]


def _read_table(source: Any, splits: Sequence[Split]) -> Table:
    """Read the table, and use the known ids to decide whether a table of two columns has a header."""
    try:
        table = read_table(source, expect=(*_ID_COLUMNS, *_PREDICTION_COLUMNS))
    except UsageError as error:
        if error.code != "ambiguous_header":
            raise
        table = read_table(source, {"header": 1})
    corner = table.columns[0]
    is_id = any(example.id == corner for split in splits for example in split.examples)
    if len(table.columns) == 2 and is_id and corner not in map(as_text, table.cells(1)):
        return read_table(source, {"header": "none"})
    return table


def _flat_rows(table: Table, task: Task) -> Iterator[_Row]:
    """Return the rows of an ordinary table, with the escaping of spreadsheet formulas undone."""
    escaped = PurePath(table.name).suffix.casefold() in _ESCAPED_FORMATS

    def cells(column: str | None) -> Sequence[Any]:
        if column is None:
            return [None] * len(table)
        return [unescape_cell(cell) for cell in table.cells(column)] if escaped else table.cells(column)

    columns = [*_needed_columns(table, task), *map(table.find, _OPTIONAL_COLUMNS)]
    return map(_Row._make, zip(table.row_numbers, *map(cells, columns), strict=True))


def _needed_columns(table: Table, task: Task) -> tuple[str, str]:
    """Return the names of the columns of ids and of predictions, or refuse a table that lacks one."""
    ids = next(filter(None, map(table.find, _ID_COLUMNS)), None)
    predictions = next(filter(None, map(table.find, _PREDICTION_COLUMNS)), None)
    label = table.find("label")
    if len(table.columns) == 2:
        unnamed = [column for column in table.columns if column not in (ids, predictions or label)]
        return ids or unnamed.pop(0), predictions or label or unnamed.pop(0)
    if predictions is None:
        # Beside a column of unknown meaning, `label` may well be the gold label, which would score 100.
        known = chain(_OPTIONAL_COLUMNS, task.fields, *task.columns.values())
        if set(table.columns) <= {ids, label, *map(table.find, known)}:
            predictions = label
    if ids is None or predictions is None:
        raise UsageError(
            "missing_column",
            f"{table.name} has no `{'prediction' if ids else 'id'}` column among {quoted(table.columns)}. "
            "Name the columns `id` and `prediction`, or give only those two, in that order.",
        )
    return ids, predictions


def _nested_rows(table: Table) -> Iterator[_Row]:
    """Yield a row per answer from MultiRC's official form, which nests them in questions and passages."""
    for index, passage in enumerate(table.cells("passage")):
        try:
            for question in passage["questions"]:
                for answer in question["answers"]:
                    yield _Row(table.row_numbers[index], answer["idx"], answer.get("label"))
        except (KeyError, TypeError):
            raise UsageError(
                "bad_row",
                f"{table.place(index)} is not in MultiRC's form. Write each passage as "
                '{"idx": 0, "passage": {"questions": [{"idx": 0, "answers": [{"idx": 0, "label": 1}]}]}}.',
            ) from None


def _rows_for(name: str, rows: list[_Row], task: Task, split: Split) -> list[_Row]:
    """Return the rows whose `split` cell names this split, or all of them if the column does not apply."""
    chosen = [row for row in rows if row.split == split.name]
    if task.name not in BENCHMARKS:
        # `predict` copies a user's columns, so this one may be theirs, and mean something else.
        return chosen if chosen and len(rows) > len(split) else rows
    if not chosen and rows and rows[0].split is not None:
        raise UsageError(
            "missing_predictions",
            f"{name} has no rows for the {split.name} split; its first is for {quoted(rows[0].split)}. "
            "Name the right one with --split.",
        )
    return chosen or rows


def _align(name: str, rows: list[_Row], task: Task, split: Split) -> list[Prediction]:
    """Parse the rows into predictions in the split's order, and refuse unknown, repeated or missing ids."""
    ids = [example.id for example in split.examples]
    known = set(ids)
    reader = CellReader(task)
    first_seen: dict[str, int] = {}
    predictions: dict[str, Prediction] = {}
    for row in rows:
        row_id = written if (written := as_text(row.id)) in known else written.strip()
        if row_id in split.skipped:
            continue
        try:
            if row_id not in known:
                raise UsageError(
                    "unknown_id",
                    f"The {split.name} split of {task.name} has no id {quoted(row_id)}; its ids start "
                    f"{_first_few(ids)}. Use those ids, or name the right split with --split.",
                )
            if row_id in first_seen:
                raise UsageError(
                    "repeated_id", f"The id {quoted(row_id)} is also in row {first_seen[row_id]}. Keep one."
                )
            first_seen[row_id] = row.number
            predictions[row_id] = reader.read(row.prediction, row.confidence, row.probabilities)
        except UsageError as error:
            raise UsageError(error.code, f"{name}, row {row.number}: {error}") from None
    if missing := [row_id for row_id in ids if row_id not in predictions]:
        raise UsageError(
            "missing_predictions",
            f"{name} lacks {len(missing):,} of the {len(ids):,} ids in the {split.name} split of "
            f"{task.name}: {_first_few(missing)}. Predict every row, or name the right split with --split.",
        )
    return [predictions[row_id] for row_id in ids]


def _first_few(ids: Sequence[str]) -> str:
    return first_few(map(quoted, ids), _IDS_SHOWN).removesuffix(".")  # The caller adds the full stop.
