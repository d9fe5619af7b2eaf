"""`board correct`: change hidden labels, and decide every score and standing again."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel
from sqlalchemy import func, select, update

from gluetune.analysis.submitted.cells import CellReader
from gluetune.board import grading
from gluetune.board.exam import Exam, HiddenTask, Predictions, as_benchmark, unpack_predictions
from gluetune.board.models import Entrant, Json, Submission
from gluetune.board.store import Board
from gluetune.data.tables.names import fold
from gluetune.data.tables.writing import LIST_SEPARATOR
from gluetune.errors import RunError, UsageError, unknown
from gluetune.recipes.arguments import PathLike
from gluetune.tasks.task import Label, Task


class Change(BaseModel):
    id: str
    own_id: str
    old: Label
    new: Label
    public: bool


class Corrected(BaseModel):
    task: str
    changes: list[Change]
    #: How many submissions were scored again.
    rescored: int


def correct(
    folder: PathLike,
    labels: Mapping[Any, Any],
    *,
    task: str | None = None,
    split: str | None = None,
    own_ids: bool = False,
) -> Corrected:
    """Set `labels`, keyed by the ids in the download or, with `own_ids`, those in the organiser's file."""
    with Board(folder) as board:
        version, cached = board.exam()
        exam = Exam.unpack(cached.pack())
        hidden = _chosen_task(exam, task)
        changes = _relabel(hidden, split, labels, own_ids=own_ids)
        in_public = any(change.public for change in changes)
        marks: dict[int, Json | None] = {}
        while True:
            # Submissions keep arriving meanwhile. Each round catches up with those of the round before.
            if in_public:
                _replay(board, exam, marks)
            with board.writing() as (session, state):
                if state.exam_version != version:
                    raise RunError(
                        "corrected_meanwhile", "Another correction finished first. Repeat this one."
                    )
                count = session.scalar(select(func.count(Submission.id))) or 0
                if in_public and count > len(marks):
                    continue
                if marks:
                    session.execute(
                        update(Submission), [{"id": key, "public": own} for key, own in marks.items()]
                    )
                session.execute(update(Submission).values(private=None))
                state.exam = exam.pack()
                state.exam_version += 1
                state.revision += 1
            return Corrected(task=hidden.task.name, changes=changes, rescored=count)


def _chosen_task(exam: Exam, name: str | None) -> HiddenTask:
    names = [hidden.task.name for hidden in exam.tasks]
    if name is None:
        if len(names) > 1:
            raise UsageError("ambiguous_task", f"Say whose labels these are with --task: {', '.join(names)}.")
        return exam.tasks[0]
    for hidden in exam.tasks:
        if fold(name) in (fold(hidden.task.name), fold(as_benchmark(hidden.task).title)):
            return hidden
    raise unknown("task", name, names)


def _relabel(
    hidden: HiddenTask, split: str | None, labels: Mapping[Any, Any], *, own_ids: bool
) -> list[Change]:
    if split is None and len(hidden.rows) > 1:
        raise UsageError("ambiguous_split", f"Say which rows with --split {' or '.join(hidden.rows)}.")
    if split is not None and split not in hidden.rows:
        raise unknown("split", split, hidden.rows)
    rows = hidden.rows[split or next(iter(hidden.rows))]
    positions = {row.own_id if own_ids else row.id: position for position, row in enumerate(rows)}
    changes = []
    for key, written in labels.items():
        if (position := positions.get(str(key).strip())) is None:
            remedy = (
                "Check it." if own_ids else "Use the download's id, or add --own-ids for your own file's."
            )
            raise UsageError(
                "unknown_id", f"No hidden row of {hidden.task.name} has the id {key!r}. {remedy}"
            )
        row = rows[position]
        rows[position] = row._replace(label=(new := _label(hidden.task, written)))
        changes.append(Change(id=row.id, own_id=row.own_id, old=row.label, new=new, public=row.public))
    return changes


def _label(task: Task, written: Any) -> Label:
    def read(cell: Any) -> Label:
        return CellReader(task).read(cell, None, None).prediction

    if task.kind != "entity":
        return read(written)
    accepted: Sequence[Any] = written.split(LIST_SEPARATOR) if isinstance(written, str) else written
    return tuple(str(read(entity)).strip() for entity in accepted)


def _replay(board: Board, exam: Exam, marks: dict[int, Json | None]) -> None:
    """Add to `marks` each submission that it lacks, as if the labels had always been these."""
    with board.reading() as session:
        query = select(Submission.id, Entrant.id, Entrant.baseline).join(Entrant)
        history = session.execute(query.order_by(Submission.id)).all()

        def predictions(submission: int) -> Predictions:
            return unpack_predictions(
                session.scalars(select(Submission.predictions).filter_by(id=submission)).one()
            )

        standing: dict[int, int] = {}
        for submission, entrant, is_baseline in history:
            if submission not in marks:
                own = predictions(submission)
                stands = (
                    is_baseline
                    or entrant not in standing
                    or grading.displaces(exam, own, predictions(standing[entrant]))
                )
                marks[submission] = grading.mark(exam, own, "public").model_dump() if stands else None
            if marks[submission]:
                standing[entrant] = submission
