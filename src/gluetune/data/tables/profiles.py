"""Statistics of a table's columns, from which their roles are guessed."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from gluetune.data.tables import names
from gluetune.data.tables.cells import FALSE, TRUE, as_number, as_text
from gluetune.data.tables.table import Table

_SAMPLE_ROWS = 2000
_DATE_OR_ADDRESS = re.compile(r"\d+[-/.]\d+[-/.]\d+[\d\sT:.+Z-]*([AP]M)?|\w+://\S+|\S+@\S+")
# One word of letters and digits, such as `983XX`, `SKU-17` or a path, or a long number such as a ZIP code.
_CODE = re.compile(r"(?=\S*\d)(?=\S*[A-Za-z])(?![\d.+-]+[eE][+-]?\d+$)[!-~]+|\d{5,}")


@dataclass(frozen=True)
class ColumnProfile:
    """What one column looks like, judging by a sample of `rows` of its cells."""

    name: str
    #: The sampled cells that are not blank.
    values: list[str]
    rows: int
    holds_lists: bool

    @property
    def folded(self) -> str:
        """The column's name without letter case or punctuation."""
        return names.column_key(self.name)

    @cached_property
    def distinct(self) -> int:
        return len(set(self.values))

    @property
    def mostly_filled(self) -> bool:
        return 2 * len(self.values) >= self.rows

    @property
    def repeats(self) -> bool:
        """Whether the values occur at least twice on average, as class labels do."""
        return 2 * self.distinct <= len(self.values)

    @property
    def constant(self) -> bool:
        """Whether several cells are filled, and all with the same value."""
        return self.distinct == 1 and len(self.values) > 1

    @cached_property
    def numbers(self) -> list[float]:
        return [number for number in map(as_number, self.values) if number is not None]

    @property
    def numeric(self) -> bool:
        return len(self.numbers) == len(self.values)

    @property
    def flags(self) -> bool:
        """Whether every value means yes or no, as 0 and 1 do."""
        return {value.casefold() for value in self.values} <= TRUE | FALSE

    @property
    def uniform(self) -> bool:
        """Whether every row has the same value. A column of ticks and blanks is constant, but not uniform."""
        return self.constant and len(self.values) == self.rows

    @property
    def always_true(self) -> bool:
        return self.uniform and self.values[0].casefold() in TRUE

    @cached_property
    def codes(self) -> bool:
        """Whether most values look like codes, such as `SKU-17` or a ZIP code."""
        return 2 * sum(bool(_CODE.fullmatch(value)) for value in self.values) > len(self.values)

    @property
    def is_metadata(self) -> bool:
        """Whether the column holds ids, row numbers, dates or links, which are neither text nor labels."""
        return names.is_id(self.name) or self.counts_up or all(map(_DATE_OR_ADDRESS.fullmatch, self.values))

    @property
    def counts_up(self) -> bool:
        """Whether the values are whole numbers that keep rising, as row numbers do."""
        whole = [number for number in self.numbers if number.is_integer()]
        return 2 < len(whole) == len(self.values) and all(a < b for a, b in pairwise(whole))

    @property
    def textual(self) -> bool:
        """Whether the column holds words, as opposed to lists, numbers or metadata."""
        return bool(self.values) and not (self.holds_lists or self.numeric or self.is_metadata)

    @cached_property
    def has_phrases(self) -> bool:
        """Whether the values have at least three words on average."""
        return sum(len(value.split(maxsplit=100)) for value in self.values) >= 3 * len(self.values)

    @property
    def could_be_labels(self) -> bool:
        """Whether the values are anything but free text: they repeat, are lists, or are short."""
        return self.repeats or self.holds_lists or not self.has_phrases

    @property
    def length(self) -> float:
        """The mean length of the values, in characters."""
        return sum(map(len, self.values)) / max(len(self.values), 1)


def profile_columns(table: Table, taken: Iterable[str] = ()) -> list[ColumnProfile]:
    """Profile each column that is not among `taken`, from at most 2,000 evenly spaced rows."""
    sample = table.rows[:: -(-len(table) // _SAMPLE_ROWS)]  # Spread out, since files come sorted by label.
    excluded = set(taken)
    profiles = []
    for name, cells in zip(table.columns, zip(*sample, strict=True), strict=True):
        if name not in excluded:
            values = [text for cell in cells if (text := as_text(cell).strip())]
            lists = any(isinstance(cell, list | tuple | dict) for cell in cells)
            profiles.append(ColumnProfile(name, values, len(sample), lists))
    return profiles
