"""Sorting the ranking by a column. The column heads are links, so it needs no script."""

from collections.abc import Callable, Sequence
from typing import Any

from gluetune.board.ranking import goodness
from gluetune.board.views import Row, Rules


class Order:
    """`sort` is a column, with `-` before it to reverse its usual order: best, newest or A first."""

    def __init__(self, rules: Rules, sort: str) -> None:
        def by_task(name: str) -> Callable[[Row], float]:
            return lambda row: -goodness(rules, row.tasks.get(name))

        self._rules = rules
        self._keys: dict[str, Callable[[Row], Any]] = {
            "score": lambda row: -goodness(rules, row.score),
            "name": lambda row: row.name.casefold(),
            "submitted": lambda row: -row.submitted.timestamp(),
            **{f"task{number}": by_task(task.name) for number, task in enumerate(rules.tasks)},
        }
        self.column = sort.removeprefix("-") if sort.removeprefix("-") in self._keys else "score"
        self._reversed = sort == f"-{self.column}"

    def sorted(self, rows: Sequence[Row]) -> list[Row]:
        return sorted(rows, key=self._keys[self.column], reverse=self._reversed)

    def link(self, column: str) -> str:
        return f"?sort={'-' if column == self.column and not self._reversed else ''}{column}"

    @property
    def direction(self) -> str:
        ascends = self.column == "name" or (self.column != "submitted" and not self._rules.higher_is_better)
        return "ascending" if ascends != self._reversed else "descending"
