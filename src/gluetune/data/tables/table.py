"""`Table`, the rows and named columns that every reader produces, and reading tables in chunks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any

from gluetune.data.tables.cells import CONTAINERS, as_text, nested_value
from gluetune.data.tables.names import column_key, fold
from gluetune.data.tables.options import Column
from gluetune.errors import UsageError, unknown
from gluetune.messages import Notice

#: Readers yield a table in chunks, and infer its form from the first. A chunk ends with the row that
#: reaches either of these sizes.
CHUNK_ROWS = 1000
CHUNK_CHARACTERS = 2_000_000

#: A row's number in its file, and its cells.
NumberedRow = tuple[int, Sequence[Any]]


@dataclass(frozen=True)
class NoLabel:
    """Takes the place of a label in a row that is left out, and says why."""

    #: The end of the warning "left out 3 rows ...".
    reason: str = "with no label"


@dataclass
class Table:
    """Rows under named columns, with what was learned while reading them. It may be one chunk of a file."""

    #: What messages call it: the file's path.
    name: str
    columns: tuple[str, ...]
    #: One cell per column, typed as in the file. In CSV and TSV every cell is a string.
    rows: list[tuple[Any, ...]] = field(default_factory=list)
    #: Where each row is in the file, counting from 1 as a spreadsheet does (lines, in JSON Lines).
    row_numbers: list[int] = field(default_factory=list)
    #: What was inferred about the file, for the log: `header in row 3`, `no header`.
    notes: list[str] = field(default_factory=list)
    #: The class names, in order, of each column that declares them.
    declared_classes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: Warnings about how the file was read. Each comes with one chunk only.
    notices: list[Notice] = field(default_factory=list)
    #: What separated the columns, if the file was delimited text or plain lines.
    separator: str | None = None
    #: A known format says which columns may hold the text, and which the label. None means any.
    text_columns: tuple[str, ...] | None = None
    label_columns: tuple[str, ...] | None = None
    #: A known format's function that reads each row's label, or `NoLabel`, from one of `label_columns`.
    #: It is given the whole table, since several rows may be annotations of one text.
    read_labels: Callable[["Table", str], list[Any]] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def find(self, name: str) -> str | None:
        """Return the column or nested field that matches `name` in any case and punctuation, or None."""
        if name in self.columns or any(cell is not None for cell in self._nested_cells(name) or ()):
            return name
        for spelling in (fold, column_key):
            wanted = spelling(name)
            for column in self.columns:
                if wanted and spelling(column) == wanted:
                    return column
        return None

    def resolve(self, column: Column) -> str:
        """Return the column that a user gave by name or by position from 1, and refuse an unknown one."""
        wanted = str(column).strip()
        if isinstance(column, str) and (found := self.find(wanted)) is not None:
            return found
        if wanted.isdecimal() and 1 <= int(wanted) <= len(self.columns):
            return self.columns[int(wanted) - 1]
        error = unknown("column", wanted, self.columns)
        raise UsageError(
            error.code, f"{self.name}: {error} A position from 1 to {len(self.columns)} also works."
        )

    def cells(self, column: Column) -> list[Any]:
        """Return a column's cells. A nested field that these rows lack gives None, as in any other row."""
        if column not in self.columns and (nested := self._nested_cells(str(column))) is not None:
            return list(nested)
        position = self.columns.index(self.resolve(column))
        return list(map(itemgetter(position), self.rows))

    def texts(self, column: Column) -> list[str]:
        """Return a column's cells as text."""
        return [cell if isinstance(cell, str) else as_text(cell) for cell in self.cells(column)]

    def place(self, index: int) -> str:
        """Return the file and row number of `rows[index]`, for a message."""
        return f"{self.name}, row {self.row_numbers[index]}"

    def with_rows(self, rows: Iterable[tuple[int, Any]], *, only_strings: bool = False) -> Iterator["Table"]:
        """Yield copies of this empty table that hold the numbered `rows`, one chunk at a time.

        Each chunk takes over the warnings that were added to `notices` while its rows were read.
        """
        for chunk in in_chunks(rows, only_strings=only_strings):
            cells, numbers = [row for _, row in chunk], [number for number, _ in chunk]
            yield replace(self, rows=cells, row_numbers=numbers, notices=self.notices.copy())
            self.notices.clear()

    def with_columns(self, added: Mapping[str, Sequence[Any]]) -> "Table":
        """Return a copy with further columns, whose names must be new."""
        rows = [row + tuple(cells) for row, *cells in zip(self.rows, *added.values(), strict=True)]
        return replace(self, columns=(*self.columns, *added), rows=rows)

    def _nested_cells(self, name: str) -> Iterator[Any] | None:
        """Return the cells of a dotted name such as `data.text`, or None if it starts with no column."""
        parents = [column for column in self.columns if name.startswith(f"{column}.")]
        if not parents:
            return None
        parent = max(parents, key=len)
        position, keys = self.columns.index(parent), name[len(parent) + 1 :].split(".")
        return (nested_value(row[position], keys) for row in self.rows)


def in_chunks(
    records: Iterable[tuple[int, Any]], *, only_strings: bool = False
) -> Iterator[list[tuple[int, Any]]]:
    """Group numbered rows into lists that are bounded both in rows and in characters.

    Rows whose cells are `only_strings` are measured several times faster.
    """
    chunk, size = [], 0
    for record in records:
        chunk.append(record)
        size += len(" ".join(record[1])) if only_strings else _characters(record[1])
        if len(chunk) == CHUNK_ROWS or size >= CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _characters(row: Any) -> int:
    """Estimate a row's size: the characters in all its cells, nested ones too, plus one for each cell."""
    size = 0
    cells = [*row.values()] if isinstance(row, dict) else [*row] if isinstance(row, CONTAINERS) else [row]
    for cell in cells:  # The list grows as nested cells are found.
        if isinstance(cell, (str, bytes)):
            size += len(cell)
        elif isinstance(cell, CONTAINERS):
            cells += cell.values() if isinstance(cell, dict) else cell
            if len(cells) > CHUNK_CHARACTERS:  # That is enough, and a list in memory may contain itself.
                break
    return size + len(cells)


def join(chunks: Iterable[Table]) -> Table:
    """Concatenate chunks into one table. A column that only later chunks have is None in earlier rows."""
    all_chunks = list(chunks)
    columns = tuple(dict.fromkeys(column for chunk in all_chunks for column in chunk.columns))
    table = replace(all_chunks[0], columns=columns, rows=[], row_numbers=[], notices=[])
    for chunk in all_chunks:
        if chunk.columns == columns:
            table.rows += chunk.rows
        else:
            named = (dict(zip(chunk.columns, row, strict=True)) for row in chunk.rows)
            table.rows += [tuple(map(cells.get, columns)) for cells in named]
        table.row_numbers += chunk.row_numbers
        table.notices += chunk.notices
    return table


def column_names(titles: Iterable[str]) -> tuple[str, ...]:
    """Make trimmed and distinct column names from a header. A blank title becomes `column <position>`."""
    names: dict[str, None] = {}
    for position, title in enumerate(titles, 1):
        name = " ".join(title.split()) or f"column {position}"
        names[f"{name} ({position})" if name in names else name] = None
    return tuple(names)


def no_rows(name: str) -> UsageError:
    """Build the error for a table that has no data."""
    return UsageError("empty_table", f"{name} has no rows of data. Check that it is the right file.")
