"""`board results`, `close`, `deadline`, `hide` and `baseline`."""

from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from sqlalchemy import func, select

from gluetune.api.outputs import check_output
from gluetune.board import accounts, deadlines, grading, ranking
from gluetune.board.exam import unpack_predictions
from gluetune.board.models import Entrant, Submission
from gluetune.board.store import MANIFEST, Board
from gluetune.board.uploads import read_upload
from gluetune.board.views import Details, Marks, Part, Ranking, Row, Rules
from gluetune.data.tables.writing import check_writable, write_table
from gluetune.errors import UsageError
from gluetune.recipes.arguments import PathLike, validated


class Visibility(BaseModel):
    name: str
    hidden: bool


def results(
    folder: PathLike, *, private: bool = False, out: PathLike | None = None, overwrite: bool = False
) -> Ranking:
    """The public ranking or, after closing, the private one. `out` gets a row for everyone invited."""
    target = None if out is None else Path(out)
    check_writable(target)
    check_output(target, [Path(folder, MANIFEST)], overwrite=overwrite)
    part: Part = "private" if private else "public"
    with Board(folder) as board:
        if private and not board.rules().closed:
            raise UsageError(
                "still_open",
                "Private results appear only after the board has closed. Wait for the deadline, or use "
                "`gluetune board close`.",
            )
        while not (snapshot := ranking.snapshot(board, board.state(), part)).complete:
            ranking.mark_privately(board)
        ranked = snapshot.ranking(ranking.rank_ranges(board, snapshot.basis))
        if target:
            write_table(target, _grades(board, ranked.rows, snapshot.hidden))
    return ranked


def close(folder: PathLike) -> Rules:
    """Close the board now, which shows the private ranking."""
    with Board(folder) as board:
        with board.writing() as (_, state):
            if not state.closed_at(deadlines.now()):
                state.closes = deadlines.now()
        ranking.mark_privately(board)
        return board.rules()


def deadline(folder: PathLike, closes: str | datetime, *, reopen: bool = False) -> Rules:
    """Set or move the deadline."""
    moment, zone = deadlines.parse_deadline(closes)
    with Board(folder) as board:
        with board.writing() as (_, state):
            if state.closed_at(deadlines.now()) and not reopen:
                raise UsageError(
                    "closed",
                    "The board has closed, so entrants may have seen their private scores and could tune to "
                    "them. To open it again all the same, add --reopen.",
                )
            state.closes, state.time_zone = moment, zone
        return board.rules()


def hide(folder: PathLike, name: str, *, undo: bool = False) -> Visibility:
    """Take an entrant or a baseline off the rankings. Nothing is deleted."""
    with Board(folder) as board, board.writing() as (session, state):
        entrant = accounts.named(session, name)
        entrant.hidden = not undo
        state.revision += 1
    return Visibility(name=entrant.name, hidden=entrant.hidden)


def baseline(
    folder: PathLike,
    name: str,
    predictions: PathLike,
    *,
    method: str = "",
    paper: str = "",
    code: str = "",
    extra_data: bool = False,
) -> Marks:
    """Rank predictions for the downloaded test rows as a baseline, in place of any of the same name."""
    details = validated(Details, {"method": method, "paper": paper, "code": code, "extra_data": extra_data})
    name = accounts.checked_name(name, "NAME")
    with Board(folder) as board:
        packed = read_upload(board, Path(predictions), str(predictions))
        while True:
            version, exam = board.exam()
            marks = grading.mark(exam, unpack_predictions(packed), "public")
            with board.writing() as (session, state):
                if state.exam_version != version:
                    continue
                entrant = session.scalar(select(Entrant).filter_by(folded_name=accounts.folded(name)))
                if entrant is None:
                    session.add(
                        entrant := Entrant(name=name, folded_name=accounts.folded(name), baseline=True)
                    )
                    session.flush()
                if not entrant.baseline:
                    raise UsageError("repeated_name", f"{name!r} is an entrant. Name the baseline otherwise.")
                earlier = session.scalar(select(func.count(Submission.id)).filter_by(entrant_id=entrant.id))
                session.add(
                    Submission(
                        entrant_id=entrant.id,
                        number=(earlier or 0) + 1,
                        received=deadlines.now(),
                        details=details.model_dump(),
                        public=marks.model_dump(),
                        predictions=packed,
                    )
                )
                state.revision += 1
            return marks


def _grades(board: Board, ranked: list[Row], hidden: list[Row]) -> Iterator[dict[str, Any]]:
    tasks = board.description.tasks
    rows: dict[str, Row | None] = {row.name: row for row in (*ranked, *hidden)}
    with board.reading() as session:
        entrants = {each.name: each for each in session.scalars(select(Entrant).order_by(Entrant.id))}
    for name, row in (rows | {name: None for name in entrants if name not in rows}).items():
        status = "hidden" if entrants[name].hidden else "baseline" if entrants[name].baseline else "ranked"
        low, high = (row and row.interval) or (None, None)
        best, worst = (row and row.ranks) or (None, None)
        yield {
            "name": name,
            "score": row and row.score,
            "interval_low": low,
            "interval_high": high,
            "best_rank": best,
            "worst_rank": worst,
            **{f"score_{task.name}": row and row.tasks.get(task.name) for task in tasks if len(tasks) > 1},
            "status": status if row else "no submission",
            **{field: row and getattr(row, field) for field in Details.model_fields},
            "submitted": row and row.submitted.isoformat(timespec="seconds"),
        }
