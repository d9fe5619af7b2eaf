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
from gluetune.data.tables.cells import has_lone_surrogate, lone_surrogate_error
from gluetune.data.tables.formats import fasttext
from gluetune.data.tables.grid import read_grid
from gluetune.data.tables.options import TableOptions, listed
from gluetune.data.tables.table import Table, join, no_rows
from gluetune.data.tables.text_file import TextFile
from gluetune.errors import UsageError
from gluetune.messages import log

STANDARD_INPUT = "-"
_DELIMITED = (".csv", ".tsv", ".tab")
_JSON_LINES = (".jsonl", ".ndjson")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (*_DELIMITED, ".txt", ".json", *_JSON_LINES, *_WORKBOOKS, ".parquet")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')

#: Formats that would otherwise be misread as lines of text, or refused for their encoding.
_UNSUPPORTED = {
    "XML": (".xml",),
    "HTML": (".html", ".htm"),
    "YAML": (".yaml", ".yml"),
    "ARFF": (".arff",),
    "CoNLL": (".conll", ".conllu"),
    "spaCy's binary format": (".spacy",),
    "a pickle": (".pkl", ".pickle"),
    "Arrow": (".arrow", ".feather"),
    "a database": (".db", ".sqlite", ".sqlite3"),
    "a document": (".pdf", ".doc", ".docx", ".odt", ".rtf"),
}
_UNSUPPORTED_STARTS = {
    "XML": re.compile(r"\s*<\?xml\s"),
    "ARFF": re.compile(r"(?:\s*+%.*+)*+\s*@relation\s", re.IGNORECASE),
}
_ARCHIVES = (".zip", ".gz", ".tgz", ".tar", ".bz2", ".xz", ".zst", ".7z")


def read_table(source: Any, options: TableOptions | None = None, *, expect: Iterable[str] = ()) -> Table:
    """Read all of a table, and log any warnings. The columns in `expect` help to find its header."""
    table = join(read_chunks(source, options, expect=expect))
    for notice in table.notices:
        log.warning("%s", notice.message)
    return table


def read_chunks(
    source: Any,
    options: TableOptions | None = None,
    *,
    expect: Iterable[str] = (),
    expect_separator: str | None = None,
) -> Iterator[Table]:
    """Read a table in chunks of bounded size. Only workbooks and JSON documents are held whole.

    Args:
        source: A path, `-` for standard input, a DataFrame, a `datasets.Dataset`, or rows in memory.
        options: How to read the file. Whatever is left out is detected.
        expect: Columns that the table probably has, which help to find its header.
        expect_separator: Splits a file of plain lines into columns, if every line has it.
    """
    options = options or {}
    if not isinstance(source, str | PathLike):
        name = f"the {type(source).__name__}"
        return checked(name, _read_memory(name, source))
    asked = chain(expect, *map(listed, (options.get("text"), options.get("label"), options.get("id"))))
    expected = {names.fold(name) for name in map(str, asked) if not name.isdecimal()} - {""}
    name = "standard input" if str(source) == STANDARD_INPUT else str(source)
    return checked(name, _read_file(name, Path(source), options, expected | names.KNOWN, expect_separator))


def checked(name: str, chunks: Iterable[Table]) -> Iterator[Table]:
    """Pass on a reader's chunks, refusing an unreadable file, an empty table and cells past the limits."""
    empty = True
    try:
        for chunk in chunks:
            if not chunk.columns:
                raise no_rows(name)
            _check_cells(chunk)
            empty = False
            yield chunk
    except OSError as error:
        raise UsageError(
            "unreadable_file",
            f"{error.filename or name} cannot be read: {error.strerror or error}. Check the path.",
        ) from None
    if empty:
        raise no_rows(name)


def _check_cells(chunk: Table) -> None:
    """Refuse a cell that is longer than the limit or has a lone surrogate."""
    for index, row in enumerate(chunk.rows):
        for cell in row:
            if isinstance(cell, str):
                if len(cell) > limits.CELL_CHARACTERS:
                    raise limits.cell_too_long(chunk.place(index))
                if cell.isascii():
                    continue
            if has_lone_surrogate(cell):
                raise lone_surrogate_error(chunk.place(index))


def _read_file(
    name: str, path: Path, options: TableOptions, expected: set[str], expect_separator: str | None
) -> Iterator[Table]:
    """Yield a file's chunks, using the reader that its suffix calls for."""
    suffix = path.suffix.casefold()
    if suffix in _ARCHIVES:
        raise UsageError("unsupported_format", f"{name} is an archive. Unpack it, and give what is inside.")
    _refuse_formats(name, [title for title, suffixes in _UNSUPPORTED.items() if suffix in suffixes])
    with nullcontext(sys.stdin.buffer) if str(path) == STANDARD_INPUT else path.open("rb") as stream:
        if suffix == ".parquet":
            yield from frames.read_parquet(path)
        elif suffix in _WORKBOOKS:
            records, notes = workbooks.read_sheet(path, options.get("sheet"), expected)
            yield from read_grid(name, records, options.get("header"), expected, notes)
        else:
            text = TextFile(name, stream, options.get("encoding"))
            try:
                for chunk in _read_text(text, suffix, options, expected, expect_separator):
                    chunk.notices, text.notices = text.notices + chunk.notices, []
                    yield chunk
            finally:
                text.detach()  # Standard input must stay open.


def _refuse_formats(name: str, titles: list[str]) -> None:
    """Refuse the file if `titles`, the unsupported formats that it matches, is not empty."""
    if titles:
        raise UsageError(
            "unsupported_format",
            f"{name} is {titles[0]}, which gluetune does not read. Export its rows as CSV or JSON Lines.",
        )


def _read_text(
    text: TextFile, suffix: str, options: TableOptions, expected: set[str], expect_separator: str | None
) -> Iterator[Table]:
    """Detect whether a text file is JSON, fastText, delimited or one text per line, and read it as that."""
    _refuse_formats(
        text.name, [title for title, start in _UNSUPPORTED_STARTS.items() if start.match(text.sample)]
    )
    if suffix in (".json", *_JSON_LINES) or (suffix not in _DELIMITED and _JSON_START.match(text.sample)):
        whole = suffix == ".json" or text.sample.lstrip().startswith("[")
        objects = mappings.json_document(text) if whole else mappings.json_lines(text)
        return mappings.read_mappings(text.name, objects, text.notes)

    chosen, header = options.get("separator"), options.get("header")
    if not chosen and header is None and fasttext.matches(text, may_have_header=suffix in _DELIMITED):
        return fasttext.read(text)
    separator = delimited.parse_separator(chosen) if chosen else delimited.find_separator(text)
    said_to_be_table = suffix in _DELIMITED or chosen or header is not None
    if not said_to_be_table and not _looks_like_table(text, separator, expected):
        if not (expect_separator and delimited.splits_every_row(text, expect_separator)):
            return _read_lines(text)
        separator = expect_separator
    usual = chosen or separator in ("\t" if suffix == ".tsv" else ",", delimited.ONE_COLUMN)
    notes = text.notes + ([] if usual else [f"separator {separator!r}"])
    return read_grid(text.name, delimited.read_records(text, separator), header, expected, notes, separator)


def _looks_like_table(text: TextFile, separator: str, expected: set[str]) -> bool:
    """Return whether a plain file has tabs or a familiar header. Commas alone may be punctuation."""
    top = delimited.sample_rows(text, separator)[:1]
    return separator == "\t" or any(names.fold(cell) in expected - names.ID for row in top for cell in row)


def _read_lines(text: TextFile) -> Iterator[Table]:
    """Read a file as a table with one `text` column, which has a row for each line."""
    notes = [*text.notes, "one text per line (--separator reads it as a table)"]
    rows = ((line.rstrip("\r\n"),) for line in text.lines())
    table = Table(text.name, ("text",), notes=notes, separator=delimited.ONE_COLUMN)
    return table.with_rows(enumerate(rows, 1), only_strings=True)


def _read_memory(name: str, source: Any) -> Iterator[Table]:
    """Read a DataFrame, a `datasets.Dataset`, a dict of columns, or an iterable of rows or strings."""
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
    """Name the cells of a row in memory: a string is its `text`, and a tuple's cells go by position."""
    if isinstance(row, str):
        return {"text": row}
    return mappings.by_position(row) if isinstance(row, tuple | list) else row
