"""Reading a benchmark, a table, a text file or a folder as one stream of documents."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gluetune.data.dataset import Dataset
from gluetune.data.sources import EXAMPLES, open_dataset, split_tables
from gluetune.data.tables.class_folders import ClassFolders, is_document, visible
from gluetune.data.tables.folders import ALL, split_parts, usual_name
from gluetune.data.tables.guessing import guess_label
from gluetune.data.tables.options import TableOptions, given
from gluetune.data.tables.parallel_files import ParallelFiles, is_plain
from gluetune.data.tables.table import Table
from gluetune.data.tables.text_file import TextFile
from gluetune.errors import UsageError
from gluetune.messages import Notice, first_few, log, silenced
from gluetune.tasks import catalog
from gluetune.tasks.task import VISIBLE_CHARACTER, Example

Documents = Literal["lines", "paragraphs", "files"]

#: A folder with one of these holds a model or a run, such as the one that is being written.
_OUTPUT_FILES = ("pretraining.json", "run.json", "model.safetensors")
#: A document of many lines is passed on in stretches of about this many characters.
_STRETCH = 1_000_000
_ROWS_TO_FIND_LABELS = 200


class Stretch(NamedTuple):
    """A document or, if it is very long, some consecutive lines of it."""

    text: str
    document: int


@dataclass
class TextSource:
    """What a user gave as text. Of a source with splits, only the training split is read as documents.

    Attributes:
        source: A benchmark's name, a file, a folder, an `hf://` address, `-`, or rows in memory.
        table: How to read a table.
        documents: What one document is in a plain file. With None, a file that is named directly is read
            as a table or a line at a time, and each plain file in a folder is one document.
        notices: Collects the warnings about the files as they are read.
        has_labels: Whether a table that has been read so far seems to have a column of labels.
    """

    source: Any
    table: TableOptions = field(default_factory=TableOptions)
    documents: Documents | None = None
    data_dir: Path | None = None
    notices: list[Notice] = field(default_factory=list)
    has_labels: bool = False

    def __post_init__(self) -> None:
        """Find the source's splits, so that a missing file is refused before any slow work."""
        if "corrections" in given(self.table):
            raise UsageError("unused_option", "Pretraining reads no labels. Drop --corrections.")
        self._benchmark: Dataset | None = None
        self._files: dict[str, list[tuple[Path, Documents | None]]] = {}
        typed = os.fspath(self.source) if isinstance(self.source, str | os.PathLike) else ""
        path = EXAMPLES.get(typed) or Path(typed).expanduser()
        self._is_plain_file = os.path.isfile(path) and is_plain(path)  # noqa: PTH113 - As below.
        if isinstance(self.source, str) and catalog.find(typed):
            self._benchmark = open_dataset(typed, data_dir=self.data_dir, **self.table)
            self.name, splits = self._benchmark.task.name, list(self._benchmark.readers)
        elif typed and os.path.isdir(path):  # noqa: PTH112 - `Path.is_dir` raises on a name that is too long.
            self._files = self._in_folder(path)
            self.name, splits = typed if typed in EXAMPLES else path.resolve().name, list(self._files)
        else:
            self._tables = split_tables(self.source, self.table, None)
            self.name, splits = self._tables.name, list(self._tables.chunks)
            if self.documents and self._is_plain_file:
                self._files = {ALL: [(path, None)]}
        self.training_split = next((name for name in ("train", ALL) if name in splits), splits[0])
        self.scored_splits = [
            name for name in splits if name.startswith(("validation", "test")) and name != self.training_split
        ]
        readable = self._files.get(self.training_split, ())
        if self.documents and not any(is_plain(file) for file, _ in readable):
            raise UsageError(
                "unused_option", f"--documents is for plain text files, and {self.name} has none."
            )

    @property
    def is_benchmark(self) -> bool:
        return self._benchmark is not None

    def stretches(self, split: str | None = None) -> Iterator[Stretch]:
        """Yield the text of a split in order, without what is blank. Each field of a row is a document."""
        try:
            for number, document in enumerate(self._documents(split or self.training_split)):
                for text in document:
                    if VISIBLE_CHARACTER.search(text):
                        yield Stretch(text.replace("\r\n", "\n").strip(), number)
        except UsageError as error:
            if error.code == "ambiguous_text" and self._is_plain_file:  # Its tabs made it look like a table.
                raise UsageError(error.code, f"{error} If it is no table, give --documents lines.") from None
            raise

    def seems_labelled(self, split: str) -> bool:
        """Return whether a split is a table that seems to have a column of labels."""
        with silenced():
            probe = TextSource(self.source, self.table, self.documents, self.data_dir)
            next(probe.stretches(split), None)
        return probe.has_labels

    def every_text(self, split: str) -> Iterator[str]:
        """Yield whatever could be a text of a split. Of a table, that is every cell."""
        if self._benchmark:
            yield from (stretch.text for stretch in self.stretches(split))
            return
        if not self._files:
            for chunk in self._tables.chunks[split]():
                yield from _strings(chunk.rows)
        for path, unit in self._files.get(split, ()):
            if unit:
                yield from (text for document in self._plain(path, unit) for text in document)
            else:
                yield from TextSource(path, self.table).every_text(ALL)

    def _documents(self, split: str) -> Iterator[Iterable[str]]:
        """Yield each document as its consecutive stretches, which must be read before the next document."""
        if self._benchmark:
            rows = self._benchmark.split(split).examples
            # Many rows share a passage or a premise.
            yield from (
                [text] for text in dict.fromkeys(text for row in rows for text in row.fields.values())
            )
        elif not self._files:
            yield from self._rows(self._tables.stream(split, self._warn))
        for number, (path, usual) in enumerate(self._files.get(split, ())):
            if is_plain(path) and (unit := self.documents or usual):
                yield from self._plain(path, unit)
                continue
            with silenced() if number else nullcontext():  # One table's columns stand for those of all.
                rows_of_file = split_tables(path, self.table, None).stream(ALL, self._warn)
            yield from self._rows(rows_of_file)

    def _rows(self, rows: Iterator[tuple[Example, Mapping[str, Any]]]) -> Iterator[list[str]]:
        first = list(islice(rows, _ROWS_TO_FIND_LABELS))
        self.has_labels |= bool(self.table.get("label")) or _has_labels(first)
        for example, _ in chain(first, rows):
            # Joined cells each get a line, by which a later run that reads only one of them recognises it.
            texts = ["\n".join(example.cells)] if example.cell_lengths else example.fields.values()
            yield from ([text] for text in texts)

    def _plain(self, path: Path, unit: Documents) -> Iterator[Iterable[str]]:
        try:
            with path.open("rb") as stream:
                file = TextFile(str(path), stream, self.table.get("encoding"))
                for notice in file.notices:
                    self._warn(notice)
                if unit == "files":
                    yield _joined(file.lines())
                elif unit == "lines":
                    yield from ([line] for line in file.lines())
                else:
                    yield from (_joined(lines) for _, lines in groupby(file.lines(), str.isspace))
        except OSError as error:
            raise _unreadable(path, error) from None

    def _warn(self, notice: Notice) -> None:
        """Keep a warning. In a folder, the first file's stands for all those of its kind."""
        if not self._files or all(notice.code != known.code for known in self.notices):
            self.notices.append(notice)

    def _in_folder(self, folder: Path) -> dict[str, list[tuple[Path, Documents | None]]]:
        """Return each split's files, with what a document is in each unless it is to be read as a table."""
        try:
            entries = list(_walk(folder))
        except OSError as error:
            raise _unreadable(Path(error.filename or folder), error) from None
        readable = [path for path in entries if is_document(path) or (path.is_file() and not is_plain(path))]
        found = _splits(folder, len(readable))
        if not found:
            found = {ALL: [(path, "files" if is_plain(path) else None) for path in readable]}
        if not readable:
            raise UsageError(
                "empty_table", f"{folder} has no text files and no tables. Check that it is the right folder."
            )
        used = {path for files in found.values() for path, _ in files}
        if unread := [path.relative_to(folder).as_posix() for path in entries if path not in used]:
            reason = "text files or tables" if ALL in found else "the text of a split"
            message = f"{folder}: {len(unread):,} of its files are not {reason}, and were not read"
            self.notices.append(Notice("unread_files", f"{message} ({first_few(unread, 3)})."))
        if ALL not in found:
            log.info(f"{folder} has splits, of which only train is learned.")
        return found


def _has_labels(rows: Sequence[tuple[Example, Mapping[str, Any]]]) -> bool:
    """Return whether `train` would find a column of labels among the cells of these rows."""
    columns = tuple(rows[0][1]) if rows else ()
    cells = [tuple(map(row.get, columns)) for _, row in rows]
    try:
        return len(columns) > 1 and bool(guess_label(Table("", columns, cells, list(range(len(rows)))), ()))
    except UsageError as error:
        return error.code == "ambiguous_label"


def _splits(folder: Path, readable: int) -> dict[str, list[tuple[Path, Documents | None]]]:
    """Return the files of a folder that is laid out as a task, or nothing if it is a pile of documents."""
    try:
        splits = split_parts(folder)
    except UsageError as error:
        if error.code == "ambiguous_split" and _has_training_entry(folder):
            raise
        return {}
    found: dict[str, list[tuple[Path, Documents | None]]] = {split: [] for split in splits}
    for split, parts in splits.items():
        for part in parts:
            if isinstance(part, ClassFolders):
                found[split] += [(path, "files") for path in part.files]
            elif isinstance(part, ParallelFiles):
                found[split].append((part.texts, "lines" if is_plain(part.texts) else None))
            else:
                found[split].append((part, None))
    if ALL in splits:
        return found if isinstance(splits[ALL][0], ParallelFiles) and readable == 2 else {}
    # One document that is called "training-guide.txt" does not make its neighbours another split.
    covers_most = 2 * sum(map(len, found.values())) > readable
    return found if "train" in splits and (covers_most or _has_training_entry(folder)) else {}


def _has_training_entry(folder: Path) -> bool:
    return any(usual_name(path.stem.casefold()) == "train" for path in visible(folder))


def _walk(folder: Path) -> Iterator[Path]:
    """Yield the files under `folder` in a fixed order. Links to folders are not followed: they may loop."""
    for path in visible(folder):
        if not path.is_dir() or path.is_symlink():
            yield path
        elif not any((path / name).exists() for name in _OUTPUT_FILES):
            yield from _walk(path)


def _joined(lines: Iterable[str]) -> Iterator[str]:
    stretch: list[str] = []
    size = 0
    for line in lines:
        stretch.append(line)
        if (size := size + len(line)) >= _STRETCH:
            yield "".join(stretch)
            stretch, size = [], 0
    yield "".join(stretch)


def _strings(cell: Any) -> Iterator[str]:
    """Yield every string in a cell, however deeply it is nested."""
    if isinstance(cell, str):
        yield cell
    elif isinstance(cell, Mapping | Sequence) and not isinstance(cell, bytes):
        for item in cell.values() if isinstance(cell, Mapping) else cell:
            yield from _strings(item)


def _unreadable(path: Path, error: OSError) -> UsageError:
    return UsageError("unreadable_file", f"{path} cannot be read: {error.strerror or error}. Check the path.")
