"""Record an entrant's submissions, enforce their quota, and track the standing and the nominated one."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import delete, select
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
    filename: str = ""


class RateLimitError(UsageError):
    """A refusal that ends by itself at the time `until`."""

    until: datetime


def admit(board: Board, upload: Upload) -> Receipt | None:
    """Check the deadline, the quota and the rate limit before the file is read.

    Returns:
        The earlier receipt if this upload is a retry of a recorded one, or else None.
    """
    with board.reading() as session:
        entrant, history = session.get_one(Entrant, upload.entrant.id), _history(session, upload.entrant.id)
        if earlier := _same_upload(history, upload):
            return _receipt(board.description, entrant, history, earlier)
        state = session.get_one(BoardState, board.id)
        _check_allowed(board.description, state, history, upload)
        if until := _next_upload(board.description, session, entrant):
            limit = board.description.limits.rejections_per_hour
            cause = f"{limit} of your uploads were refused in the last hour, which is the limit. Try again"
            raise _rate_limit("too_many_rejections", cause, until, state)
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
            entrant = session.get_one(Entrant, upload.entrant.id)
            history = _history(session, entrant.id)
            if earlier := _same_upload(history, upload):
                return _receipt(board.description, entrant, history, earlier)
            if entrant.token_hash != upload.entrant.token_hash:
                raise bad_token()
            _check_allowed(board.description, state, history, upload)
            if state.labels_version != version or _number(standing(history)) != _number(before):
                continue
            submission = Submission(
                entrant_id=upload.entrant.id,
                number=len(history) + 1,
                key=upload.key,
                received=upload.received,
                filename=upload.filename,
                details=upload.details.model_dump(),
                public=scores,
                predictions=packed,
            )
            session.add(submission)
            entrant.refusal = None
            if scores:
                state.revision += 1
        return _receipt(board.description, entrant, [*history, submission], submission)


def account(board: Board, entrant: Entrant) -> Account:
    """Return an entrant's submissions, quota and nomination."""
    with board.reading() as session:
        entrant = session.get_one(Entrant, entrant.id)
        history = _history(session, entrant.id)
        next_upload = _next_upload(board.description, session, entrant)
    stands = _number(standing(history))
    attempts = [
        SubmissionSummary(
            **each.details,
            number=each.number,
            submitted=each.received,
            filename=each.filename,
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
        next_upload=next_upload,
    )


def nominate(board: Board, entrant: Entrant, number: int | None) -> None:
    """Choose an entrant's submission for the final ranking. None means whichever stands at closing."""
    with board.writing() as (session, state):
        _check_open(state, deadlines.now())
        if number is not None:
            _numbered(session, entrant, number)
        session.get_one(Entrant, entrant.id).nominated = number
        state.revision += 1


def rename(board: Board, entrant: Entrant, number: int, method: str) -> None:
    """Correct the method's name of a submission. It changes no score, so it also works after closing."""
    with board.writing() as (session, state):
        submission = _numbered(session, entrant, number)
        submission.details = submission.details | {"method": method}
        state.revision += 1


def standing(history: Sequence[Submission]) -> Submission | None:
    """Return the standing submission, which is the last one that has public scores."""
    return next((each for each in reversed(history) if each.public), None)


def _number(submission: Submission | None) -> int | None:
    return submission.number if submission else None


def _history(session: Session, entrant_id: int) -> Sequence[Submission]:
    query = select(Submission).filter_by(entrant_id=entrant_id).order_by(Submission.number)
    return session.scalars(query).all()


def _numbered(session: Session, entrant: Entrant, number: int) -> Submission:
    """Return an entrant's submission by its number, or refuse a number that they do not have."""
    history = _history(session, entrant.id)
    if not 1 <= number <= len(history):
        raise UsageError("unknown_submission", f"You have no submission number {number}.")
    return history[number - 1]


def _same_upload(history: Sequence[Submission], upload: Upload) -> Submission | None:
    """Return the earlier submission that `upload` is a retry of, if there is one."""
    return next((each for each in history if upload.key and each.key == upload.key), None)


def _receipt(
    rules: Description, entrant: Entrant, history: Sequence[Submission], submission: Submission
) -> Receipt:
    """Return a submission's receipt as things are now, so that a repeated one is never out of date."""
    current = standing(history)
    assert current is not None and current.public  # A first submission always stands.
    return Receipt(
        **current.public,
        **dict(_quota(rules, history, deadlines.now())),
        number=submission.number,
        stands=submission is current,
        standing=current.number,
        nominated=entrant.nominated or current.number,
        nomination=entrant.nominated,
        least_gain=rules.least_gain,
        higher_is_better=rules.higher_is_better,
    )


def _next_upload(rules: Description, session: Session, entrant: Entrant) -> datetime | None:
    """Return when an entrant who has reached the hourly limit of refused files may upload again."""
    recent = (Rejection.entrant_id == entrant.id, Rejection.received > deadlines.now() - _HOUR)
    times = sorted(session.scalars(select(Rejection.received).where(*recent)))
    limit = rules.limits.rejections_per_hour
    return times[-limit] + _HOUR if len(times) >= limit else None


def _rate_limit(code: str, cause: str, until: datetime, state: BoardState) -> RateLimitError:
    """Return a refusal that completes the sentence `cause` with the time to try again."""
    error = RateLimitError(code, f"{cause} {deadlines.format_wait(until, state.time_zone)}.")
    error.until = until
    return error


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
            "closed",
            f"The board closed on {deadlines.format_time(state.closes, state.time_zone)}. Nothing was saved.",
        )


def _check_allowed(
    rules: Description, state: BoardState, history: Sequence[Submission], upload: Upload
) -> None:
    """Refuse an upload that arrived after the deadline or exceeds the quota."""
    _check_open(state, upload.received)
    quota = _quota(rules, history, upload.received)
    if quota.next_submission:
        cause = f"You have used the quota of {rules.per_day} in 24 hours. The next submission is free"
        raise _rate_limit("quota_spent", cause, quota.next_submission, state)
    if not quota.remaining:
        raise UsageError("quota_spent", f"You have used the whole quota of {rules.total}.")
