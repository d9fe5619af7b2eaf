"""Read labelled rows back from a board's download, to show examples and to recognise them in uploads."""

import csv
import io
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import IO, NamedTuple
from zipfile import ZipFile

from gluetune.board.official_files import official_path
from gluetune.board.schemas import TaskSummary
from gluetune.data.sources import open_dataset
from gluetune.data.tables.cells import as_text
from gluetune.data.tables.limits import CELL_CHARACTERS
from gluetune.data.tables.writing import LIST_SEPARATOR, unescape_cell
from gluetune.tasks.catalog import BENCHMARKS
from gluetune.tasks.task import Label


class LabelledRow(NamedTuple):
    """A training or validation row as entrants have it. `texts` is keyed by column."""

    id: str
    texts: dict[str, str]
    label: str


def label_text(label: Label) -> str:
    """Return a label as a table's cell holds it."""
    return LIST_SEPARATOR.join(label) if isinstance(label, tuple) else as_text(label)


class Download:
    """The zip that entrants download. It never changes, so what is read from it is cached."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._rows: dict[tuple[str, int], list[LabelledRow]] = {}

    @cached_property
    def checksums(self) -> dict[str, tuple[int, int]]:
        """Each file's size and CRC-32, by its path in the zip."""
        with ZipFile(self.path) as archive:
            return {
                each.filename: (each.file_size, each.CRC) for each in archive.infolist() if not each.is_dir()
            }

    def labelled_files(self, task: TaskSummary) -> dict[str, str]:
        """Return the paths of a task's training and validation files, by split."""
        if task.is_benchmark:
            benchmark = BENCHMARKS[task.name]
            paths = {split: official_path(benchmark, split).as_posix() for split in benchmark.sizes}
        else:
            folder = PurePosixPath(task.test_files[0]).parent
            files = map(PurePosixPath, self.checksums)
            paths = {file.stem: str(file) for file in files if file.parent == folder}
        return {
            split: path
            for split, path in paths.items()
            if path in self.checksums and path not in task.test_files
        }

    def rows(self, task: TaskSummary, split: str, limit: int) -> list[LabelledRow]:
        """Return up to `limit` rows from the start of a labelled split, or none if it was not handed out."""
        if (path := self.labelled_files(task).get(split)) is None:
            return []
        if (path, limit) not in self._rows:
            with ZipFile(self.path) as archive, archive.open(path) as file:
                rows = (
                    _official_rows(file, task, split, limit) if task.is_benchmark else _csv_rows(file, limit)
                )
            self._rows[path, limit] = rows
        return self._rows[path, limit]


def _csv_rows(file: IO[bytes], limit: int) -> list[LabelledRow]:
    """Read the first rows of a CSV file that `write_download` wrote."""
    csv.field_size_limit(max(csv.field_size_limit(), CELL_CHARACTERS + 1))
    rows = []
    for row in islice(csv.DictReader(io.TextIOWrapper(file, "utf-8-sig", newline="")), limit):
        cells = {unescape_cell(column): unescape_cell(cell) for column, cell in row.items()}
        row_id, label = cells.pop("id"), cells.pop("label", "")
        rows.append(LabelledRow(row_id, cells, label))
    return rows


def _official_rows(file: IO[bytes], task: TaskSummary, split: str, limit: int) -> list[LabelledRow]:
    """Read the first rows of a benchmark's file, by giving its usual reader a copy of the first lines."""
    with TemporaryDirectory(prefix="gluetune-") as folder:
        copy = folder / official_path(BENCHMARKS[task.name], split)
        copy.parent.mkdir(parents=True)
        copy.write_bytes(b"".join(islice(file, limit + 1)))
        examples = open_dataset(task.name, data_dir=Path(folder)).split(split).examples
    return [
        LabelledRow(row.id, dict(row.fields), label_text(row.label))
        for row in examples[:limit]
        if row.label is not None
    ]
