"""What a comparison holds. The attributes are the keys of the command's JSON."""

from typing import Any, Literal

from pydantic import BaseModel

from gluetune.analysis.intervals import Interval
from gluetune.messages import Notice


class Heading(BaseModel):
    """What one table is about: a task, a suite, or the mean over some other tasks."""

    name: str
    metric: str
    #: The class that the metric is about, if it is precision, recall or F1.
    positive: str | None = None
    higher_is_better: bool = True
    split: str | None
    n: int
    #: The score for always answering the commonest label.
    majority: float | None = None
    #: For a suite or a mean, the tasks in it.
    mean_of: list[str] = []
    #: False for a mean that no benchmark defines.
    official: bool = True


class Spent(BaseModel):
    """The mean time of a seed, and the most of the rest. None where it is unknown or does not apply."""

    seconds: float | None = None
    peak_memory_mb: float | None = None
    trained_values: int | None = None
    epsilon: float | None = None


class Standing(BaseModel):
    """One arm on one task."""

    name: str
    task: str
    runs: int
    #: The mean over the runs.
    score: float
    interval: Interval | None
    scores: list[float]
    #: The best and the worst rank that the tests of all pairs allow.
    ranks: tuple[int, int]
    #: Runs that gave every row the same answer. They are part of `runs` and of `score`.
    collapsed: int
    #: Runs that failed or have not finished. They are part of neither.
    failed: int
    cost: Spent
    #: Whatever a reader of this score should know, such as a warm start.
    notes: list[str]
    folders: list[str]


class Pair(BaseModel):
    a: str
    b: str
    task: str
    #: A's score minus B's. The figures are None if the two were scored on different rows.
    difference: float | None = None
    interval: Interval | None = None
    #: After Holm's correction among this task's pairs. It gives the verdict.
    p: float | None = None
    unadjusted_p: float | None = None
    verdict: Literal["a", "b", "undecided", "incomparable"]
    #: The true gap that these seeds and rows would find about four times in five.
    detectable: float | None = None
    #: If undecided, what it would take to find a gap of the size that was seen.
    would_help: Literal["seeds", "rows"] | None = None
    seeds_needed: int | None = None
    #: Each way in which the two protocols differ.
    protocol: list[str] = []
    notes: list[str] = []


class Skipped(BaseModel):
    """A run that has no part in any score."""

    run: str
    reason: str
    arm: str | None = None
    task: str | None = None


class Comparison(BaseModel):
    tasks: list[Heading]
    #: By task, best first.
    arms: list[Standing]
    pairs: list[Pair]
    baseline: str | None
    #: By arm, the options that it was given.
    settings: dict[str, dict[str, str]]
    skipped: list[Skipped]
    warnings: list[Notice]
    #: The files that were written.
    out: list[str] = []

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")
