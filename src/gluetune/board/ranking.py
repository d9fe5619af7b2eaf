"""Build the rankings from stored scores. Rank ranges and private scores are slow, and are separate steps."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from sqlalchemy import or_, select
from sqlalchemy.orm import contains_eager

from gluetune.board import scoring
from gluetune.board.models import BoardState, Entrant, Json, Submission
from gluetune.board.schemas import BestScore, Description, Part, Ranking, RankingRow, Scores
from gluetune.board.store import Board
from gluetune.errors import UsageError

#: Maps a submission's id to its best and worst rank.
Ranges = Mapping[int, tuple[int, int]]


class RankInputs(NamedTuple):
    """Everything that rank ranges depend on, which makes it the key for caching them."""

    part: Part
    labels_version: int
    submissions: tuple[int, ...]


@dataclass(frozen=True)
class Snapshot:
    """A ranking at one revision of the board, without its rank ranges.

    Attributes:
        rows: The visible rows by submission id, best first. It is empty while private scores are missing.
        hidden: The rows that the organiser hid.
        complete: Whether every submission that counts has been scored.
    """

    revision: int
    inputs: RankInputs
    rows: dict[int, RankingRow]
    hidden: list[RankingRow]
    records: list[BestScore]
    human: Scores | None
    complete: bool

    def ranking(self, ranges: Ranges, *, updating: bool = False) -> Ranking:
        """Return the ranking to show, with `ranges` filled in."""
        rows = [row.model_copy(update={"ranks": ranges.get(key)}) for key, row in self.rows.items()]
        return Ranking(
            part=self.inputs.part, rows=rows, records=self.records, human=self.human, updating=updating
        )


def check_visible(state: BoardState, part: Part) -> None:
    """Refuse to show the private ranking while the board is open."""
    if part == "private" and not state.closed:
        raise UsageError("still_open", "Private results appear only after the board has closed.")


def snapshot(board: Board, state: BoardState, part: Part) -> Snapshot:
    """Read the public or the private ranking from the database.

    The caller reads `state` first, so a concurrent change makes the snapshot look stale, and never fresh.
    """
    check_visible(state, part)
    entries = _entries(board)
    counted = _counted(entries, part)
    scored = [(entry, _row(entry, scores)) for entry in counted if (scores := getattr(entry, part))]
    scored.sort(key=lambda pair: (-sort_value(board.description, pair[1].score), pair[0].received))
    complete = len(scored) == len(counted)
    _set_positions([row for entry, row in scored if not entry.entrant.hidden])
    visible = tuple(entry.id for entry in counted if not entry.entrant.hidden)
    return Snapshot(
        revision=state.revision,
        inputs=RankInputs(part, state.labels_version, visible),
        rows={entry.id: row for entry, row in scored if complete and not entry.entrant.hidden},
        hidden=[row for entry, row in scored if entry.entrant.hidden],
        records=list(_records(board.description, entries)) if part == "public" else [],
        human=_human(board.description),
        complete=complete,
    )


def rank_ranges(board: Board, inputs: RankInputs) -> Ranges:
    """Compute the best and worst rank of each submission in `inputs`. This tests every pair, and is slow."""
    _, hidden_test = board.hidden_test()
    predictions = map(board.predictions, inputs.submissions)
    return dict(
        zip(inputs.submissions, scoring.rank_ranges(hidden_test, predictions, inputs.part), strict=True)
    )


def score_private_rows(board: Board) -> None:
    """Compute and store the private scores that the submissions in the final ranking still lack."""
    check_visible(board.state(), "private")
    while missing := [entry for entry in _counted(_entries(board), "private") if entry.private is None]:
        version, hidden_test = board.hidden_test()
        for entry in missing:
            scores = scoring.score_part(hidden_test, board.predictions(entry.id), "private")
            with board.writing() as (session, state):
                if state.labels_version == version:
                    session.get_one(Submission, entry.id).private = scores.model_dump()
                    state.revision += 1


def sort_value(description: Description, score: float | None) -> float:
    """Return a score as a number for which higher is better. An undefined score is the lowest."""
    if score is None:
        return -math.inf
    return score if description.higher_is_better else -score


def _entries(board: Board) -> list[Submission]:
    """Return the submissions that stood or are nominated, oldest first, with their entrants loaded."""
    wanted = or_(Submission.public.is_not(None), Submission.number == Entrant.nominated)
    query = select(Submission).join(Entrant).options(contains_eager(Submission.entrant)).where(wanted)
    with board.reading() as session:
        return list(session.scalars(query.order_by(Submission.id)))


def _counted(entries: list[Submission], part: Part) -> list[Submission]:
    """Return each entrant's submission for a ranking: the standing one or, in private, a nominated one."""
    chosen = {entry.entrant_id: entry for entry in entries if entry.public}
    if part == "private":
        chosen |= {entry.entrant_id: entry for entry in entries if entry.number == entry.entrant.nominated}
    return list(chosen.values())


def _row(entry: Submission, scores: Json) -> RankingRow:
    name, baseline = entry.entrant.name, entry.entrant.baseline
    return RankingRow(**scores, **entry.details, name=name, baseline=baseline, submitted=entry.received)


def _set_positions(rows: Sequence[RankingRow]) -> None:
    """Number rows that are sorted best first. Equal scores share a position, as in 1, 2, 2, 4."""
    positions: dict[float | None, int] = {}
    for number, row in enumerate(rows, 1):
        row.position = positions.setdefault(row.score, number)


def _records(description: Description, entries: Iterable[Submission]) -> Iterator[BestScore]:
    """Yield each public score that was the best so far, leaving out baselines and hidden entrants."""
    best = -math.inf
    for entry in sorted(entries, key=lambda entry: entry.received):
        if entry.public and not entry.entrant.hidden and not entry.entrant.baseline:
            score = entry.public["score"]
            if sort_value(description, score) > best:
                best = sort_value(description, score)
                yield BestScore(name=entry.entrant.name, score=score, submitted=entry.received)


def _human(description: Description) -> Scores | None:
    """Return the benchmarks' published human scores, or None unless every ranked task has one."""
    ranked = [task.human for task in description.ranked_tasks if task.human is not None]
    if len(ranked) < len(description.ranked_tasks):
        return None
    tasks = {task.name: task.human for task in description.tasks if task.human is not None}
    return Scores(score=round(fmean(ranked), 2), interval=None, tasks=tasks)
