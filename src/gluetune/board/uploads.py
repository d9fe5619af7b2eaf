"""Read an entrant's file with the readers of `gluetune score`, which are never given the labels."""

import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from zipfile import BadZipFile, ZipFile, is_zipfile

from gluetune.analysis.submitted import Submission, official_file, read_submitted_splits
from gluetune.board.diagnosis import SEND_A_TABLE, Diagnosis, check_format
from gluetune.board.hidden_test import (
    HiddenTest,
    Predictions,
    as_benchmark,
    pack_predictions,
)
from gluetune.board.store import Board
from gluetune.data.tables.names import fold
from gluetune.data.tables.reading import SUFFIXES
from gluetune.errors import UsageError
from gluetune.messages import first_few
from gluetune.tasks.benchmark import Benchmark
from gluetune.tasks.task import Label, Prediction

_LONGEST_NAME = 100
#: By error code, what replaces a reader's advice when that names a flag which entrants do not have.
_ENTRANT_ADVICE = {
    "ambiguous_sheet": "Keep only the sheet of predictions.",
    "ambiguous_split": "Add a `split` column, or send a zip with a file for each split.",
    "bad_encoding": "Save it as UTF-8.",
    "bad_quotes": "Keep only `id` and `prediction`, or double the quote marks inside a quoted cell.",
    "missing_predictions": "Predict every test row in the board's download.",
    "ragged_row": "Keep only `id` and `prediction`, or put quote marks around text that holds the separator.",
    "unknown_id": "Use the ids in the board's download.",
}
#: The JSON reader's example of a row, which is for training tables, and the one that entrants need.
_ROW_FORMS = '{"text": ..., "label": ...}', '{"id": ..., "prediction": ...}'


def clean_filename(filename: str) -> str:
    """Return the sender's name for a file, without its folders or unprintable characters."""
    filename = filename.replace("%22", '"')  # Browsers send a quote mark in this form.
    name = PurePosixPath(filename.replace("\\", "/")).name[-_LONGEST_NAME:]
    return "".join(character if character.isprintable() else "?" for character in name)


def read_upload(board: Board, path: Path, name: str) -> bytes:
    """Return the packed predictions in the file or folder at `path`. Errors call it `name`."""
    try:
        return pack_predictions(_read(board, path, name))
    except UsageError as error:
        message = error.message.replace(str(path), name).replace(*_ROW_FORMS)
        cause, _, remedy = message.rpartition(". ")
        if " --" in remedy and error.code in _ENTRANT_ADVICE:
            message = f"{cause}. {_ENTRANT_ADVICE[error.code]}"
        raise UsageError(error.code, message.encode(errors="backslashreplace").decode()) from None


def _read(board: Board, path: Path, name: str) -> Predictions:
    """Read a table, a zip or a folder into predictions for every task."""
    _, hidden_test = board.hidden_test()
    if path.is_file():
        check_format(path, name)
    if path.is_dir() or path.suffix.casefold() == ".zip":
        return _read_archive(board, hidden_test, path, name)
    if len(hidden_test.tasks) > 1:
        files = ", ".join(file for task in board.description.ranked_tasks for file in task.answer_files)
        raise UsageError("missing_task", f"{name} is one table, but this board takes a zip of {files}.")
    if is_zipfile(path):  # A workbook is a zip too, and has the same limits.
        Submission(path, max_unpacked_bytes=board.description.limits.unpacked_bytes)
    (hidden,) = hidden_test.tasks
    diagnosis = Diagnosis(board.download, board.description.tasks[0], hidden)
    read = partial(read_submitted_splits, path, hidden.task, hidden.unlabelled)
    return {hidden.task.name: _read_task(read, {name: path} if path.is_file() else {}, diagnosis)}


def _read_task(
    read: Callable[[], list[list[Prediction]]], tables: Mapping[str, Path], diagnosis: Diagnosis
) -> list[list[Label]]:
    """Read one task's predictions, refusing those for other rows and explaining the usual mistakes.

    Every container goes through here, so a table gets the same answer alone, in a zip or in a folder.

    Args:
        read: Parses the task's tables into each split's predictions.
        tables: Those tables' files, by the names that messages give them.
    """
    try:
        predictions = [[each.prediction for each in split] for split in read()]
    except UsageError as error:
        for name, path in tables.items():
            check_format(path, name)
            if cause := diagnosis.of_refused_table(path, name, error.code):
                raise UsageError(error.code, cause) from None
        raise
    causes = (diagnosis.of_readable_table(path, name) for name, path in tables.items())
    if cause := next(filter(None, causes), None) or diagnosis.of_predictions(
        predictions, " or ".join(tables)
    ):
        raise UsageError("other_ids", cause)
    return predictions


def _read_archive(board: Board, hidden_test: HiddenTest, path: Path, name: str) -> Predictions:
    """Read each task's predictions from a zip or a folder. Only diagnostic sets may be missing."""
    archive = Submission(path, max_unpacked_bytes=board.description.limits.unpacked_bytes)
    # With one task and one table, the table's name does not matter.
    only_table = len(hidden_test.tasks) == len(archive.titles) == 1
    found, missing = [], []
    for summary, hidden in zip(board.description.tasks, hidden_test.tasks, strict=True):
        benchmark = replace(as_benchmark(hidden.task), scored=tuple(hidden.rows))
        if only_table and not archive.has(benchmark) and len(hidden.rows) == 1:
            benchmark = replace(benchmark, title=archive.titles[0])
        if archive.has(benchmark):
            found.append((summary, hidden, benchmark))
        elif not hidden.diagnostic:
            missing.append(" with ".join(summary.answer_files))
    if missing:
        raise UsageError("missing_task", _why_missing(board, path, name, missing))
    predictions = {}
    for summary, hidden, benchmark in found:
        with _unpacked(path, benchmark) as files:
            tables = {f"{name}/{member}": file for member, file in files.items()}
            read = partial(archive.read, benchmark, hidden.unlabelled)
            predictions[hidden.task.name] = _read_task(
                read, tables, Diagnosis(board.download, summary, hidden)
            )
    return predictions


@contextmanager
def _unpacked(path: Path, benchmark: Benchmark) -> Iterator[dict[str, Path]]:
    """Yield one task's tables in a zip or a folder as files, by their names. Check the zip's size first."""
    stems = {fold(PurePosixPath(official_file(benchmark, split)).stem) for split in ("", *benchmark.scored)}

    def is_wanted(member: str) -> bool:
        file = PurePosixPath(member.replace("\\", "/"))
        return (
            fold(file.stem) in stems and file.suffix.casefold() in SUFFIXES and not file.name.startswith(".")
        )

    if path.is_dir():
        yield {file.name: file for file in path.iterdir() if file.is_file() and is_wanted(file.name)}
        return
    with ZipFile(path) as archive, TemporaryDirectory(prefix="gluetune-") as folder:
        files = {}
        for number, member in enumerate(filter(is_wanted, archive.namelist())):
            # The copy gets a name of ours, because the archive's could point anywhere.
            copy = Path(folder, f"{number}{PurePosixPath(member).suffix}")
            # The reader meets the same damage, and explains it.
            with suppress(BadZipFile, EOFError, ValueError, zlib.error), copy.open("wb") as unpacked:
                shutil.copyfileobj(archive.open(member), unpacked)
                files[member] = copy
        yield files


def _why_missing(board: Board, path: Path, name: str, missing: Sequence[str]) -> str:
    """Return the message for an archive that lacks the files `missing`, which says what it holds instead."""
    if path.is_dir():
        members = [file.name for file in path.iterdir()]
    else:
        with ZipFile(path) as archive:
            checksums = {
                each.filename: (each.file_size, each.CRC) for each in archive.infolist() if not each.is_dir()
            }
        if checksums and set(checksums.values()) <= set(board.download.checksums.values()):
            return f"{name} is the board's download, not your predictions. {SEND_A_TABLE}"
        members = list(checksums)
    shown = sorted(
        "/".join(map(clean_filename, PurePosixPath(member).parts[-2:]))
        for member in members
        if not clean_filename(member).startswith(".")
    )
    holds = f"It holds {first_few(shown, 5).removesuffix('.')}" if shown else "It holds no files"
    return f"{name} lacks {', '.join(missing)}. {holds}. Zip each task's table under that name."
