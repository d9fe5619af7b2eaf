"""An entrant's submissions: the quota, which one stands, and which is nominated."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from gluetune.board import deadlines, grading
from gluetune.board.accounts import bad_token
from gluetune.board.exam import unpack_predictions
from gluetune.board.models import Entrant, Rejection, State, Submission
from gluetune.board.store import Board
from gluetune.board.views import Account, Attempt, Description, Details, Marks, Quota, Receipt
from gluetune.errors import UsageError

_DAY, _HOUR = timedelta(days=1), timedelta(hours=1)


@dataclass(frozen=True)
class Envelope:
    """All about an upload but its file."""

    entrant: Entrant
    #: When its last byte arrived. Waiting to be scored does not make it late.
    received: datetime
    details: Details
    key: str | None = None


def admit(board: Board, envelope: Envelope) -> Receipt | None:
    """Refuse early what `record` would refuse. An upload that was recorded before gets its receipt again."""
    with board.reading() as session:
        history = _history(session, envelope.entrant.id)
        if receipt := _repeated(board.description, history, envelope):
            return receipt
        _check_allowed(board.description, session.get_one(State, board.id), history, envelope)
        recent = (Rejection.entrant_id == envelope.entrant.id, Rejection.received > deadlines.now() - _HOUR)
        rejections = session.scalar(select(func.count()).where(*recent)) or 0
    if rejections >= (limit := board.description.limits.rejections_per_hour):
        raise UsageError(
            "too_many_rejections",
            f"{limit} of your uploads were rejected in the last hour, which is the limit. Try again later.",
        )
    return None


def count_rejection(board: Board, entrant: Entrant) -> None:
    with board.writing() as (session, _):
        session.execute(delete(Rejection).where(Rejection.received <= deadlines.now() - _HOUR))
        session.add(Rejection(entrant_id=entrant.id, received=deadlines.now()))


def record(board: Board, envelope: Envelope, packed: bytes) -> Receipt:
    """Score outside the lock. Then, if nothing that it rests on has moved, count and keep it at once."""
    predictions = unpack_predictions(packed)
    while True:
        version, exam = board.exam()
        with board.reading() as session:
            before = standing(_history(session, envelope.entrant.id))
            rival = unpack_predictions(before.predictions) if before else None
        stands = rival is None or grading.displaces(exam, predictions, rival)
        marks = grading.mark(exam, predictions, "public") if stands else None

        with board.writing() as (session, state):
            history = _history(session, envelope.entrant.id)
            if receipt := _repeated(board.description, history, envelope):
                return receipt
            if session.get_one(Entrant, envelope.entrant.id).token_hash != envelope.entrant.token_hash:
                raise bad_token()
            _check_allowed(board.description, state, history, envelope)
            if state.exam_version != version or _number(standing(history)) != _number(before):
                continue
            submission = Submission(
                entrant_id=envelope.entrant.id,
                number=len(history) + 1,
                key=envelope.key,
                received=envelope.received,
                details=envelope.details.model_dump(),
                public=marks and marks.model_dump(),
                predictions=packed,
            )
            session.add(submission)
            state.revision += stands
        return _receipt(board.description, [*history, submission], submission)


def account(board: Board, entrant: Entrant) -> Account:
    with board.reading() as session:
        entrant = session.get_one(Entrant, entrant.id)
        history = _history(session, entrant.id)
    stands = _number(standing(history))
    attempts = [
        Attempt(
            **each.details,
            number=each.number,
            submitted=each.received,
            marks=Marks(**each.public) if each.public else None,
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
    """Choose the submission for the private ranking. With None, it is whichever stands at the end."""
    with board.writing() as (session, state):
        _check_open(state, deadlines.now())
        if number is not None and not 1 <= number <= len(_history(session, entrant.id)):
            raise UsageError("unknown_submission", "You have no submission of that number.")
        session.get_one(Entrant, entrant.id).nominated = number
        state.revision += 1
    return account(board, entrant)


def standing(history: Sequence[Submission]) -> Submission | None:
    return next((each for each in reversed(history) if each.public), None)


def _number(submission: Submission | None) -> int | None:
    return submission.number if submission else None


def _history(session: Session, entrant_id: int) -> Sequence[Submission]:
    return session.scalars(
        select(Submission).filter_by(entrant_id=entrant_id).order_by(Submission.number)
    ).all()


def _repeated(rules: Description, history: Sequence[Submission], envelope: Envelope) -> Receipt | None:
    earlier = next((each for each in history if envelope.key and each.key == envelope.key), None)
    return _receipt(rules, history, earlier) if earlier else None


def _receipt(rules: Description, history: Sequence[Submission], submission: Submission) -> Receipt:
    marks = next(each.public for each in reversed(history[: submission.number]) if each.public)
    quota = _quota(rules, history, deadlines.now())
    return Receipt(**marks, **dict(quota), number=submission.number, stands=submission.public is not None)


def _quota(rules: Description, history: Sequence[Submission], moment: datetime) -> Quota:
    recent = sorted(each.received for each in history if each.received > moment - _DAY)
    today, in_total = max(rules.per_day - len(recent), 0), rules.total - len(history)
    return Quota(
        remaining=min(today, in_total),
        remaining_in_total=in_total,
        next_submission=recent[-rules.per_day] + _DAY if in_total and not today else None,
    )


def _check_open(state: State, moment: datetime) -> None:
    if state.closes and state.closed_at(moment):
        raise UsageError("closed", f"The board closed on {deadlines.spelled(state.closes, state.time_zone)}.")


def _check_allowed(
    rules: Description, state: State, history: Sequence[Submission], envelope: Envelope
) -> None:
    _check_open(state, envelope.received)
    quota = _quota(rules, history, envelope.received)
    if quota.next_submission:
        raise UsageError(
            "quota_spent",
            f"You have used the quota of {rules.per_day} in 24 hours. The next submission is free after "
            f"{deadlines.spelled(quota.next_submission, state.time_zone)}.",
        )
    if not quota.remaining:
        raise UsageError("quota_spent", f"You have used the whole quota of {rules.total}.")
