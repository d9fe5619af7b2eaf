"""All that a board shows to the outside: the bodies of its routes, and what its pages are filled from."""

import re
import unicodedata
from datetime import datetime
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, Field, model_validator

from gluetune.errors import UsageError
from gluetune.messages import Notice
from gluetune.tasks.task import OF_POSITIVE_CLASS, Kind

Part = Literal["public", "private"]

MAX_NAME, MAX_LINK = 80, 300
# Controls, halves of a character, and the marks that turn the text after them around.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def one_line(text: str) -> str:
    line = " ".join(unicodedata.normalize("NFC", text).split())
    if _UNPRINTABLE.search(line):
        raise ValueError("it should hold no control characters")
    if len(line) > MAX_NAME:
        raise ValueError(f"it should have at most {MAX_NAME} characters")
    return line


def _link(text: str) -> str:
    if not (link := text.strip()):
        return ""
    parts = urlsplit(link)
    if parts.scheme not in ("http", "https") or not parts.hostname or not link.isprintable() or " " in link:
        raise ValueError("it should be a web address that starts with https:// or http://")
    return link


Name = Annotated[str, Field(max_length=MAX_NAME), AfterValidator(one_line)]
Link = Annotated[str, Field(max_length=MAX_LINK), AfterValidator(_link)]


class Details(BaseModel):
    """What an entrant says about a submission."""

    method: Name = Field("", description="The method's name.")
    paper: Link = Field("", description="A link to the paper.")
    code: Link = Field("", description="A link to the code.")
    extra_data: bool = Field(False, description="Whether data beyond the training rows was used.")


class Marks(BaseModel):
    """The scores of one submission on one part of the rows. Undefined figures are null."""

    score: float | None
    interval: tuple[float, float] | None
    #: Each task's headline, diagnostic sets included.
    tasks: dict[str, float | None]


class TaskSummary(BaseModel):
    name: str
    title: str
    kind: Kind
    metrics: tuple[str, ...]
    classes: tuple[str, ...]
    #: The class that the metrics are about, if precision, recall or F1 is among them.
    positive: str | None = None
    rows: int
    public_rows: int
    #: Where the download holds its test rows, and what a zip of predictions calls its files.
    test_files: list[str]
    answer_files: list[str]
    has_training_rows: bool
    #: For `gluetune train`, as typed in a shell.
    train_options: str
    is_benchmark: bool
    #: A diagnostic set is optional, and is left out of the score.
    diagnostic: bool
    #: People's score on the benchmark's official test rows.
    human: float | None

    @model_validator(mode="after")
    def _name_the_positive_class(self) -> Self:
        """A board that was stored without one scores the second class."""
        if (
            self.positive is None
            and len(self.classes) == 2
            and not OF_POSITIVE_CLASS.isdisjoint(self.metrics)
        ):
            self.positive = self.classes[1]
        return self


class Limits(BaseModel):
    upload_bytes: int
    unpacked_bytes: int
    archive_members: int
    rejections_per_hour: int


def too_large(limit: int) -> UsageError:
    return UsageError(
        "upload_too_large",
        f"The upload is past the limit of {limit / 1e6:g} MB. Keep only `id` and `prediction`, or zip it.",
    )


class Description(BaseModel):
    """What is settled when a board is created."""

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
        return [task for task in self.tasks if not task.diagnostic]


class Rules(Description):
    closes: datetime | None
    time_zone: str
    closed: bool


class Row(Marks, Details):
    name: str
    #: The best and the worst rank that the paired tests allow.
    ranks: tuple[int, int] | None = None
    baseline: bool
    submitted: datetime


class Record(BaseModel):
    """A score that was the best so far."""

    name: str
    score: float
    submitted: datetime


class Ranking(BaseModel):
    part: Part
    #: Best first.
    rows: list[Row]
    records: list[Record]
    human: Marks | None
    #: Rank ranges, or just after closing the private scores, are still being worked out.
    updating: bool = False


class Quota(BaseModel):
    #: How many submissions would be scored now.
    remaining: int
    remaining_in_total: int
    #: When the day's quota is spent, the time at which one submission is free again.
    next_submission: datetime | None


class Receipt(Marks, Quota):
    """The marks are those of the entrant's standing submission, which is this one only if it `stands`."""

    number: int
    stands: bool


class Attempt(Details):
    number: int
    submitted: datetime
    #: The public score, only of a submission that stood.
    marks: Marks | None
    standing: bool
    #: Whether this is the one for the private ranking.
    nominated: bool


class Account(Quota):
    name: str
    hidden: bool
    #: The number of the submission chosen for the private ranking. Null means whichever stands at closing.
    nomination: int | None
    #: Newest first.
    submissions: list[Attempt]


class Failure(BaseModel):
    error: Notice
