"""Reading an entrant's file, with the readers of `score` and without the labels."""

import re
from dataclasses import replace
from pathlib import Path, PurePosixPath
from zipfile import is_zipfile

from gluetune.analysis.submitted import Submission, read_submitted_splits
from gluetune.board.exam import Exam, Predictions, as_benchmark, pack_predictions
from gluetune.board.store import Board
from gluetune.data.tables.sheet import SUFFIXES
from gluetune.errors import UsageError
from gluetune.tasks.task import Prediction

ACCEPTED = (*SUFFIXES, ".zip")
_LONGEST_NAME = 100
# A board has one split to answer, so this advice of the readers' would mislead.
_OTHER_SPLIT = re.compile(
    r",? or name (the right split|one) with --split[^.]*| Name the right one with --split\."
)


def shown_name(filename: str) -> str:
    """The sender's name for a file. It is only ever quoted, apart from its suffix."""
    name = PurePosixPath(filename.replace("\\", "/")).name[-_LONGEST_NAME:]
    name = "".join(character if character.isprintable() else "?" for character in name)
    if PurePosixPath(name).suffix.casefold() not in ACCEPTED:
        raise UsageError(
            "unknown_format", f"Cannot tell what format {name!r} is. End its name in {', '.join(ACCEPTED)}."
        )
    return name


def read_upload(board: Board, path: Path, name: str) -> bytes:
    """The predictions in `path`, packed. Errors call the file `name`."""
    try:
        return pack_predictions(_read(board, path))
    except UsageError as error:
        message = _OTHER_SPLIT.sub("", error.message.replace(str(path), name))
        raise UsageError(error.code, message.encode(errors="backslashreplace").decode()) from None


def _read(board: Board, path: Path) -> Predictions:
    _, exam = board.exam()
    limit = board.description.limits.unpacked_bytes
    if path.is_dir() or path.suffix.casefold() == ".zip":
        answers = _read_archive(Submission(path, max_unpacked_bytes=limit), exam)
    elif len(exam.tasks) == 1:
        if is_zipfile(path):
            Submission(path, max_unpacked_bytes=limit)  # A workbook is a zip too, and has the same limits.
        (hidden,) = exam.tasks
        answers = {hidden.task.name: read_submitted_splits(path, hidden.task, hidden.unlabelled)}
    else:
        files = ", ".join(file for task in board.description.ranked_tasks for file in task.answer_files)
        raise UsageError("missing_task", f"{path} is one table, but this board takes a zip of {files}.")
    return {
        task: [[each.prediction for each in split] for split in splits] for task, splits in answers.items()
    }


def _read_archive(archive: Submission, exam: Exam) -> dict[str, list[list[Prediction]]]:
    asked = [(hidden, as_benchmark(hidden.task)) for hidden in exam.tasks]
    archive.require(replace(own, scored=tuple(hidden.rows)) for hidden, own in asked if not hidden.diagnostic)
    return {
        hidden.task.name: archive.read(own, hidden.unlabelled)
        for hidden, own in asked
        if not hidden.diagnostic or archive.has(own)
    }
