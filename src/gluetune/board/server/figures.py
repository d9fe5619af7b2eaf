"""Where things go in the pages' drawings, in per cent, so that a drawing stretches and its text does not."""

import math
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from gluetune.board import deadlines
from gluetune.board.views import Ranking, Record, Rules

_TICKS = 3


class Scale(NamedTuple):
    low: float
    high: float

    def at(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5
        return round(100 * share, 2)


class Step(NamedTuple):
    record: Record
    #: From the left, and from the top.
    start: float
    end: float
    level: float


class Progress(NamedTuple):
    steps: list[Step]
    #: Each score on the axis, with its distance from the top.
    ticks: list[tuple[float, float]]
    since: datetime
    until: datetime


def interval_scale(ranking: Ranking) -> Scale:
    ends = [end for row in ranking.rows for end in (*(row.interval or ()), row.score) if end is not None]
    return Scale(min(ends, default=0), max(ends, default=0))


def progress(records: Sequence[Record], rules: Rules) -> Progress | None:
    """The best score over time, as a staircase."""
    if not records:
        return None
    since = records[0].submitted
    until = max(min(deadlines.now(), rules.closes or deadlines.now()), records[-1].submitted)
    time = Scale(since.timestamp(), until.timestamp())
    ticks = _round_numbers([record.score for record in records])
    height = Scale(-ticks[-1], -ticks[0])
    starts = [time.at(record.submitted.timestamp()) for record in records]
    steps = [
        Step(record, start, end, height.at(-record.score))
        for record, start, end in zip(records, starts, [*starts[1:], 100], strict=True)
    ]
    return Progress(steps, [(tick, height.at(-tick)) for tick in ticks], since, until)


def _round_numbers(scores: Sequence[float]) -> list[float]:
    rough = max(max(scores) - min(scores), abs(scores[-1]) / 100, 0.001) / _TICKS
    power = 10 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= rough)
    return [
        count * step for count in range(math.floor(min(scores) / step), math.ceil(max(scores) / step) + 1)
    ]
