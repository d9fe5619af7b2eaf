"""Texts in one file and their labels in another, row for row, as TweetEval comes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path
from typing import Any, Self

from gluetune.data.tables import names
from gluetune.data.tables.cells import is_blank
from gluetune.data.tables.options import TableOptions
from gluetune.data.tables.reading import SUFFIXES, read_pieces
from gluetune.data.tables.table import Table, in_pieces
from gluetune.data.tables.text import Text
from gluetune.data.tables.values import label_key
from gluetune.errors import UsageError
from gluetune.messages import Notice

LABEL_WORDS = frozenset({"label", "labels", "y", "target", "targets", "gold"})
TEXT_WORDS = frozenset({"text", "texts", "x", "sentences", "reviews", "tweets", "data", "docs", "in"})

#: A row's number in its file, and its cells by column.
_Row = tuple[int, dict[str, Any]]


def name_words(path: Path) -> set[str]:
    return set(re.split(r"[\W_]+", path.name.casefold()))


def is_plain(path: Path) -> bool:
    """Whether the file is not a kind of table that names its own columns."""
    return path.suffix.casefold() == ".txt" or path.suffix.casefold() not in SUFFIXES


@dataclass(frozen=True)
class ParallelFiles:
    texts: Path
    labels: Path

    @classmethod
    def find(cls, files: list[Path]) -> Self | None:
        """Pair two files of which one has a name such as `train_labels.txt`, `y_train.csv` or `dev.label`."""
        labels = [path for path in files if name_words(path) & LABEL_WORDS]
        texts = [path for path in files if path not in labels]
        return cls(texts[0], labels[0]) if len(texts) == len(labels) == 1 else None

    @property
    def files(self) -> list[Path]:
        return [self.texts, self.labels]

    def pieces(self, options: TableOptions) -> Iterator[Table]:
        notices: list[Notice] = []
        notes = [f"parallel files, with the labels in {self.labels.name}"]
        for piece in in_pieces(self._rows(options, notices)):
            columns = tuple(dict.fromkeys(column for _, row in piece for column in row))
            rows = [tuple(map(row.get, columns)) for _, row in piece]
            numbers = [number for number, _ in piece]
            yield Table(str(self.texts), columns, rows, numbers, notes, notices=notices.copy())
            notices.clear()

    def _rows(self, options: TableOptions, notices: list[Notice]) -> Iterator[_Row]:
        texts, labels = (
            _read(self.texts, "text", options, notices),
            _read(self.labels, "label", options, notices),
        )
        for count, (text, label) in enumerate(zip_longest(texts, labels)):
            if text is None or label is None:
                if all(map(is_blank, (text or label or (0, {}))[1].values())):
                    continue  # One file ends in empty lines.
                shorter, longer = self.files if text is None else self.files[::-1]
                raise UsageError(
                    "unequal_files",
                    f"{shorter} has {count:,} rows, and {longer} has more, so texts and labels cannot be "
                    "paired. Give them one row each for every example, or say whether they start with a "
                    "header by --header 1 or --header none. If one of them is a whole table, give its path.",
                )
            for column, other in _keys(tuple(text[1]), tuple(label[1])):
                if label_key(text[1][column]) != label_key(label[1][other]):
                    raise UsageError(
                        "unequal_files",
                        f"{self.texts} and {self.labels} differ in the column {column!r} of row {text[0]}, "
                        "so their rows may be in different orders. Join them into one table, and give that.",
                    )
            yield text[0], text[1] | label[1]


@lru_cache(maxsize=1)
def _keys(text_columns: tuple[str, ...], label_columns: tuple[str, ...]) -> list[tuple[str, str]]:
    """Pair the columns that must agree: the shared ones, such as pandas' index, and the files' ids."""
    shared = [(column, column) for column in text_columns if column in label_columns]
    ids = [
        [column for column in columns[:-1] if names.is_id(column)]
        for columns in (text_columns, label_columns)
    ]
    if not any(names.is_id(column) for column, _ in shared) and len(ids[0]) == len(ids[1]) == 1:
        return [*shared, (ids[0][0], ids[1][0])]
    return shared


def _read(path: Path, column: str, options: TableOptions, notices: list[Notice]) -> Iterator[_Row]:
    if is_plain(path):
        with path.open("rb") as stream:
            text = Text(str(path), stream, options.get("encoding"))
            notices += text.notices
            header = str(options.get("header") or "").strip()
            familiar = names.TEXT if column == "text" else names.LABEL
            for number, line in enumerate(text.lines(), 1):
                if number > 1 or not (header == "1" if header else names.fold(line) in familiar):
                    yield number, {column: line.rstrip("\r\n")}
        return
    for piece in read_pieces(path, options):
        notices += piece.notices
        *index, last = piece.columns
        # pandas calls a column without a name `0`.
        unnamed = last == f"column {len(piece.columns)}" or last == "0"
        titles = (*index, column if unnamed else last)
        yield from zip(
            piece.row_numbers, (dict(zip(titles, row, strict=True)) for row in piece.rows), strict=True
        )
