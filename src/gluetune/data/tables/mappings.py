"""Reading tables whose rows are objects: JSON, JSON Lines and lists of dicts."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from gluetune.data.tables import limits
from gluetune.data.tables.table import Table, column_names, in_chunks
from gluetune.data.tables.text_file import TextFile
from gluetune.errors import UsageError

_DECODER = json.JSONDecoder(strict=False)  # Lets a raw tab stand in a string.
_NOT_SPACE = re.compile(r"\S")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


def read_mappings(name: str, records: Iterable[tuple[int, Any]], notes: list[str]) -> Iterator[Table]:
    """Yield numbered dicts as chunks of a table. A key that appears late adds a column from there on."""
    keys: dict[Any, Any] = {}  # The values are not used.
    for batch in in_chunks((number, _named_cells(record)) for number, record in records):
        for number, record in batch:
            if not isinstance(record, dict):
                raise UsageError(
                    "bad_row",
                    f"{name}, row {number} is {record!r:.40}, not an object with named cells. "
                    'Write each row as {"text": ..., "label": ...}.',
                )
            keys.update(record)
            if len(keys) > limits.COLUMNS:
                raise limits.too_many_columns(f"{name}, row {number}")
        rows = [tuple(map(record.get, keys)) for _, record in batch]
        yield Table(name, column_names(map(str, keys)), rows, [number for number, _ in batch], notes)


def _named_cells(row: Any) -> Any:
    """Return a row as a new dict if it is a mapping or spaCy's `[text, {...}]` pair, and else unchanged.

    Any other list in a file is refused later, since it may be a header.
    """
    if isinstance(row, dict):
        return dict(row)  # A generator may fill the same dict again for its next row.
    if isinstance(row, list) and len(row) == 2 and isinstance(row[1], Mapping):
        return by_position(row)
    return dict(row) if isinstance(row, Mapping) else row


def by_position(cells: Iterable[Any]) -> dict[str, Any]:
    """Name a row's cells `column 1`, `column 2` and so on."""
    return {f"column {position}": cell for position, cell in enumerate(cells, 1)}


def json_lines(text: TextFile) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value of a JSON Lines file with its line number."""
    for number, line in enumerate(text.lines(), 1):
        for value in _values(line, text.name, number):
            yield number, value


def json_document(text: TextFile) -> Iterator[tuple[int, Any]]:
    """Read a whole JSON file, and return its rows, numbered from 1."""
    values = list(_values(text.read(), text.name, 1))
    return enumerate(rows_in(values[0]) if len(values) == 1 else values, 1)


def rows_in(document: Any) -> Iterable[Any]:
    """Return the rows of a JSON document: a list, an object around a list, or any of pandas' layouts."""
    if not isinstance(document, Mapping):
        return document if isinstance(document, list) else [document]
    if isinstance(document.get("columns"), list) and _is_list_of(list, document.get("data")):
        return (dict(zip(map(str, document["columns"]), row, strict=False)) for row in document["data"])
    if isinstance(document.get("data"), Mapping) and document.keys() & {"annotations", "completions"}:
        return [document]  # It is one of Label Studio's tasks, and not an object around the rows.
    parts = list(document.values())
    if len(lists := [part for part in parts if _is_list_of(dict, part)]) == 1:
        return lists[0]
    if _is_list_of(list, parts) and len(set(map(len, parts))) == 1:
        return (dict(zip(document, row, strict=True)) for row in zip(*parts, strict=True))
    if _is_list_of(dict, parts):
        if all(str(key).isdecimal() for key in parts[0]):
            return ({column: cells.get(key) for column, cells in document.items()} for key in parts[0])
        return parts
    return [document]


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def _values(source: str, name: str, first_line: int) -> Iterator[Any]:
    """Yield each JSON value in `source`, which may hold several, and refuse invalid JSON by its line."""

    def place(offset: int) -> str:
        line = first_line + source.count("\n", 0, min(offset, len(source) - 1))
        return f"{name}, line {line}"

    may_be_deep = source.count("[") + source.count("{") > limits.JSON_DEPTH
    end, last = 0, len(source.rstrip())
    while end < last and (first := _NOT_SPACE.search(source, end)):
        start = first.start()
        try:
            value, end = _DECODER.raw_decode(source, start)
            if may_be_deep and _is_too_deep(value):
                raise _too_deep(place(start))
            if _SURROGATE_ESCAPE.search(source, start, end):
                json.dumps(value, ensure_ascii=False).encode()
        except RecursionError:
            raise _too_deep(place(start)) from None
        except UnicodeError:
            raise UsageError(
                "bad_json", f"{place(start)}: a \\ud... escape is half of a character. Complete or delete it."
            ) from None
        except ValueError as error:
            where, why = place(getattr(error, "pos", start)), getattr(error, "msg", "a number is too long")
            raise UsageError(
                "bad_json", f"{where} is not valid JSON ({why}). Correct or delete it."
            ) from None
        yield value


def _is_too_deep(value: Any) -> bool:
    """Return whether a JSON value nests more deeply than the limit, without using recursion."""
    level = [value]
    for _ in range(limits.JSON_DEPTH + 1):
        objects = [item.values() for item in level if isinstance(item, dict)]
        lists = [item for item in level if isinstance(item, list)]
        if not objects and not lists:
            return False
        level = list(chain(*objects, *lists))
    return True


def _too_deep(place: str) -> UsageError:
    return limits.exceeded(place, f"the JSON nests more than {limits.JSON_DEPTH} deep", "Flatten it.")
