"""Inferring from a label column whether the task is classification, multi-label or regression.

A few odd cells never decide the kind. They are refused, with their row and a pointer to `--kind`.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from gluetune.data.tables import missing, names
from gluetune.data.tables.cells import as_number
from gluetune.data.tables.options import TableOptions
from gluetune.data.tables.values import LabelValue, as_vector, might_be_vectors
from gluetune.errors import UsageError, unknown
from gluetune.tasks.task import Kind

KINDS: tuple[Kind, ...] = ("class", "multilabel", "number")
_DELIMITERS = ";|,"
#: doccano joins labels by the first of these, and many data sets by the second. Names hold them too,
#: so they count only where most of the parts are also labels on their own.
_INSIDE_NAMES = "# "
_MOST_NUMBERED_CLASSES = 20
_MOSTLY = 0.9
#: From this many rows on, a single one is an exception.
_ROWS_FOR_A_RULE = 10
#: If a smaller fraction of the rows has several labels, those rows are taken for typing mistakes.
_LEAST_JOINED_FRACTION = 0.05
_WITH_UNIT = re.compile(r"-?[$€£] ?-?[\d.,]+|-?[\d.,]+ ?[%$€£]|-?[\d.,]+ [^\W\d]{1,3}")


def chosen_kind(options: TableOptions) -> Kind | None:
    """Return the value of `--kind`, or None if it was not given. Refuse an unknown kind."""
    if (option := options.get("kind")) is None:
        return None
    for kind in KINDS:
        if kind == option:
            return kind
    raise unknown("kind", option, KINDS)


def split_labels(text: str, delimiter: str) -> tuple[str, ...]:
    """Split a cell such as `billing; refund` into its trimmed labels."""
    return tuple(name for part in text.split(delimiter) if (name := part.strip()))


def find_delimiter(values: Iterable[LabelValue], classes: Iterable[str] = ()) -> str:
    """Return the mark that joins several labels in a cell. `classes` are names that are already known."""
    texts = [value.text for value in values if value.items is None]
    # A comma may be part of a label's name, so it counts only where there is no other mark.
    counts = {mark: sum(mark in text for text in texts) for mark in _DELIMITERS}
    if not any(counts.values()):
        alone = {*texts, *classes}
        for mark in _INSIDE_NAMES:
            joined = [parts for text in texts if len(parts := split_labels(text, mark)) > 1]
            if 2 * sum(map(alone.issuperset, joined)) > len(joined):
                return mark
    return max(_DELIMITERS, key=lambda mark: (counts[mark] > 0, mark != ",", counts[mark]))


@dataclass(frozen=True)
class LabelColumn:
    """A label column's distinct values and their counts, from which the task's kind is inferred."""

    name: str
    #: How many rows have each value.
    counts: Counter[LabelValue]
    #: Returns the file and row in which a value first occurs, for messages.
    place: Callable[[LabelValue], str]

    def kind(self, *, vectors: bool) -> Kind:
        """Infer the task's kind, and refuse if it is unclear. With `vectors`, labels are 0/1 vectors."""
        if vectors:
            return self._kind_of_marks([value for value in self.counts if sum(as_vector(value) or []) != 1])
        if any(value.marked for value in self.counts):
            return self._kind_of_marks([value for value in self.counts if not value.single])
        if might_be_vectors(self.counts):
            other: Kind = "number" if "," in next(iter(self.counts)).text else "class"
            raise self._unclear(self.counts, "vectors of 0 and 1", "multilabel", other)
        if any(value.items is not None for value in self.counts):
            return self._kind_of_lists()
        numbers = self._numbers()
        may_be_decimals = numbers and find_delimiter(self.counts) == ","
        if self._joins_numbers() if may_be_decimals else self._joins_names():
            return "multilabel"
        if numbers:
            return self._kind_of_numbers(numbers)
        return "number" if self._are_measurements() else "class"

    def _kind_of_marks(self, odd: list[LabelValue]) -> Kind:
        """Infer the kind of vector or object labels, of which `odd` do not mark exactly one class."""
        if odd:
            self._refuse_exceptions(odd, "no class or several", "multilabel")
        return "multilabel" if odd else "class"

    def _kind_of_lists(self) -> Kind:
        """Infer the kind of a column of lists, and refuse lists that look like per-token tags or votes."""
        if several := [value for value in self.counts if value.items and not value.single]:
            repeating = [value for value in several if len(set(value.items or ())) < len(value.items or ())]
            if 2 * self._count_rows(repeating) > self._count_rows(several) > 1:
                raise UsageError(
                    "ambiguous_kind",
                    f"{self.place(repeating[0])}: {repeating[0].text[:80]!r} repeats a name, as a tag for "
                    "each word or a vote from each annotator does. Name the column of the whole text's label "
                    "with --label. If every name in the list applies, give --kind multilabel.",
                )
            self._refuse_exceptions(several, "several labels", "multilabel")
            return "multilabel"
        if numbers := self._numbers():
            fractions = any(not number.is_integer() for number in numbers.values())
            if fractions and all(value.single for value in self.counts):
                return self._kind_of_numbers(numbers)
        # With only one name, an empty list is the other answer.
        answers = {value.single for value in self.counts}
        return "multilabel" if len(answers) == 2 and None in answers else "class"

    def _numbers(self) -> dict[LabelValue, float]:
        """Map each value that is a number to that number, if at least 90% of the rows have one."""
        singles = {value: value.single for value in self.counts if value.single}
        present = {value: text for value, text in singles.items() if text.casefold() not in missing.MARKS}
        numbers = {
            value: number for value, text in present.items() if (number := as_number(text)) is not None
        }
        listed = [value for value in present if re.fullmatch(r"\d+(,\d{1,2}){2,}", value.text)]
        enough = self._count_rows([*numbers, *listed]) >= _MOSTLY * self._count_rows(present)
        return numbers | dict.fromkeys(listed, 0.0) if enough else {}

    def _joins_numbers(self) -> bool:
        """Return whether commas between digits separate labels, as in `1,2,3`, instead of marking decimals.

        `3,10` beside `3` and `10` is refused as ambiguous. Values that only end in `,0` or `,5` are ratings.
        """
        texts = {value.text: value for value in self.counts}
        lists = {value: text.split(",") for text, value in texts.items() if re.fullmatch(r"\d+(,\d+)+", text)}
        if any(len(parts) > 2 and as_number(value.text) is None for value, parts in lists.items()):
            self._refuse_exceptions(list(lists), "several labels", "multilabel", _LEAST_JOINED_FRACTION)
            return True
        pairs = [parts for parts in lists.values() if len(parts) == 2]
        apart = sum(first != second and texts.keys() >= {first, second} for first, second in pairs)
        if 2 * apart > len(pairs) and any(second not in ("0", "5") for _, second in pairs):
            raise self._unclear(lists, "lists of labels", "multilabel", "number")
        return False

    def _joins_names(self) -> bool:
        """Return whether cells such as `billing; refund` list several labels, instead of naming one class.

        They do if their parts also occur alone or in other combinations.
        """
        delimiter = find_delimiter(self.counts)
        parts = {value: split_labels(value.text, delimiter) for value in self.counts}
        lists = {value: labels for value, labels in parts.items() if len(labels) > 1}
        first = {labels[0] for labels in lists.values()}
        later = {part for labels in lists.values() for part in labels[1:]}
        standalone = {value.text for value in self.counts} | (first & later)
        joined = [value for value, labels in lists.items() if not standalone.isdisjoint(labels)]
        if not joined or 2 * len(joined) < len(lists):
            return False
        if delimiter == " ":
            if len(joined) == 1:  # `Science Fiction` is a class beside `Science` and `Fiction`.
                return False
            raise self._unclear(joined, "lists of labels", "multilabel", "class")
        if delimiter == ",":
            # In `Fees, interest, or other charges` beside `Fees`, some parts occur nowhere else.
            occurrences = Counter(part for labels in parts.values() for part in set(labels))
            recombined = [value for value in joined if all(occurrences[part] > 1 for part in lists[value])]
            if not recombined and all(self.counts[value] > 1 for value in joined):
                return False
            if 2 * self._count_rows(recombined) < self._count_rows(lists):
                raise self._unclear(joined, "lists of labels", "multilabel", "class")
        self._refuse_exceptions(list(lists), "several labels", "multilabel", _LEAST_JOINED_FRACTION)
        return True

    def _kind_of_numbers(self, numbers: dict[LabelValue, float]) -> Kind:
        """Decide whether numbers are class ids or regression targets, by their values and column name."""
        column, distinct = names.column_key(self.name), set(numbers.values())
        few, mostly_differ = len(distinct) <= _MOST_NUMBERED_CLASSES, 2 * len(distinct) > self.counts.total()
        fractions = [value for value, number in numbers.items() if not number.is_integer()]
        if self._count_rows([value for value in numbers if re.match(r"0\d", value.single or "")]) > 1:
            return "class"
        if column.endswith((*names.CATEGORY, "code")):
            if few or not mostly_differ:
                return "class"
        elif fractions:
            if few:
                self._refuse_exceptions(fractions, "a fraction among whole numbers", "number")
            return "number"
        elif few:
            return "class"
        elif column in names.NUMBER or mostly_differ:
            return "number"
        elif column in names.CLASS:
            return "class"
        raise self._unclear(numbers, "names of classes", "class", "number")

    def _are_measurements(self) -> bool:
        """Return whether the labels are mostly distinct numbers with units, such as `4.5 kg` or `12%`.

        They count as regression, so that they are refused as bad numbers instead of being learned as classes.
        """
        with_units = sum(bool(_WITH_UNIT.fullmatch(value.text)) for value in self.counts)
        return with_units > max(_MOST_NUMBERED_CLASSES, self.counts.total() / 2)

    def _count_rows(self, values: Iterable[LabelValue]) -> int:
        return sum(self.counts[value] for value in values)

    def _refuse_exceptions(
        self, odd: Sequence[LabelValue], what: str, kind: Kind, least_fraction: float = 0
    ) -> None:
        """Refuse if the `odd` values that would make the task `kind` are rare enough to be mistakes."""
        rows, total = self._count_rows(odd), self.counts.total()
        if (rows == 1 and total >= _ROWS_FOR_A_RULE) or rows < least_fraction * total:
            also = ", or --kind class to take each cell for one class" if odd[0].items is None else ""
            raise UsageError(
                "ambiguous_kind",
                f"{self.place(odd[0])} has {what} ({odd[0].text[:80]!r}), which only {rows:,} of the "
                f"{total:,} rows do. Correct it, or leave it out with {missing.skip_option(odd[0].text)}. "
                f"If it is meant, give --kind {kind}{also}.",
            )

    def _unclear(self, values: Iterable[LabelValue], what: str, kind: Kind, other: Kind) -> UsageError:
        """Build the error for values that may be `what`, which means `kind`, or may mean the kind `other`."""
        longest = sorted(values, key=lambda value: -len(value.text))[:3]
        shown = ", ".join(repr(value.text[:80]) for value in longest)
        return UsageError(
            "ambiguous_kind",
            f"{self.place(longest[0])}: {self.name!r} has values such as {shown}. If they are {what}, give "
            f"--kind {kind}, and otherwise --kind {other}.",
        )
