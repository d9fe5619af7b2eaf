"""What kind of answer a label column holds, judged by its values and never by how the file typed them.

A few odd cells never decide the kind. They are refused, with their row and `--kind`.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from gluetune.data.tables import missing, names
from gluetune.data.tables.cells import as_number
from gluetune.data.tables.options import TableOptions
from gluetune.data.tables.values import Value
from gluetune.data.tables.vectors import might_be_vectors, positions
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
#: Names joined in a smaller share of the rows are taken for slips of the hand.
_LEAST_JOINED_SHARE = 0.05
_WITH_UNIT = re.compile(r"-?[$€£] ?-?[\d.,]+|-?[\d.,]+ ?[%$€£]|-?[\d.,]+ [^\W\d]{1,3}")


def chosen_kind(options: TableOptions) -> Kind | None:
    if (option := options.get("kind")) is None:
        return None
    for kind in KINDS:
        if kind == option:
            return kind
    raise unknown("kind", option, KINDS)


def split_labels(text: str, delimiter: str) -> tuple[str, ...]:
    return tuple(name for part in text.split(delimiter) if (name := part.strip()))


def find_delimiter(values: Iterable[Value], classes: Iterable[str] = ()) -> str:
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
    name: str
    #: How many rows have each value.
    counts: Counter[Value]
    #: Says where a value first occurs.
    place: Callable[[Value], str]

    def kind(self, *, vectors: bool) -> Kind:
        if vectors:
            return self._kind_of_marks([value for value in self.counts if sum(positions(value) or []) != 1])
        if any(value.marked for value in self.counts):
            return self._kind_of_marks([value for value in self.counts if not value.single])
        if might_be_vectors(self.counts):
            other: Kind = "number" if "," in next(iter(self.counts)).text else "class"
            raise self._unclear(self.counts, "vectors of 0 and 1", "multilabel", other)
        if any(value.items is not None for value in self.counts):
            return self._kind_of_lists()
        numbers = self._numbers()
        if self._joins_numbers() if numbers and find_delimiter(self.counts) == "," else self._joins_names():
            return "multilabel"
        if numbers:
            return self._kind_of_numbers(numbers)
        return "number" if self._are_measurements() else "class"

    def _kind_of_marks(self, odd: list[Value]) -> Kind:
        """`odd` holds the vectors or objects that do not mark exactly one class."""
        if odd:
            self._refuse_exceptions(odd, "no class or several", "multilabel")
        return "multilabel" if odd else "class"

    def _kind_of_lists(self) -> Kind:
        if several := [value for value in self.counts if value.items and not value.single]:
            repeating = [value for value in several if len(set(value.items or ())) < len(value.items or ())]
            if 2 * self._rows(repeating) > self._rows(several) > 1:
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

    def _numbers(self) -> dict[Value, float]:
        """Return the values that are numbers, if nearly all are."""
        present = [
            each for each in self.counts if each.single and each.single.casefold() not in missing.MARKS
        ]
        numbers = {each: number for each in present if (number := as_number(each.single or "")) is not None}
        listed = [each for each in present if re.fullmatch(r"\d+(,\d{1,2}){2,}", each.text)]
        enough = self._rows([*numbers, *listed]) >= _MOSTLY * self._rows(present)
        return numbers | dict.fromkeys(listed, 0.0) if enough else {}

    def _joins_numbers(self) -> bool:
        """`1,2,3` is a list. `3,10` beside `3` and `10` may be one, but halves alone are ratings."""
        texts = {value.text: value for value in self.counts}
        lists = {value: text.split(",") for text, value in texts.items() if re.fullmatch(r"\d+(,\d+)+", text)}
        if any(len(parts) > 2 and as_number(value.text) is None for value, parts in lists.items()):
            self._refuse_exceptions(list(lists), "several labels", "multilabel", _LEAST_JOINED_SHARE)
            return True
        pairs = [parts for parts in lists.values() if len(parts) == 2]
        apart = sum(first != second and texts.keys() >= {first, second} for first, second in pairs)
        if 2 * apart > len(pairs) and any(second not in ("0", "5") for _, second in pairs):
            raise self._unclear(lists, "lists of labels", "multilabel", "number")
        return False

    def _joins_names(self) -> bool:
        """`billing; refund` is two labels if its parts occur in other company, and else one class."""
        delimiter = find_delimiter(self.counts)
        parts = {value: split_labels(value.text, delimiter) for value in self.counts}
        lists = {value: each for value, each in parts.items() if len(each) > 1}
        first, later = (
            {each[0] for each in lists.values()},
            {part for each in lists.values() for part in each[1:]},
        )
        loose = {value.text for value in self.counts} | (first & later)
        joined = [value for value, each in lists.items() if not loose.isdisjoint(each)]
        if not joined or 2 * len(joined) < len(lists):
            return False
        if delimiter == " ":
            if len(joined) == 1:  # `Science Fiction` is a class beside `Science` and `Fiction`.
                return False
            raise self._unclear(joined, "lists of labels", "multilabel", "class")
        if delimiter == ",":
            # In `Fees, interest, or other charges` beside `Fees`, some part has no life of its own.
            company = Counter(part for each in parts.values() for part in set(each))
            free = [value for value in joined if all(company[part] > 1 for part in lists[value])]
            if not free and all(self.counts[value] > 1 for value in joined):
                return False
            if 2 * self._rows(free) < self._rows(lists):
                raise self._unclear(joined, "lists of labels", "multilabel", "class")
        self._refuse_exceptions(list(lists), "several labels", "multilabel", _LEAST_JOINED_SHARE)
        return True

    def _kind_of_numbers(self, numbers: dict[Value, float]) -> Kind:
        column, distinct = names.column_key(self.name), set(numbers.values())
        few, mostly_differ = len(distinct) <= _MOST_NUMBERED_CLASSES, 2 * len(distinct) > self.counts.total()
        fractions = [value for value, number in numbers.items() if not number.is_integer()]
        if self._rows([value for value in numbers if re.match(r"0\d", value.single or "")]) > 1:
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
        """`4.5 kg` or `12%`, nearly all different: better refused as numbers than learned as classes."""
        with_units = sum(bool(_WITH_UNIT.fullmatch(value.text)) for value in self.counts)
        return with_units > max(_MOST_NUMBERED_CLASSES, self.counts.total() / 2)

    def _rows(self, values: Iterable[Value]) -> int:
        return sum(self.counts[value] for value in values)

    def _refuse_exceptions(self, odd: Sequence[Value], what: str, kind: Kind, least_share: float = 0) -> None:
        """Refuse to let the `odd` values make the task one of `kind`, if they are too few."""
        rows, total = self._rows(odd), self.counts.total()
        if (rows == 1 and total >= _ROWS_FOR_A_RULE) or rows < least_share * total:
            also = ", or --kind class to take each cell for one class" if odd[0].items is None else ""
            raise UsageError(
                "ambiguous_kind",
                f"{self.place(odd[0])} has {what} ({odd[0].text[:80]!r}), which only {rows:,} of the "
                f"{total:,} rows do. Correct it, or leave it out with {missing.skip_option(odd[0].text)}. "
                f"If it is meant, give --kind {kind}{also}.",
            )

    def _unclear(self, values: Iterable[Value], what: str, kind: Kind, other: Kind) -> UsageError:
        longest = sorted(values, key=lambda value: -len(value.text))[:3]
        shown = ", ".join(repr(value.text[:80]) for value in longest)
        return UsageError(
            "ambiguous_kind",
            f"{self.place(longest[0])}: {self.name!r} has values such as {shown}. If they are {what}, give "
            f"--kind {kind}, and otherwise --kind {other}.",
        )
