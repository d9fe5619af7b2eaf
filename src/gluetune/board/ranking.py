"""The rankings. Reading one is quick. Its rank ranges and the private scores are slow, and are made apart."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from statistics import fmean
from typing import NamedTuple

from sqlalchemy import or_, select, update

from gluetune.board import deadlines, grading
from gluetune.board.exam import Predictions, unpack_predictions
from gluetune.board.models import Entrant, Json, State, Submission
from gluetune.board.store import Board
from gluetune.board.views import Description, Marks, Part, Ranking, Record, Row
from gluetune.errors import UsageError

#: By submission id.
Ranges = Mapping[int, tuple[int, int]]


class Entry(NamedTuple):
    id: int
    number: int
    received: datetime
    details: Json
    public: Json | None
    private: Json | None
    name: str
    baseline: bool
    hidden: bool
    nominated: int | None


class Basis(NamedTuple):
    """All that rank ranges depend on."""

    part: Part
    exam_version: int
    submissions: tuple[int, ...]


@dataclass(frozen=True)
class Snapshot:
    """A ranking without its rank ranges."""

    revision: int
    basis: Basis
    #: By submission id, best first. Empty while private scores are missing.
    rows: dict[int, Row]
    #: The rows that the organiser hid.
    hidden: list[Row]
    records: list[Record]
    human: Marks | None
    complete: bool

    def ranking(self, ranges: Ranges, *, updating: bool = False) -> Ranking:
        rows = [row.model_copy(update={"ranks": ranges.get(key)}) for key, row in self.rows.items()]
        return Ranking(
            part=self.basis.part, rows=rows, records=self.records, human=self.human, updating=updating
        )


def check_visible(state: State, part: Part) -> None:
    if part == "private" and not state.closed_at(deadlines.now()):
        raise UsageError("still_open", "Private results appear only after the board has closed.")


def snapshot(board: Board, state: State, part: Part) -> Snapshot:
    """`state` was read first, so a change in between leaves the snapshot looking old, and never fresh."""
    check_visible(state, part)
    entries = _entries(board)
    counted = _counted(entries, part)
    marks = [entry.public if part == "public" else entry.private for entry in counted]
    scored = [(entry, _row(entry, own)) for entry, own in zip(counted, marks, strict=True) if own]
    scored.sort(key=lambda pair: (-goodness(board.description, pair[1].score), pair[0].received))
    complete = all(marks)
    return Snapshot(
        revision=state.revision,
        basis=Basis(part, state.exam_version, tuple(entry.id for entry in counted if not entry.hidden)),
        rows={entry.id: row for entry, row in scored if complete and not entry.hidden},
        hidden=[row for entry, row in scored if entry.hidden],
        records=list(_records(board.description, entries)) if part == "public" else [],
        human=_human(board.description),
        complete=complete,
    )


def rank_ranges(board: Board, basis: Basis) -> Ranges:
    _, exam = board.exam()
    predictions = (_predictions(board, submission) for submission in basis.submissions)
    return dict(zip(basis.submissions, grading.rank_ranges(exam, predictions, basis.part), strict=True))


def mark_privately(board: Board) -> None:
    """Give the nominated submissions the private scores that they lack."""
    check_visible(board.state(), "private")
    while missing := [entry for entry in _counted(_entries(board), "private") if entry.private is None]:
        version, exam = board.exam()
        for entry in missing:
            marks = grading.mark(exam, _predictions(board, entry.id), "private")
            with board.writing() as (session, state):
                if state.exam_version == version:
                    session.execute(
                        update(Submission).filter_by(id=entry.id).values(private=marks.model_dump())
                    )
                    state.revision += 1


def goodness(description: Description, score: float | None) -> float:
    if score is None:
        return -math.inf
    return score if description.higher_is_better else -score


def _entries(board: Board) -> list[Entry]:
    """The submissions that stood or are nominated, oldest first."""
    columns = [getattr(Submission if hasattr(Submission, name) else Entrant, name) for name in Entry._fields]
    wanted = or_(Submission.public.is_not(None), Submission.number == Entrant.nominated)
    with board.reading() as session:
        rows = session.execute(select(*columns).join(Entrant).where(wanted).order_by(Submission.id))
        return list(map(Entry._make, rows))


def _counted(entries: list[Entry], part: Part) -> list[Entry]:
    """One for each entrant."""
    chosen = {entry.name: entry for entry in entries if entry.public}
    if part == "private":
        chosen |= {entry.name: entry for entry in entries if entry.number == entry.nominated}
    return list(chosen.values())


def _row(entry: Entry, marks: Json) -> Row:
    return Row(**marks, **entry.details, name=entry.name, baseline=entry.baseline, submitted=entry.received)


def _records(description: Description, entries: Iterable[Entry]) -> Iterator[Record]:
    best = -math.inf
    for entry in sorted(entries, key=lambda entry: entry.received):
        if entry.public and not entry.hidden and not entry.baseline:
            score = entry.public["score"]
            if goodness(description, score) > best:
                best = goodness(description, score)
                yield Record(name=entry.name, score=score, submitted=entry.received)


def _human(description: Description) -> Marks | None:
    ranked = [task.human for task in description.ranked_tasks if task.human is not None]
    if len(ranked) < len(description.ranked_tasks):
        return None
    tasks = {task.name: task.human for task in description.tasks if task.human is not None}
    return Marks(score=round(fmean(ranked), 2), interval=None, tasks=tasks)


def _predictions(board: Board, submission_id: int) -> Predictions:
    with board.reading() as session:
        return unpack_predictions(session.get_one(Submission, submission_id).predictions)
