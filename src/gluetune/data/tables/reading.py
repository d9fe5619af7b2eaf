"""Reading a table from a file, from standard input (`-`) or from memory."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

from gluetune.data.tables import delimited, frames, limits, mappings, names, workbooks
from gluetune.data.tables.cells import half_character, has_half_character
from gluetune.data.tables.decoding import Text
from gluetune.data.tables.grid import read_grid
from gluetune.data.tables.options import TableOptions, listed
from gluetune.data.tables.table import Table, batches, no_rows
from gluetune.errors import UsageError

__all__ = ["STANDARD_INPUT", "SUFFIXES", "Table", "join", "read_pieces", "read_table"]

STANDARD_INPUT = "-"
_DELIMITED = (".csv", ".tsv", ".tab")
_JSON_LINES = (".jsonl", ".ndjson")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (*_DELIMITED, ".txt", ".json", *_JSON_LINES, *_WORKBOOKS, ".parquet")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


def read_table(source: Any, options: TableOptions | None = None, *, expect: Iterable[str] = ()) -> Table:
    """All of a table. `expect` names columns that it probably has, which helps to find its header."""
    return join(read_pieces(source, options, expect=expect))


def join(pieces: Iterable[Table]) -> Table:
    """One table from the pieces of `read_pieces`, of which the last has the most columns."""
    table, *rest = pieces
    for piece in rest:
        table.rows += piece.rows
        table.row_numbers += piece.row_numbers
    if rest and len(rest[-1].columns) > len(table.columns):
        table.columns = rest[-1].columns
        table.rows = [row + (None,) * (len(table.columns) - len(row)) for row in table.rows]
    return table


def read_pieces(
    source: Any, options: TableOptions | None = None, *, expect: Iterable[str] = ()
) -> Iterator[Table]:
    """A table, a thousand rows at a time. Only workbooks and JSON documents are held whole."""
    options = options or {}
    if isinstance(source, str | PathLike):
        asked = chain(expect, *map(listed, (options.get("text"), options.get("label"), options.get("id"))))
        expected = {names.fold(name) for name in map(str, asked) if not name.isdecimal()} - {""}
        name = "standard input" if str(source) == STANDARD_INPUT else str(source)
        pieces = _read_file(name, Path(source), options, expected | names.KNOWN)
    else:
        name = f"the {type(source).__name__}"
        pieces = _read_memory(name, source)
    empty = True
    try:
        for piece in pieces:
            if not piece.columns:
                raise no_rows(name)
            _check_cells(piece)
            empty = False
            yield piece
    except OSError as error:
        raise UsageError(
            "unreadable_file", f"{name} cannot be read: {error.strerror or error}. Check the path."
        ) from None
    if empty:
        raise no_rows(name)


def _check_cells(piece: Table) -> None:
    for index, row in enumerate(piece.rows):
        for cell in row:
            if isinstance(cell, str) and len(cell) > limits.CELL_CHARACTERS:
                raise limits.cell_too_long(piece.place(index))
            if has_half_character(cell):
                raise half_character(piece.place(index))


def _read_file(name: str, path: Path, options: TableOptions, expected: set[str]) -> Iterator[Table]:
    suffix = path.suffix.casefold()
    with nullcontext(sys.stdin.buffer) if str(path) == STANDARD_INPUT else path.open("rb") as stream:
        if suffix == ".parquet":
            yield from frames.read_parquet(path)
        elif suffix in _WORKBOOKS:
            records, notes = workbooks.read_sheet(path, options.get("sheet"), expected)
            yield from read_grid(name, records, options.get("header"), expected, notes)
        else:
            yield from _read_text(Text(name, stream, options.get("encoding")), suffix, options, expected)


def _read_text(text: Text, suffix: str, options: TableOptions, expected: set[str]) -> Iterator[Table]:
    if suffix in (".json", *_JSON_LINES) or (suffix not in _DELIMITED and _JSON_START.match(text.sample)):
        whole = suffix == ".json" or text.sample.lstrip().startswith("[")
        objects = mappings.json_document(text) if whole else mappings.json_lines(text)
        return mappings.read_mappings(text.name, objects, text.notes)

    chosen = options.get("separator")
    separator = delimited.parse_separator(chosen) if chosen else delimited.find_separator(text)
    said_to_be_table = suffix in _DELIMITED or chosen or options.get("header") is not None
    if not said_to_be_table and not _looks_like_table(text, separator, expected):
        return _read_lines(text)
    usual = chosen or separator in ("\t" if suffix == ".tsv" else ",", delimited.ONE_COLUMN)
    notes = text.notes + ([] if usual else [f"separator {separator!r}"])
    records = delimited.read_records(text, separator)
    return read_grid(text.name, records, options.get("header"), expected, notes)


def _looks_like_table(text: Text, separator: str, expected: set[str]) -> bool:
    """Sentences have commas too, so it takes tabs or a header to make a table of them."""
    top = delimited.sample_rows(text, separator)[:1]
    return separator == "\t" or any(names.fold(cell) in expected - names.ID for row in top for cell in row)


def _read_lines(text: Text) -> Iterator[Table]:
    notes = [*text.notes, "one text per line (--separator reads it as a table)"]
    for batch in batches(enumerate(text.lines(), 1)):
        rows = [(line.rstrip("\r\n"),) for _, line in batch]
        yield Table(text.name, ("text",), rows, [number for number, _ in batch], notes)


def _read_memory(name: str, source: Any) -> Iterator[Table]:
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        return frames.read_data_frame(name, source)
    if hasattr(source, "features") and hasattr(source, "__len__"):
        return frames.read_hugging_face(name, source)
    if not isinstance(source, Iterable):
        raise UsageError(
            "bad_table",
            f"{source!r:.40} is not a table. Give a path, a DataFrame, a Dataset or a list of dicts.",
        )
    rows = mappings.rows_in(source) if isinstance(source, Mapping) else source
    return mappings.read_mappings(name, enumerate(map(_named_cells, rows), 1), [])


def _named_cells(row: Any) -> Any:
    if isinstance(row, str):
        return {"text": row}
    if isinstance(row, tuple | list):
        return {f"column {position}": cell for position, cell in enumerate(row, 1)}
    return row
