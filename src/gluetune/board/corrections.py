"""Correct hidden labels and score every submission again, for `board correct`."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel
from sqlalchemy import func, select, update

from gluetune.analysis.submitted.cells import CellReader
from gluetune.board import scoring
from gluetune.board.hidden_test import HiddenTask, HiddenTest, as_benchmark
from gluetune.board.models import Entrant, Json, Submission
from gluetune.board.store import Board
from gluetune.data.tables.names import fold
from gluetune.data.tables.writing import LIST_SEPARATOR
from gluetune.errors import RunError, UsageError, unknown
from gluetune.recipes.arguments import PathLike
from gluetune.tasks.task import Label, Task


class Change(BaseModel):
    """One corrected label, with the row's `id` in the download and `own_id` in the organiser's file."""

    id: str
    own_id: str
    old: Label
    new: Label
    public: bool


class Corrected(BaseModel):
    """The labels that `correct` changed, and how many submissions it scored again."""

    task: str
    changes: list[Change]
    rescored: int


def correct(
    folder: PathLike,
    labels: Mapping[Any, Any],
    *,
    task: str | None = None,
    split: str | None = None,
    own_ids: bool = False,
) -> Corrected:
    """Change hidden labels, and decide every score and standing submission again.

    Args:
        folder: The board's folder.
        labels: Maps a row's id in the download to its right label.
        task: The task that the rows belong to, if the board has several.
        split: The split, if the task hides several, as MNLI does.
        own_ids: The keys of `labels` are the ids in the organiser's file.

    Returns:
        Each row's old and new label.
    """
    with Board(folder) as board:
        version, cached = board.hidden_test()
        hidden_test = HiddenTest.unpack(cached.pack())
        hidden = _chosen_task(hidden_test, task)
        changes = _relabel(hidden, split, labels, own_ids=own_ids)
        in_public = any(change.public for change in changes)
        scores: dict[int, Json | None] = {}
        while True:
            # Scoring runs outside the lock, so the loop repeats until no new submission has arrived.
            if in_public:
                _replay(board, hidden_test, scores)
            with board.writing() as (session, state):
                if state.labels_version != version:
                    raise RunError(
                        "corrected_meanwhile", "Another correction finished first. Repeat this one."
                    )
                count = session.scalar(select(func.count(Submission.id))) or 0
                if in_public and count > len(scores):
                    continue
                if scores:
                    rows = [{"id": key, "public": public} for key, public in scores.items()]
                    session.execute(update(Submission), rows)
                session.execute(update(Submission).values(private=None))
                state.hidden_test = hidden_test.pack()
                state.labels_version += 1
                state.revision += 1
            return Corrected(task=hidden.task.name, changes=changes, rescored=count)


def _chosen_task(hidden_test: HiddenTest, name: str | None) -> HiddenTask:
    """Return the task called `name`, or the board's only task if no name is given."""
    names = [hidden.task.name for hidden in hidden_test.tasks]
    if name is None:
        if len(names) > 1:
            raise UsageError("ambiguous_task", f"Name the task to correct with --task: {', '.join(names)}.")
        return hidden_test.tasks[0]
    for hidden in hidden_test.tasks:
        if fold(name) in (fold(hidden.task.name), fold(as_benchmark(hidden.task).title)):
            return hidden
    raise unknown("task", name, names)


def _relabel(
    hidden: HiddenTask, split: str | None, labels: Mapping[Any, Any], *, own_ids: bool
) -> list[Change]:
    """Change the labels of `hidden` in place, and return the changes."""
    if split is None and len(hidden.rows) > 1:
        raise UsageError("ambiguous_split", f"Name the split to correct: --split {' or '.join(hidden.rows)}.")
    if split is not None and split not in hidden.rows:
        raise unknown("split", split, hidden.rows)
    rows = hidden.rows[split or next(iter(hidden.rows))]
    positions = {row.source_id if own_ids else row.id: position for position, row in enumerate(rows)}
    changes = []
    for key, written in labels.items():
        if (position := positions.get(str(key).strip())) is None:
            remedy = "Check it." if own_ids else "Use the download's id, or add --own-ids for your file's."
            raise UsageError(
                "unknown_id", f"No hidden row of {hidden.task.name} has the id {key!r}. {remedy}"
            )
        row = rows[position]
        rows[position] = row._replace(label=(new := _label(hidden.task, written)))
        changes.append(Change(id=row.id, own_id=row.source_id, old=row.label, new=new, public=row.public))
    return changes


def _label(task: Task, written: Any) -> Label:
    """Parse a label as the organiser typed it. An entity task takes a list of accepted answers."""

    def read(cell: Any) -> Label:
        return CellReader(task).read(cell, None, None).prediction

    if task.kind != "entity":
        return read(written)
    accepted: Sequence[Any] = written.split(LIST_SEPARATOR) if isinstance(written, str) else written
    return tuple(str(read(entity)).strip() for entity in accepted)


def _replay(board: Board, hidden_test: HiddenTest, scores: dict[int, Json | None]) -> None:
    """Apply the Ladder rule to the history again, as if the labels had always been those of `hidden_test`.

    `scores` maps a submission's id to its public scores, or to None if it does not stand. Missing ids are
    added.
    """
    query = select(Submission.id, Entrant.id, Entrant.baseline).join(Entrant).order_by(Submission.id)
    with board.reading() as session:
        history = session.execute(query).all()
    standing: dict[int, int] = {}
    for submission, entrant, is_baseline in history:
        if submission not in scores:
            predictions = board.predictions(submission)
            rival = None if is_baseline or entrant not in standing else board.predictions(standing[entrant])
            scores[submission] = scoring.score_if_standing(hidden_test, predictions, rival)
        if scores[submission]:
            standing[entrant] = submission
