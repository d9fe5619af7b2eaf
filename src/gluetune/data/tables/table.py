"""Rows under named columns, whatever they were read from."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

from gluetune.data.tables.names import fold
from gluetune.data.tables.options import Column
from gluetune.errors import UsageError, unknown

#: Readers yield a table in pieces of this many rows, and infer its form from the first.
PIECE_ROWS = 1000

#: A row's number in its file, and its cells.
NumberedRow = tuple[int, Sequence[Any]]
T = TypeVar("T")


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

    def __len__(self) -> int:
        return len(self.rows)

    def find(self, name: str) -> str | None:
        """The column of this name, in whatever letter case and punctuation."""
        if name in self.columns:
            return name
        folded = fold(name)
        return next((column for column in self.columns if folded and fold(column) == folded), None)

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
        position = self.columns.index(self.resolve(column))
        return [row[position] for row in self.rows]

    def place(self, index: int) -> str:
        """Where `rows[index]` is, for a message."""
        return f"{self.name}, row {self.row_numbers[index]}"


def batches(items: Iterable[T], size: int = PIECE_ROWS) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def column_names(titles: Iterable[str]) -> tuple[str, ...]:
    """Trimmed and distinct names. A column without a title is called by its position."""
    names: dict[str, None] = {}
    for position, title in enumerate(titles, 1):
        name = " ".join(title.split()) or f"column {position}"
        names[f"{name} ({position})" if name in names else name] = None
    return tuple(names)


def no_rows(name: str) -> UsageError:
    return UsageError("empty_table", f"{name} has no rows of data. Check that it is the right file.")
