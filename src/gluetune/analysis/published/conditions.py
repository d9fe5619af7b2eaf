"""Parses and applies the conditions of `--where`, which filter rows by their columns."""

import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from gluetune.analysis.grouping import grouped
from gluetune.analysis.published.rows import ResultRow
from gluetune.data.tables.cells import as_number, as_text
from gluetune.errors import UsageError, unknown
from gluetune.messages import Notice
from gluetune.tasks.matching import normalise_name

Where = str | Sequence[str] | Mapping[str, Any]

#: These come from the other rows in the table, so they exist only once the rows are chosen.
_DERIVED = {"kind", "interval", "ranks", "comparable", "gap", "verdict", "differences", "run"}
_OF_RERUN = {f"reproduced_{key}": key for key in ("score", "gap", "minutes", "departures")}
_COLUMNS = [*(name for name in ResultRow.model_fields if name not in _DERIVED), *_OF_RERUN]
_NUMBERS = ("epsilon", "year", "score", "reproduced_score", "reproduced_gap", "reproduced_minutes")
_COLUMN_ALIASES = {"ε": "epsilon", "eps": "epsilon", "model": "backbone", "value": "score"}
_INEQUALITIES = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_BLANK, _ANY = ("", "none"), "*"


@dataclass(frozen=True)
class Condition:
    """One filter on a column, such as `epsilon<=3`."""

    column: str
    op: str
    value: str

    def cell(self, row: ResultRow) -> Any:
        """Return the row's value in the condition's column, or None if it is empty."""
        if self.column not in _OF_RERUN:
            return getattr(row, self.column)
        value = row.reproduced and getattr(row.reproduced, _OF_RERUN[self.column])
        return (" ".join(value) or None) if isinstance(value, list) else value

    def holds(self, row: ResultRow) -> bool:
        """Return whether a row meets the condition."""
        cell = self.cell(row)
        if self.op in _INEQUALITIES:
            limit = as_number(self.value)
            return cell is not None and limit is not None and _INEQUALITIES[self.op](cell, limit)
        return self.equals(cell) == (self.op == "=")

    def equals(self, cell: Any) -> bool:
        """Return whether a cell equals the value, ignoring case and separators. A `*` matches any text."""
        if cell is None:
            return self.value.casefold() in _BLANK
        if self.column in _NUMBERS and self.value != _ANY:
            return bool(cell == as_number(self.value))
        value = self.value.rpartition("/")[2] if self.column == "backbone" else self.value
        pattern = ".*".join(map(re.escape, re.split(r"\*+", normalise_name(value))))
        return re.fullmatch(pattern, normalise_name(str(cell))) is not None


def parse_conditions(where: Where) -> list[Condition]:
    """Parse one condition, a list of them, or a mapping from columns to their wanted values."""
    if isinstance(where, Mapping):
        where = [
            f"{key}={as_text(value)}"
            for key, values in where.items()
            for value in (values if isinstance(values, list | tuple | set) else [values])
        ]
    return [_parse_condition(text) for text in ([where] if isinstance(where, str) else where)]


def matching(rows: Iterable[ResultRow], conditions: Iterable[Condition]) -> list[ResultRow]:
    """Return the rows that meet every condition. Several `=` on one column are alternatives."""
    groups = grouped(conditions, lambda each: each.column if each.op == "=" else each)
    return [row for row in rows if all(any(each.holds(row) for each in group) for group in groups.values())]


def unmatched(rows: Sequence[ResultRow], conditions: Iterable[Condition]) -> Iterator[Notice]:
    """Warn of each value that no row has, which is probably misspelt, and name the nearest ones."""
    for condition in conditions:
        cells = [condition.cell(row) for row in rows]
        if condition.op in _INEQUALITIES or any(map(condition.equals, cells)):
            continue
        spellings = {normalise_name(text): text for text in sorted(map(as_text, cells)) if text}
        nearest = get_close_matches(normalise_name(condition.value), spellings, n=4, cutoff=0)
        hint = f" The nearest are: {'; '.join(spellings[name] for name in nearest)}." if nearest else ""
        yield Notice("no_match", f"No row has the {condition.column} {condition.value!r}.{hint}")


def _parse_condition(text: str) -> Condition:
    """Parse text such as `epsilon<=3`, and refuse an unknown column or a value that does not suit it."""
    if not (parts := re.fullmatch(r"([^=!<>]+)(==?|!=|<=?|>=?)(.*)", text, re.DOTALL)):
        raise UsageError(
            "bad_option", f"--where {text} is not a condition. Write KEY=VALUE, as in backbone=roberta-base."
        )
    key, op, value = (part.strip() for part in parts.groups())
    column = key.casefold().replace("-", "_")
    column = _COLUMN_ALIASES.get(column, column)
    if column not in _COLUMNS:
        error = unknown("column", key, _COLUMNS)
        raise UsageError(error.code, f"--where {text}: {error} The columns are: {', '.join(_COLUMNS)}.")
    if op in _INEQUALITIES and column not in _NUMBERS:
        raise UsageError("bad_option", f"--where {text}: {op} is for {', '.join(_NUMBERS)}. Use = or !=.")
    needs_number = op in _INEQUALITIES or (column in _NUMBERS and value.casefold() not in (*_BLANK, _ANY))
    if needs_number and as_number(value) is None:
        raise UsageError("bad_option", f"--where {text}: {column} is a number, and {value!r} is not.")
    return Condition(column, op.replace("==", "="), value)
