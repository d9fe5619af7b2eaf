"""Reading texts from one file and their labels from another, row for row, as TweetEval has them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path
from typing import Any, Self

from gluetune.data.tables import names
from gluetune.data.tables.cells import is_blank
from gluetune.data.tables.mappings import read_mappings
from gluetune.data.tables.options import TableOptions
from gluetune.data.tables.reading import SUFFIXES, read_chunks
from gluetune.data.tables.table import Table
from gluetune.data.tables.text_file import TextFile
from gluetune.data.tables.values import label_key
from gluetune.errors import UsageError
from gluetune.messages import Notice

LABEL_WORDS = frozenset({"label", "labels", "y", "target", "targets", "gold"})
TEXT_WORDS = frozenset({"text", "texts", "x", "sentences", "reviews", "tweets", "data", "docs", "in"})

#: A row's number in its file, and its cells by column.
_Row = tuple[int, dict[str, Any]]


def name_words(path: Path) -> set[str]:
    """Return the lower-case words in a file's name, such as `dev`, `labels` and `txt`."""
    return set(re.split(r"[\W_]+", path.name.casefold()))


def is_plain(path: Path) -> bool:
    """Return whether a file is plain text by its suffix, as opposed to a format such as CSV or JSON."""
    return path.suffix.casefold() == ".txt" or path.suffix.casefold() not in SUFFIXES


@dataclass(frozen=True)
class ParallelFiles:
    """A file of texts, and a file that has the label of each in the same order."""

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

    def chunks(self, options: TableOptions) -> Iterator[Table]:
        """Yield the two files, joined row by row, as chunks of one table."""
        notices: list[Notice] = []
        notes = [f"parallel files, with the labels in {self.labels.name}"]
        for chunk in read_mappings(str(self.texts), self._rows(options, notices), notes):
            chunk.notices += notices
            notices.clear()
            yield chunk

    def _rows(self, options: TableOptions, notices: list[Notice]) -> Iterator[_Row]:
        """Yield each text's cells with its label's, and refuse files whose lengths or ids differ."""
        texts = _read(self.texts, "text", options, notices)
        labels = _read(self.labels, "label", options, notices)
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
    text_ids = list(filter(names.is_id, text_columns[:-1]))
    label_ids = list(filter(names.is_id, label_columns[:-1]))
    if not any(names.is_id(column) for column, _ in shared) and len(text_ids) == len(label_ids) == 1:
        return [*shared, (text_ids[0], label_ids[0])]
    return shared


def _read(path: Path, column: str, options: TableOptions, notices: list[Notice]) -> Iterator[_Row]:
    """Yield the rows of one of the two files. `column` names its last column, if the file does not."""
    if is_plain(path):
        with path.open("rb") as stream:
            text = TextFile(str(path), stream, options.get("encoding"))
            notices += text.notices
            header = str(options.get("header") or "").strip()
            familiar = names.TEXT if column == "text" else names.LABEL
            for number, line in enumerate(text.lines(), 1):
                if number > 1 or not (header == "1" if header else names.fold(line) in familiar):
                    yield number, {column: line.rstrip("\r\n")}
        return
    for chunk in read_chunks(path, options):
        notices += chunk.notices
        *index, last = chunk.columns
        # pandas calls a column without a name `0`.
        unnamed = last == f"column {len(chunk.columns)}" or last == "0"
        titles = (*index, column if unnamed else last)
        for number, row in zip(chunk.row_numbers, chunk.rows, strict=True):
            yield number, dict(zip(titles, row, strict=True))
