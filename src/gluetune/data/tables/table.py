"""Rows under named columns, whatever they were read from."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from operator import itemgetter
from typing import Any, TypeVar

from gluetune.data.tables.cells import CONTAINERS, as_text
from gluetune.data.tables.containers import nested_value
from gluetune.data.tables.names import column_key, fold
from gluetune.data.tables.options import Column
from gluetune.errors import UsageError, unknown
from gluetune.messages import Notice

#: Readers yield a table in pieces, and infer its form from the first. A piece ends with the row that
#: reaches either of these sizes.
PIECE_ROWS = 1000
PIECE_CHARACTERS = 2_000_000

#: A row's number in its file, and its cells.
NumberedRow = tuple[int, Sequence[Any]]
T = TypeVar("T")


@dataclass(frozen=True)
class NoLabel:
    """Stands in for the label of a row that is left out."""

    #: Completes "left out 3 rows".
    reason: str = "with no label"


@dataclass
class Table:
    #: What messages call it: the file's path.
    name: str
    columns: tuple[str, ...]
    #: One cell per column, typed as in the file. In CSV and TSV every cell is a string.
    rows: list[tuple[Any, ...]]
    #: Where each row is in the file, counting from 1 as a spreadsheet does (lines, in JSON Lines).
    row_numbers: list[int]
    #: What was inferred on the way and is worth telling: `header in row 3`, `no header`.
    notes: list[str] = field(default_factory=list)
    #: The class names, in order, of each column that declares them.
    declared_classes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: Warnings about how the file was read. Each comes with one piece only.
    notices: list[Notice] = field(default_factory=list)
    #: What separated the columns, if the file was delimited text or plain lines.
    separator: str | None = None
    #: A known format says which columns may hold the text, and which the label. None means any.
    text_columns: tuple[str, ...] | None = None
    label_columns: tuple[str, ...] | None = None
    #: A known format's way from one of its `label_columns` to each row's label, or `NoLabel`. It is given
    #: the whole table, since several rows may be annotations of one text.
    read_labels: Callable[["Table", str], list[Any]] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def find(self, name: str) -> str | None:
        """Return the column of this name in whatever letter case and punctuation, or a nested field."""
        if name in self.columns or any(cell is not None for cell in self._nested_cells(name) or ()):
            return name
        for spelling in (fold, column_key):
            wanted = spelling(name)
            if found := next((each for each in self.columns if wanted and spelling(each) == wanted), None):
                return found
        return None

    def resolve(self, column: Column) -> str:
        """The name of the column that a user means by a name or a position."""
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
        """Where `rows[index]` is, for a message."""
        return f"{self.name}, row {self.row_numbers[index]}"

    def with_columns(self, added: Mapping[str, Sequence[Any]]) -> "Table":
        """Return a copy with further columns, whose names must be new."""
        rows = [row + tuple(cells) for row, *cells in zip(self.rows, *added.values(), strict=True)]
        return replace(self, columns=(*self.columns, *added), rows=rows)

    def _nested_cells(self, name: str) -> Iterator[Any] | None:
        """Return the cells of a dotted name such as `data.text`, or None if it starts with no column."""
        owners = [column for column in self.columns if name.startswith(f"{column}.")]
        if not owners:
            return None
        owner = max(owners, key=len)
        position, keys = self.columns.index(owner), name[len(owner) + 1 :].split(".")
        return (nested_value(row[position], keys) for row in self.rows)


def batches(items: Iterable[T], size: int = PIECE_ROWS) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def in_pieces(
    records: Iterable[tuple[int, Any]], *, only_strings: bool = False
) -> Iterator[list[tuple[int, Any]]]:
    """Group numbered rows into lists that are bounded both in rows and in characters.

    Rows whose cells are `only_strings` are measured several times faster.
    """
    piece, size = [], 0
    for record in records:
        piece.append(record)
        size += len(" ".join(record[1])) if only_strings else _characters(record[1])
        if len(piece) == PIECE_ROWS or size >= PIECE_CHARACTERS:
            yield piece
            piece, size = [], 0
    if piece:
        yield piece


def _characters(row: Any) -> int:
    size = 0
    cells = [*row.values()] if isinstance(row, dict) else [*row] if isinstance(row, CONTAINERS) else [row]
    for cell in cells:  # The list grows as nested cells are found.
        if isinstance(cell, (str, bytes)):
            size += len(cell)
        elif isinstance(cell, CONTAINERS):
            cells += cell.values() if isinstance(cell, dict) else cell
            if len(cells) > PIECE_CHARACTERS:  # That is enough, and a list in memory may contain itself.
                break
    return size + len(cells)


def join(pieces: Iterable[Table]) -> Table:
    """Make one table from pieces, of which later ones may have further columns."""
    every = list(pieces)
    columns = tuple(dict.fromkeys(column for piece in every for column in piece.columns))
    table = replace(every[0], columns=columns, rows=[], row_numbers=[], notices=[])
    for piece in every:
        if piece.columns == columns:
            table.rows += piece.rows
        else:
            named = (dict(zip(piece.columns, row, strict=True)) for row in piece.rows)
            table.rows += [tuple(map(cells.get, columns)) for cells in named]
        table.row_numbers += piece.row_numbers
        table.notices += piece.notices
    return table


def column_names(titles: Iterable[str]) -> tuple[str, ...]:
    """Trimmed and distinct names. A column without a title is called by its position."""
    names: dict[str, None] = {}
    for position, title in enumerate(titles, 1):
        name = " ".join(title.split()) or f"column {position}"
        names[f"{name} ({position})" if name in names else name] = None
    return tuple(names)


def no_rows(name: str) -> UsageError:
    return UsageError("empty_table", f"{name} has no rows of data. Check that it is the right file.")
