"""Lay out the ranking page: the order of its rows, its interval bars and its chart of the best score.

Positions are percentages, so that a drawing stretches with the page and its text does not.
"""

import math
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from gluetune.board import deadlines
from gluetune.board.ranking import sort_value
from gluetune.board.schemas import BestScore, Ranking, RankingRow, Rules

_TICKS = 3


class Scale(NamedTuple):
    """A linear axis from `low` to `high`."""

    low: float
    high: float

    def at(self, value: float) -> float:
        """Return the position of `value` on the axis, as a percentage."""
        fraction = (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5
        return round(100 * fraction, 2)


class Step(NamedTuple):
    """One best score on the chart. `start` and `end` are measured from the left, and `level` from the top."""

    record: BestScore
    start: float
    end: float
    level: float


class Progress(NamedTuple):
    """The chart of the best score over time. `ticks` pairs each axis score with its distance from the top."""

    steps: list[Step]
    ticks: list[tuple[float, float]]
    since: datetime
    until: datetime


def interval_scale(ranking: Ranking) -> Scale:
    """Return the axis that spans every score and interval in the ranking."""
    ends = [end for row in ranking.rows for end in (*(row.interval or ()), row.score) if end is not None]
    return Scale(min(ends, default=0), max(ends, default=0))


def progress(records: Sequence[BestScore], rules: Rules) -> Progress | None:
    """Return the step chart of the best score over time, or None if nobody has submitted."""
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
    """Return a few evenly spaced round numbers that span `scores`, for an axis."""
    rough = max(max(scores) - min(scores), abs(scores[-1]) / 100, 0.001) / _TICKS
    power = 10 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= rough)
    return [
        count * step for count in range(math.floor(min(scores) / step), math.ceil(max(scores) / step) + 1)
    ]


class SortOrder:
    """Sorts the ranking by a column. The column heads are links, so the page needs no script.

    `sort` names the column. A leading `-` reverses its usual order, which is best, newest or A first.
    """

    def __init__(self, rules: Rules, sort: str) -> None:
        def by_task(name: str) -> Callable[[RankingRow], float]:
            return lambda row: -sort_value(rules, row.tasks.get(name))

        self._rules = rules
        self._keys: dict[str, Callable[[RankingRow], Any]] = {
            "score": lambda row: -sort_value(rules, row.score),
            "name": lambda row: row.name.casefold(),
            "submitted": lambda row: -row.submitted.timestamp(),
            **{f"task{number}": by_task(task.name) for number, task in enumerate(rules.tasks)},
        }
        self.column = sort.removeprefix("-") if sort.removeprefix("-") in self._keys else "score"
        self._reversed = sort == f"-{self.column}"

    def sorted(self, rows: Sequence[RankingRow]) -> list[RankingRow]:
        return sorted(rows, key=self._keys[self.column], reverse=self._reversed)

    def link(self, column: str) -> str:
        """Return the link that sorts by `column`, or reverses it if it is the current one.

        Its fragment makes a narrow screen scroll back to that column.
        """
        return f"?sort={'-' if column == self.column and not self._reversed else ''}{column}#{column}"

    @property
    def direction(self) -> str:
        """The current direction, as a value of `aria-sort`."""
        ascends = self.column == "name" or (self.column != "submitted" and not self._rules.higher_is_better)
        return "ascending" if ascends != self._reversed else "descending"
