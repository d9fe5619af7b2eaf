"""The pydantic models of everything that a board shows: its JSON replies, and the data of its pages."""

import re
import unicodedata
from datetime import datetime
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, Field, computed_field, model_validator

from gluetune.errors import UsageError
from gluetune.messages import Notice
from gluetune.tasks.task import OF_POSITIVE_CLASS, Kind

Part = Literal["public", "private"]

MAX_NAME, MAX_LINK = 80, 300
#: The Ladder's least step. With only a standard error to beat, many small edits could climb a row at a time.
ROWS_TO_GAIN = 5
# Control characters, lone surrogates, and the bidirectional overrides that reverse the text after them.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def clean_name(text: str, longest: int = MAX_NAME) -> str:
    """Return a name with its spacing normalised, or raise `ValueError` if it is unprintable or too long."""
    line = " ".join(unicodedata.normalize("NFC", text).split())
    if _UNPRINTABLE.search(line):
        raise ValueError("it should hold no control characters")
    if len(line) > longest:
        raise ValueError(f"it should have at most {longest} characters")
    return line


def _link(text: str) -> str:
    """Return a stripped link, or raise `ValueError` unless it is empty or an HTTP address."""
    if not (link := text.strip()):
        return ""
    parts = urlsplit(link)
    if parts.scheme not in ("http", "https") or not parts.hostname or not link.isprintable() or " " in link:
        raise ValueError("it should be a web address that starts with https:// or http://")
    return link


Name = Annotated[str, Field(max_length=MAX_NAME), AfterValidator(clean_name)]
Link = Annotated[str, Field(max_length=MAX_LINK), AfterValidator(_link)]
Contact = Annotated[str, AfterValidator(lambda text: clean_name(text, MAX_LINK))]


class Details(BaseModel):
    """What an entrant says about a submission."""

    method: Name = Field("", description="The method's name.")
    paper: Link = Field("", description="A link to the paper.")
    code: Link = Field("", description="A link to the code.")
    extra_data: bool = Field(False, description="Whether data beyond the training rows was used.")


class Scores(BaseModel):
    """The scores of one submission on the public or the private rows. Undefined figures are null.

    Attributes:
        tasks: Each task's score, diagnostic sets included.
    """

    score: float | None
    interval: tuple[float, float] | None
    tasks: dict[str, float | None]


class TaskSummary(BaseModel):
    """What entrants are told about one task.

    Attributes:
        positive: The class that the metrics are about, if precision, recall or F1 is among them.
        id_prefix: What comes before the number in each test row's id.
        test_files: The paths of its test rows in the download.
        answer_files: The names of its files in a zip of predictions.
        train_options: The flags for `gluetune train`, as typed in a shell.
        diagnostic: Whether it is a diagnostic set, which is optional and is left out of the score.
        human: People's published score on the benchmark's official test rows.
    """

    name: str
    title: str
    kind: Kind
    metrics: tuple[str, ...]
    classes: tuple[str, ...]
    positive: str | None = None
    rows: int
    public_rows: int
    id_prefix: str = ""
    test_files: list[str]
    answer_files: list[str]
    has_training_rows: bool
    train_options: str
    is_benchmark: bool
    diagnostic: bool
    human: float | None

    @model_validator(mode="after")
    def _name_the_positive_class(self) -> Self:
        """Fill in the positive class of a board that was stored without one, which scores the second."""
        if self.positive is None and len(self.classes) == 2 and OF_POSITIVE_CLASS & set(self.metrics):
            self.positive = self.classes[1]
        return self


class Limits(BaseModel):
    """The limits on an entrant's uploads."""

    upload_bytes: int
    unpacked_bytes: int
    archive_members: int
    rejections_per_hour: int


def too_large(limit: int) -> UsageError:
    """Return the error for an upload of more than `limit` bytes."""
    return UsageError(
        "upload_too_large",
        f"The upload is past the limit of {limit / 1e6:g} MB. Keep only `id` and `prediction`, or zip it.",
    )


class Description(BaseModel):
    """The settings that a board is created with. `private` is the fraction of rows for the final ranking."""

    title: str
    suite: str | None
    tasks: list[TaskSummary]
    higher_is_better: bool
    private: float
    per_day: int
    total: int
    limits: Limits

    @property
    def ranked_tasks(self) -> list[TaskSummary]:
        """The tasks that count for the score, which leaves out diagnostic sets."""
        return [task for task in self.tasks if not task.diagnostic]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def least_gain(self) -> float:
        """The least gain that replaces a standing score: points or, for an error, a percentage of it."""
        return 100 * ROWS_TO_GAIN / sum(task.public_rows for task in self.ranked_tasks)


def format_gain(least_gain: float, higher_is_better: bool) -> str:
    """Return a board's least gain with its unit, such as `16.1 points`."""
    figure = f"{least_gain:.3g}"
    return (
        f"{figure} point{'s' * (figure != '1')}" if higher_is_better else f"{figure}% of the standing error"
    )


def is_unbeatable(score: float | None, least_gain: float, higher_is_better: bool) -> bool:
    """Return whether even perfect predictions would gain too little to replace a standing `score`."""
    # The margin allows for the rounding of stored scores.
    return higher_is_better and score is not None and score + least_gain > 100.001


class Rules(Description):
    """A board's settings, with those that the organiser can change.

    Attributes:
        about: The organiser's description of the task, in Markdown.
        members_only: Whether the rankings need a token.
    """

    closes: datetime | None
    time_zone: str
    closed: bool
    about: str = ""
    contact: str = ""
    members_only: bool = False


class RankingRow(Scores, Details):
    """One entry in a ranking.

    Attributes:
        position: Its place in order of score, from 1. Equal scores share a place, and a hidden entry has
            none.
        ranks: The best and the worst rank that paired tests allow.
    """

    name: str
    position: int | None = None
    ranks: tuple[int, int] | None = None
    baseline: bool
    submitted: datetime


class BestScore(BaseModel):
    """A public score that was the best so far."""

    name: str
    score: float
    submitted: datetime


class Ranking(BaseModel):
    """The public or the private ranking.

    Attributes:
        rows: The entries, best first.
        human: The benchmarks' published human scores.
        updating: Whether rank ranges or, just after closing, private scores are still being computed.
    """

    part: Part
    rows: list[RankingRow]
    records: list[BestScore]
    human: Scores | None
    updating: bool = False


class Quota(BaseModel):
    """How many more submissions an entrant may make.

    Attributes:
        remaining: How many submissions would be scored now.
        next_submission: If the day's quota is spent, the time at which one submission is free again.
    """

    remaining: int
    remaining_in_total: int
    next_submission: datetime | None


class Receipt(Scores, Quota):
    """The reply to an upload, with the scores of the standing submission: this one only if it `stands`.

    A board on an older release leaves out the fields that have defaults.

    Attributes:
        standing: The number of the standing submission.
        nominated: The number of the submission that will count for the final ranking.
        nomination: The number that the entrant chose. Null means whichever stands at closing.
        least_gain: The least gain that replaces a standing score: points or, for an error, a percentage of
            it.
    """

    number: int
    stands: bool
    standing: int | None = None
    nominated: int | None = None
    nomination: int | None = None
    least_gain: float | None = None
    higher_is_better: bool = True


class SubmissionSummary(Details):
    """One submission in an entrant's history.

    Attributes:
        marks: The public scores, which only a submission that stood has.
        nominated: Whether this is the one for the final ranking.
    """

    number: int
    submitted: datetime
    filename: str = ""
    marks: Scores | None
    standing: bool
    nominated: bool


class Account(Quota):
    """An entrant's quota, submissions and places in the rankings.

    Attributes:
        nomination: The number of the submission for the final ranking. Null means whichever stands at
            closing.
        submissions: The history, newest first.
        public: The entrant's row in the public ranking.
        final: Their row in the final ranking, once the board has closed.
        entries: How many rows the rankings have.
        next_upload: If too many files were refused, the time at which the entrant may try again.
    """

    name: str
    hidden: bool
    nomination: int | None
    submissions: list[SubmissionSummary]
    public: RankingRow | None = None
    final: RankingRow | None = None
    entries: int = 0
    next_upload: datetime | None = None


class Failure(BaseModel):
    """The body of every error reply."""

    error: Notice
