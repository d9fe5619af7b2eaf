"""`--where`: choosing rows by their columns."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from gluetune.analysis.grouping import grouped
from gluetune.analysis.published.entries import Entry
from gluetune.data.tables.cells import as_number, as_text
from gluetune.errors import UsageError, unknown
from gluetune.messages import Notice

Where = str | Sequence[str] | Mapping[str, Any]

#: These come from the other rows in the table, so they exist only once the rows are chosen.
_DERIVED = {"kind", "interval", "ranks", "comparable", "gap", "verdict", "differences", "run"}
_COLUMNS = [name for name in Entry.model_fields if name not in _DERIVED]
_NUMBERS = ("epsilon", "year", "score")
_OTHER_NAMES = {"ε": "epsilon", "eps": "epsilon", "model": "backbone", "value": "score"}
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_BLANK, _ANY = ("", "none"), "*"


@dataclass(frozen=True)
class Condition:
    column: str
    sign: str
    value: str

    def holds(self, entry: Entry) -> bool:
        cell = getattr(entry, self.column)
        if self.sign in _ORDERS:
            limit = as_number(self.value)
            return cell is not None and limit is not None and _ORDERS[self.sign](cell, limit)
        return self.equals(cell) == (self.sign == "=")

    def equals(self, cell: Any) -> bool:
        if cell is None:
            return self.value.casefold() in _BLANK
        if self.column in _NUMBERS and self.value != _ANY:
            return bool(cell == as_number(self.value))
        value = self.value.rpartition("/")[2] if self.column == "backbone" else self.value
        pattern = ".*".join(map(re.escape, re.split(r"\*+", plain(value))))
        return re.fullmatch(pattern, plain(str(cell))) is not None


def plain(name: str) -> str:
    """The boards spell one model as RoBERTa-Large, RoBERTa-large and Roberta Large."""
    return re.sub(r"[\s_-]+", "", name.casefold())


def parse_conditions(where: Where) -> list[Condition]:
    if isinstance(where, Mapping):
        where = [
            f"{key}={as_text(value)}"
            for key, values in where.items()
            for value in (values if isinstance(values, list | tuple | set) else [values])
        ]
    return [_condition(text) for text in ([where] if isinstance(where, str) else where)]


def matching(entries: Iterable[Entry], conditions: Iterable[Condition]) -> list[Entry]:
    """Every condition must hold, except that several `=` on one column are alternatives."""
    groups = grouped(conditions, lambda each: each.column if each.sign == "=" else each)
    return [
        entry
        for entry in entries
        if all(any(condition.holds(entry) for condition in group) for group in groups.values())
    ]


def unmatched(entries: Sequence[Entry], conditions: Iterable[Condition]) -> list[Notice]:
    """A value that no row has is probably misspelt."""
    notices = []
    for condition in conditions:
        if condition.sign not in _ORDERS and not any(
            condition.equals(getattr(entry, condition.column)) for entry in entries
        ):
            cells = {as_text(getattr(entry, condition.column)) for entry in entries} - {""}
            spellings = {plain(cell): cell for cell in sorted(cells)}
            nearest = [spellings[each] for each in get_close_matches(plain(condition.value), spellings, 4, 0)]
            hint = f" The nearest are: {'; '.join(nearest)}." if nearest else ""
            notices.append(
                Notice("no_match", f"No row has the {condition.column} {condition.value!r}.{hint}")
            )
    return notices


def _condition(text: str) -> Condition:
    if not (parts := re.fullmatch(r"([^=!<>]+)(==?|!=|<=?|>=?)(.*)", text, re.DOTALL)):
        raise UsageError(
            "bad_option", f"--where {text} is not a condition. Write KEY=VALUE, as in backbone=roberta-base."
        )
    key, sign, value = (part.strip() for part in parts.groups())
    column = key.casefold().replace("-", "_")
    column = _OTHER_NAMES.get(column, column)
    if column not in _COLUMNS:
        error = unknown("column", key, _COLUMNS)
        raise UsageError(error.code, f"--where {text}: {error} The columns are: {', '.join(_COLUMNS)}.")
    if sign in _ORDERS and column not in _NUMBERS:
        raise UsageError("bad_option", f"--where {text}: {sign} is for {', '.join(_NUMBERS)}. Use = or !=.")
    needs_number = sign in _ORDERS or (column in _NUMBERS and value.casefold() not in (*_BLANK, _ANY))
    if needs_number and as_number(value) is None:
        raise UsageError("bad_option", f"--where {text}: {column} is a number, and {value!r} is not.")
    return Condition(column, sign.replace("==", "="), value)
