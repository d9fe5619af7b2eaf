"""A folder per class, with a text file per row, as IMDB and 20 Newsgroups come."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Self

from gluetune.data.tables import limits
from gluetune.data.tables.options import TableOptions
from gluetune.data.tables.table import Table, in_pieces
from gluetune.data.tables.text import Text
from gluetune.messages import Notice, first_few

_TEXT_SUFFIXES = ("", ".txt", ".text", ".md", ".eml")
#: IMDB keeps its unlabelled reviews beside `pos` and `neg`.
_NO_CLASS = ("unsup", "unlabeled", "unlabelled")


@dataclass(frozen=True)
class ClassFolders:
    folder: Path
    #: A file that lies in `folder` itself has no label.
    files: list[Path]
    #: What lies among the files and is not read.
    others: list[Path]

    @classmethod
    def find(cls, folder: Path, *, is_split: bool) -> Self | None:
        """A folder that is named after a split may hold a single class, or texts that have no class yet."""
        classes = [path for path in visible(folder) if path.is_dir()]
        if len(classes) < 2 and not is_split:
            return None
        files: list[Path] = []
        others: list[Path] = []
        for each in classes or [folder]:
            for path in visible(each):
                (files if _is_document(path) else others).append(path)
        enough = bool(classes) or len(files) > 1 if is_split else len({path.parent for path in files}) > 1
        return cls(folder, files, others) if enough and len(files) > len(others) else None

    def pieces(self, options: TableOptions) -> Iterator[Table]:
        name, notices = str(self.folder), self._unread()
        encodings: list[Notice] = []
        rows = (self._row(path, options.get("encoding"), encodings) for path in self.files)
        told = 0
        for piece in in_pieces(enumerate(rows, 1)):
            notices += islice(encodings, told, 1)  # One file's warning stands for all.
            told = len(encodings)
            cells, numbers = [row for _, row in piece], [number for number, _ in piece]
            yield Table(
                name, ("id", "text", "label"), cells, numbers, ["a folder per class"], notices=notices
            )
            notices = []

    def _row(self, path: Path, encoding: str | None, notices: list[Notice]) -> tuple[str, str, str | None]:
        with path.open("rb") as stream:
            text = Text(str(path), stream, encoding)
            lines, size = [], 0
            for line in text.lines():
                lines.append(line)
                if (size := size + len(line)) > limits.CELL_CHARACTERS:
                    raise limits.exceeded(
                        str(path),
                        f"the text has more than {limits.CELL_CHARACTERS:,} characters",
                        "Shorten it.",
                    )
        notices += text.notices
        unlabelled = path.parent == self.folder or path.parent.name.casefold() in _NO_CLASS
        label = None if unlabelled else path.parent.name
        return path.relative_to(self.folder).as_posix(), "".join(lines).rstrip("\r\n"), label

    def _unread(self) -> list[Notice]:
        if not self.others:
            return []
        listing = first_few((path.relative_to(self.folder).as_posix() for path in self.others), 3)
        message = f"{self.folder}: {len(self.others):,} of its entries are not text files, and were not read"
        return [Notice("unread_files", f"{message} ({listing}).")]


def visible(folder: Path) -> list[Path]:
    """List a folder without what systems and programs leave in it, such as Excel's `~$train.xlsx`."""
    clutter = ("__MACOSX", "Thumbs.db", "desktop.ini")
    return sorted(path for path in folder.iterdir() if path.name[0] not in ".~" and path.name not in clutter)


def _is_document(path: Path) -> bool:
    """Collections of mail and news end their files' names in a number, a checksum or nothing."""
    numbered = re.fullmatch(r"\.(\d+|[0-9a-f]{32})", path.suffix)
    return (path.suffix.casefold() in _TEXT_SUFFIXES or bool(numbered)) and path.is_file()
