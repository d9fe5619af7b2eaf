"""Reads a suite's predictions from a folder or a zip that has one file per task, under the official names."""

import shutil
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

from gluetune.analysis.grouping import grouped
from gluetune.analysis.submitted.official import official_file
from gluetune.analysis.submitted.table import read_submitted, read_submitted_splits
from gluetune.data.dataset import Split
from gluetune.data.tables.names import fold
from gluetune.data.tables.reading import SUFFIXES
from gluetune.errors import UsageError
from gluetune.tasks.benchmark import Benchmark
from gluetune.tasks.task import Prediction

MAX_MEMBERS = 1_000
MAX_UNPACKED_BYTES = 500_000_000


class Submission:
    """A folder or zip of predictions. Its files are found by name, in any letter case and table format."""

    def __init__(self, path: Path, *, max_unpacked_bytes: int = MAX_UNPACKED_BYTES) -> None:
        self._path = path
        with self._reading():
            self._zipped = not path.is_dir()
            names = self._members(max_unpacked_bytes) if self._zipped else [f.name for f in path.iterdir()]
        tables = [name for name in sorted(names) if _is_table(_as_path(name))]
        #: Each table's name, without its folder or suffix.
        self.titles = [_as_path(name).stem for name in tables]
        self._files = grouped(tables, lambda name: fold(_as_path(name).stem))

    def has(self, benchmark: Benchmark) -> bool:
        """Return whether the submission has every file of a benchmark, such as an optional diagnostic set."""
        return not self._missing(benchmark, benchmark.scored)

    def require(self, benchmarks: Iterable[Benchmark]) -> None:
        """Refuse a submission that lacks files of these benchmarks, and name all that are missing."""
        self._refuse_missing([file for each in benchmarks for file in self._missing(each, each.scored)])

    def read(self, benchmark: Benchmark, splits: Sequence[Split]) -> list[list[Prediction]]:
        """Return a benchmark's predictions for each split, in the order of the split's rows.

        MNLI may come as the two official files, or as one file with a `split` column.
        """
        names = [split.name for split in splits]
        self._refuse_missing(self._missing(benchmark, names))
        files = [file for name in names if (file := self._find(official_file(benchmark, name)))]
        if len(files) < len(splits) and (combined := self._find(official_file(benchmark))):
            with self._opened(combined) as path:
                return read_submitted_splits(path, benchmark.task, splits)
        predictions = []
        for file, split in zip(files, splits, strict=True):
            with self._opened(file) as path:
                predictions.append(read_submitted(path, benchmark.task, split))
        return predictions

    def _find(self, official: str) -> str | None:
        """Return the name of the file that stands for an official file name, or None if there is none."""
        names = self._files.get(fold(PurePosixPath(official).stem), [])
        if len(names) > 1:
            raise UsageError("ambiguous_file", f"{self._path} has both {names[0]} and {names[1]}. Keep one.")
        return names[0] if names else None

    def _missing(self, benchmark: Benchmark, splits: Sequence[str]) -> list[str]:
        """Return the official names of the files that the submission lacks for these splits."""
        if self._find(official_file(benchmark)):
            return []
        return [file for split in splits if not self._find(file := official_file(benchmark, split))]

    def _refuse_missing(self, missing: Sequence[str]) -> None:
        if missing:
            raise UsageError(
                "missing_task",
                f"{self._path} lacks {', '.join(missing)}. Add a file for every task, or score the tasks one "
                "by one.",
            )

    def _members(self, max_unpacked_bytes: int) -> list[str]:
        """List the files in the zip, and refuse one that is too large, encrypted or oddly compressed."""
        with ZipFile(self._path) as archive:
            members = archive.infolist()
        # `zipfile` stops at a member's declared size, but bounds its memory only for these two methods.
        if any(member.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for member in members):
            raise BadZipFile("it is not compressed with Deflate")
        if any(member.flag_bits & 1 for member in members):
            raise BadZipFile("it has a password")
        if len(members) > MAX_MEMBERS or sum(member.file_size for member in members) > max_unpacked_bytes:
            raise UsageError(
                "archive_too_large",
                f"{self._path} is past the limit of {MAX_MEMBERS:,} files and {max_unpacked_bytes / 1e6:g} "
                "MB unpacked. Zip only the predictions, with only their `id` and `prediction` columns.",
            )
        return [member.filename for member in members if not member.is_dir()]

    @contextmanager
    def _opened(self, name: str) -> Iterator[Path]:
        """Yield a path at which one file can be read, which for a zip is a temporary copy."""
        if not self._zipped:
            yield self._path / name
            return
        with TemporaryDirectory(prefix="gluetune-") as folder:
            # The copy gets a fixed name, because a member's name could point outside the folder.
            copy = Path(folder, "member").with_suffix(PurePosixPath(name).suffix)
            with self._reading(), ZipFile(self._path) as archive, copy.open("wb") as unpacked:
                shutil.copyfileobj(archive.open(name), unpacked)
            try:
                yield copy
            except UsageError as error:
                message = error.message.replace(str(copy), f"{self._path}/{name}")
                raise UsageError(error.code, message) from None

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Turn any failure to read the folder or zip into a `UsageError`."""
        try:
            yield
        except (OSError, BadZipFile, EOFError, NotImplementedError, ValueError, zlib.error) as error:
            raise UsageError(
                "bad_archive",
                f"{self._path} cannot be read ({getattr(error, 'strerror', None) or error}). Give a folder "
                "or an ordinary zip with one file per task.",
            ) from None


def _as_path(name: str) -> PurePosixPath:
    return PurePosixPath(name.replace("\\", "/"))


def _is_table(file: PurePosixPath) -> bool:
    """Return whether a file is a table, and not a hidden file such as the `._CoLA.tsv` that macOS adds."""
    return file.suffix.casefold() in SUFFIXES and not file.name.startswith(".")
