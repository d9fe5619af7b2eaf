"""The organiser's commands on an existing board: `results`, `close`, `deadline`, `edit` and others."""

from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from gluetune.api.outputs import check_output
from gluetune.board import accounts, deadlines, ranking, scoring
from gluetune.board.about import read_settings
from gluetune.board.hidden_test import unpack_predictions
from gluetune.board.models import BoardState, Entrant, Submission
from gluetune.board.schemas import Details, Part, Ranking, RankingRow, Rules, Scores
from gluetune.board.store import MANIFEST, Board
from gluetune.board.uploads import read_upload
from gluetune.data.tables.writing import check_writable, write_table
from gluetune.errors import UsageError
from gluetune.recipes.arguments import PathLike, validated


class Visibility(BaseModel):
    """Whether an entrant or a baseline is hidden from the rankings."""

    name: str
    hidden: bool


def results(
    folder: PathLike, *, private: bool = False, out: PathLike | None = None, overwrite: bool = False
) -> Ranking:
    """Return a board's ranking, and optionally write a table of grades.

    Args:
        folder: The board's folder.
        private: Return the final ranking, on the private rows. The board must have closed.
        out: A file for the grades, with a row for everyone who was invited.
        overwrite: Replace `out` if it exists.
    """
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
            ranking.score_private_rows(board)
        ranked = snapshot.ranking(ranking.rank_ranges(board, snapshot.inputs))
        if target:
            write_table(target, _grades(board, ranked.rows, snapshot.hidden))
    return ranked


def close(folder: PathLike) -> Rules:
    """Close the board in `folder` now, which reveals the final ranking, and return its rules."""
    with Board(folder) as board:
        with board.writing() as (_, state):
            if not state.closed:
                state.closes = deadlines.now()
        ranking.score_private_rows(board)
        return board.rules()


def deadline(folder: PathLike, closes: str | datetime, *, reopen: bool = False) -> Rules:
    """Set or move a board's deadline, and return its rules.

    Args:
        folder: The board's folder.
        closes: The new deadline, with a time zone.
        reopen: Allow this on a board that has closed, although its private scores have been shown.
    """
    moment, zone = deadlines.parse_deadline(closes)
    with Board(folder) as board:
        with board.writing() as (_, state):
            if state.closed and not reopen:
                raise UsageError(
                    "closed",
                    "The board has closed, so entrants may have seen their private scores and could tune to "
                    "them. To open it again all the same, add --reopen.",
                )
            state.closes, state.time_zone = moment, zone
        return board.rules()


def edit(
    folder: PathLike,
    *,
    about: PathLike | None = None,
    contact: str | None = None,
    members_only: bool | None = None,
) -> Rules:
    """Change what a board says about itself, and return its rules. What is not given stays as it is.

    Args:
        folder: The board's folder.
        about: A Markdown file that describes the task. An empty string removes the description.
        contact: How to reach the organiser. An empty string removes it.
        members_only: Whether only entrants who have signed in see the rankings.
    """
    if not (settings := read_settings(about, contact, members_only)):
        raise UsageError(
            "bad_option", "Say what to change: --about, --contact, --members-only or --everyone."
        )
    with Board(folder) as board:
        with board.writing() as (session, _):
            session.execute(update(BoardState).values(settings))
        return board.rules()


def hide(folder: PathLike, name: str, *, undo: bool = False) -> Visibility:
    """Take the entrant or baseline `name` off the rankings or, with `undo`, put it back."""
    with Board(folder) as board, board.writing() as (session, state):
        entrant = accounts.find_entrant(session, name)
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
) -> Scores:
    """Add a baseline to the rankings, or replace the one of the same name.

    Args:
        folder: The board's folder.
        name: The name that the ranking shows.
        predictions: A file of predictions for the test rows in the board's download.
        method: The method's name.
        paper: A link to a paper.
        code: A link to the code.
        extra_data: Whether data beyond the training rows was used.

    Returns:
        The baseline's public scores.
    """
    details = validated(Details, {"method": method, "paper": paper, "code": code, "extra_data": extra_data})
    name = accounts.validate_name(name, "NAME")
    with Board(folder) as board:
        packed = read_upload(board, Path(predictions), str(predictions))
        while True:
            version, hidden_test = board.hidden_test()
            scores = scoring.score_part(hidden_test, unpack_predictions(packed), "public")
            with board.writing() as (session, state):
                if state.labels_version != version:
                    continue
                entrant = _baseline_entrant(session, name)
                earlier = session.scalar(select(func.count(Submission.id)).filter_by(entrant_id=entrant.id))
                submission = Submission(
                    entrant_id=entrant.id,
                    number=(earlier or 0) + 1,
                    received=deadlines.now(),
                    details=details.model_dump(),
                    public=scores.model_dump(),
                    predictions=packed,
                )
                session.add(submission)
                state.revision += 1
            return scores


def _baseline_entrant(session: Session, name: str) -> Entrant:
    """Return the baseline called `name`, adding it if it is new. An entrant's name is refused."""
    entrant = session.scalar(select(Entrant).filter_by(folded_name=accounts.fold_name(name)))
    if entrant is None:
        entrant = Entrant(name=name, folded_name=accounts.fold_name(name), baseline=True)
        session.add(entrant)
        session.flush()
    if not entrant.baseline:
        raise UsageError("repeated_name", f"{name!r} is an entrant. Give the baseline another name.")
    return entrant


def _grades(board: Board, ranked: list[RankingRow], hidden: list[RankingRow]) -> Iterator[dict[str, Any]]:
    """Yield a row of the grades table for every name: ranked ones, hidden ones, then those with no entry."""
    tasks = board.description.tasks
    rows: dict[str, RankingRow | None] = {row.name: row for row in (*ranked, *hidden)}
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
            "position": row and row.position,
        }
