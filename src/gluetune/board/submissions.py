"""Record an entrant's submissions, enforce their quota, and track the standing and the nominated one."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from gluetune.board import deadlines, scoring
from gluetune.board.accounts import bad_token
from gluetune.board.hidden_test import unpack_predictions
from gluetune.board.models import BoardState, Entrant, Rejection, Submission
from gluetune.board.schemas import Account, Description, Details, Quota, Receipt, Scores, SubmissionSummary
from gluetune.board.store import Board
from gluetune.errors import UsageError

_DAY, _HOUR = timedelta(days=1), timedelta(hours=1)


@dataclass(frozen=True)
class Upload:
    """Everything about an upload except its file.

    Attributes:
        received: When its last byte arrived. Waiting to be scored does not make it late.
        key: Identifies a retry of the same upload.
    """

    entrant: Entrant
    received: datetime
    details: Details
    key: str | None = None


def admit(board: Board, upload: Upload) -> Receipt | None:
    """Check the deadline, the quota and the rate limit before the file is read.

    Returns:
        The earlier receipt if this upload is a retry of a recorded one, or else None.
    """
    with board.reading() as session:
        history = _history(session, upload.entrant.id)
        if receipt := _receipt_if_repeated(board.description, history, upload):
            return receipt
        _check_allowed(board.description, session.get_one(BoardState, board.id), history, upload)
        recent = (Rejection.entrant_id == upload.entrant.id, Rejection.received > deadlines.now() - _HOUR)
        rejections = session.scalar(select(func.count()).where(*recent)) or 0
    if rejections >= (limit := board.description.limits.rejections_per_hour):
        raise UsageError(
            "too_many_rejections",
            f"{limit} of your uploads were rejected in the last hour, which is the limit. Try again later.",
        )
    return None


def count_rejection(board: Board, entrant: Entrant) -> None:
    """Count a refused file against the entrant's hourly limit, and forget older rejections."""
    with board.writing() as (session, _):
        session.execute(delete(Rejection).where(Rejection.received <= deadlines.now() - _HOUR))
        session.add(Rejection(entrant_id=entrant.id, received=deadlines.now()))


def record(board: Board, upload: Upload, packed: bytes) -> Receipt:
    """Score packed predictions, store them as the entrant's next submission, and return the receipt.

    Scoring runs outside the database lock. It is repeated if the labels or the standing submission changed
    meanwhile.
    """
    predictions = unpack_predictions(packed)
    while True:
        version, hidden_test = board.hidden_test()
        with board.reading() as session:
            before = standing(_history(session, upload.entrant.id))
            rival = unpack_predictions(before.predictions) if before else None
        scores = scoring.score_if_standing(hidden_test, predictions, rival)

        with board.writing() as (session, state):
            history = _history(session, upload.entrant.id)
            if receipt := _receipt_if_repeated(board.description, history, upload):
                return receipt
            if session.get_one(Entrant, upload.entrant.id).token_hash != upload.entrant.token_hash:
                raise bad_token()
            _check_allowed(board.description, state, history, upload)
            if state.labels_version != version or _number(standing(history)) != _number(before):
                continue
            submission = Submission(
                entrant_id=upload.entrant.id,
                number=len(history) + 1,
                key=upload.key,
                received=upload.received,
                details=upload.details.model_dump(),
                public=scores,
                predictions=packed,
            )
            session.add(submission)
            if scores:
                state.revision += 1
        return _receipt(board.description, [*history, submission], submission)


def account(board: Board, entrant: Entrant) -> Account:
    """Return an entrant's submissions, quota and nomination."""
    with board.reading() as session:
        entrant = session.get_one(Entrant, entrant.id)
        history = _history(session, entrant.id)
    stands = _number(standing(history))
    attempts = [
        SubmissionSummary(
            **each.details,
            number=each.number,
            submitted=each.received,
            marks=Scores(**each.public) if each.public else None,
            standing=each.number == stands,
            nominated=each.number == (entrant.nominated or stands),
        )
        for each in reversed(history)
    ]
    quota = _quota(board.description, history, deadlines.now())
    return Account(
        **dict(quota),
        name=entrant.name,
        hidden=entrant.hidden,
        nomination=entrant.nominated,
        submissions=attempts,
    )


def nominate(board: Board, entrant: Entrant, number: int | None) -> Account:
    """Choose an entrant's submission for the final ranking. None means whichever stands at closing."""
    with board.writing() as (session, state):
        _check_open(state, deadlines.now())
        if number is not None and not 1 <= number <= len(_history(session, entrant.id)):
            raise UsageError("unknown_submission", f"You have no submission number {number}.")
        session.get_one(Entrant, entrant.id).nominated = number
        state.revision += 1
    return account(board, entrant)


def standing(history: Sequence[Submission]) -> Submission | None:
    """Return the standing submission, which is the last one that has public scores."""
    return next((each for each in reversed(history) if each.public), None)


def _number(submission: Submission | None) -> int | None:
    return submission.number if submission else None


def _history(session: Session, entrant_id: int) -> Sequence[Submission]:
    query = select(Submission).filter_by(entrant_id=entrant_id).order_by(Submission.number)
    return session.scalars(query).all()


def _receipt_if_repeated(rules: Description, history: Sequence[Submission], upload: Upload) -> Receipt | None:
    """Return the receipt of an earlier submission with the same key, if there is one."""
    earlier = next((each for each in history if upload.key and each.key == upload.key), None)
    return _receipt(rules, history, earlier) if earlier else None


def _receipt(rules: Description, history: Sequence[Submission], submission: Submission) -> Receipt:
    """Return a submission's receipt, with the scores that stood once it was recorded."""
    scores = next(each.public for each in reversed(history[: submission.number]) if each.public)
    quota = _quota(rules, history, deadlines.now())
    return Receipt(**scores, **dict(quota), number=submission.number, stands=submission.public is not None)


def _quota(rules: Description, history: Sequence[Submission], moment: datetime) -> Quota:
    """Return the quota that is left at `moment`, counting a rolling 24 hours."""
    recent = sorted(each.received for each in history if each.received > moment - _DAY)
    today, in_total = max(rules.per_day - len(recent), 0), rules.total - len(history)
    return Quota(
        remaining=min(today, in_total),
        remaining_in_total=in_total,
        next_submission=recent[-rules.per_day] + _DAY if in_total and not today else None,
    )


def _check_open(state: BoardState, moment: datetime) -> None:
    if state.closes and state.closed_at(moment):
        raise UsageError(
            "closed", f"The board closed on {deadlines.format_time(state.closes, state.time_zone)}."
        )


def _check_allowed(
    rules: Description, state: BoardState, history: Sequence[Submission], upload: Upload
) -> None:
    """Refuse an upload that arrived after the deadline or exceeds the quota."""
    _check_open(state, upload.received)
    quota = _quota(rules, history, upload.received)
    if quota.next_submission:
        raise UsageError(
            "quota_spent",
            f"You have used the quota of {rules.per_day} in 24 hours. The next submission is free after "
            f"{deadlines.format_time(quota.next_submission, state.time_zone)}.",
        )
    if not quota.remaining:
        raise UsageError("quota_spent", f"You have used the whole quota of {rules.total}.")
