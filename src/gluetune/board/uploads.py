"""Read an entrant's file with the readers of `gluetune score`, which are never given the labels."""

from dataclasses import replace
from pathlib import Path, PurePosixPath
from zipfile import is_zipfile

from gluetune.analysis.submitted import Submission, read_submitted_splits
from gluetune.board.hidden_test import (
    HiddenTask,
    HiddenTest,
    Predictions,
    as_benchmark,
    pack_predictions,
    text_digest,
)
from gluetune.board.schemas import Description
from gluetune.board.store import Board
from gluetune.data.tables.cells import as_text
from gluetune.data.tables.reading import SUFFIXES, read_pieces
from gluetune.errors import UsageError
from gluetune.tasks.task import Prediction

ACCEPTED = (*SUFFIXES, ".zip")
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


def clean_filename(filename: str) -> str:
    """Return the sender's file name, made safe to quote, or refuse a format that the board cannot read."""
    name = PurePosixPath(filename.replace("\\", "/")).name[-_LONGEST_NAME:]
    name = "".join(character if character.isprintable() else "?" for character in name)
    if PurePosixPath(name).suffix.casefold() not in ACCEPTED:
        raise UsageError(
            "unknown_format", f"Cannot tell what format {name!r} is. End its name in {', '.join(ACCEPTED)}."
        )
    return name


def read_upload(board: Board, path: Path, name: str) -> bytes:
    """Return the packed predictions in the file at `path`. Errors call the file `name`."""
    try:
        return pack_predictions(_read(board, path))
    except UsageError as error:
        message = error.message.replace(str(path), name)
        cause, _, remedy = message.rpartition(". ")
        if " --" in remedy and error.code in _ENTRANT_ADVICE:
            message = f"{cause}. {_ENTRANT_ADVICE[error.code]}"
        raise UsageError(error.code, message.encode(errors="backslashreplace").decode()) from None


def _read(board: Board, path: Path) -> Predictions:
    """Read a table, a zip or a folder into predictions for every task."""
    _, hidden_test = board.hidden_test()
    limit = board.description.limits.unpacked_bytes
    if path.is_dir() or path.suffix.casefold() == ".zip":
        answers = _read_archive(board.description, hidden_test, path)
    elif len(hidden_test.tasks) == 1:
        if is_zipfile(path):
            Submission(path, max_unpacked_bytes=limit)  # A workbook is a zip too, and has the same limits.
        (hidden,) = hidden_test.tasks
        answers = {hidden.task.name: read_submitted_splits(path, hidden.task, hidden.unlabelled)}
        _check_texts(path, hidden)
    else:
        files = ", ".join(file for task in board.description.ranked_tasks for file in task.answer_files)
        raise UsageError("missing_task", f"{path} is one table, but this board takes a zip of {files}.")
    return {
        task: [[each.prediction for each in split] for split in splits] for task, splits in answers.items()
    }


def _check_texts(path: Path, hidden: HiddenTask) -> None:
    """Refuse a table whose texts have other ids on the board.

    Predictions for the rows as they were before the shuffle may have valid ids, and would score as chance.
    """
    try:
        first = next(read_pieces(path, expect=["id"]))
    except UsageError:  # Two bare columns, which hold no text.
        return
    if len(first.columns) <= 2 or first.find("id") is None:
        return
    pairs = {(row.id, row.digest) for rows in hidden.rows.values() for row in rows}
    known = {digest for _, digest in pairs if digest is not None}
    # Counted by text, since a text may also be a label's name, which many rows hold.
    misplaced: dict[int, int] = {}
    for index, (row_id, cells) in enumerate(zip(first.cells("id"), first.rows, strict=True)):
        found = known.intersection(text_digest(as_text(cell)) for cell in cells if cell is not row_id)
        if found and pairs.isdisjoint((as_text(row_id).strip(), digest) for digest in found):
            misplaced.setdefault(min(found), index)
    if len(misplaced) > len(first) / 2:
        raise UsageError(
            "other_ids",
            f"{first.place(min(misplaced.values()))}: this text has another id on the board, as most do. "
            "Predict the test rows in the board's download, which are shuffled and numbered afresh.",
        )


def _read_archive(
    board: Description, hidden_test: HiddenTest, path: Path
) -> dict[str, list[list[Prediction]]]:
    """Read each task's predictions from a zip or a folder. Only diagnostic sets may be missing."""
    archive = Submission(path, max_unpacked_bytes=board.limits.unpacked_bytes)
    # With one task and one table, the table's name does not matter.
    only_table = len(hidden_test.tasks) == len(archive.titles) == 1
    found, missing = [], []
    for summary, hidden in zip(board.tasks, hidden_test.tasks, strict=True):
        benchmark = replace(as_benchmark(hidden.task), scored=tuple(hidden.rows))
        if only_table and not archive.has(benchmark) and len(hidden.rows) == 1:
            benchmark = replace(benchmark, title=archive.titles[0])
        if archive.has(benchmark):
            found.append((hidden, benchmark))
        elif not hidden.diagnostic:
            missing.append(" with ".join(summary.answer_files))
    if missing:
        raise UsageError(
            "missing_task", f"{path} lacks {', '.join(missing)}. Give each task's file that name."
        )
    return {hidden.task.name: archive.read(benchmark, hidden.unlabelled) for hidden, benchmark in found}
