"""What kind of answer a label column holds, judged by its values and never by how the file typed them."""

import re
from collections import Counter
from collections.abc import Iterable

from gluetune.data.tables import names
from gluetune.data.tables.cells import as_number
from gluetune.errors import UsageError
from gluetune.tasks.task import Kind

#: A label cell, trimmed: its text, or the items of a list. A blank one is "".
Raw = str | tuple[str, ...]

KINDS: tuple[Kind, ...] = ("class", "multilabel", "number")
#: Among numbers these mean a blank. Among names, `None` or `NA` may well be a class.
NOT_AVAILABLE = frozenset({"na", "n/a", "#n/a", "nan", "null", "none", "-", "?"})
_DELIMITERS = ";|,"
_MOST_NUMBERED_CLASSES = 20
_MOSTLY = 0.9
_WITH_UNIT = re.compile(r"-?[$€£] ?-?[\d.,]+|-?[\d.,]+ ?[%$€£]|-?[\d.,]+ [^\W\d]{1,3}")


def split_labels(value: Raw, delimiter: str) -> tuple[str, ...]:
    if isinstance(value, tuple):
        return value
    return tuple(name for part in value.split(delimiter) if (name := part.strip()))


def find_delimiter(values: Iterable[Raw]) -> str:
    texts = [value for value in values if isinstance(value, str)]
    # A comma may be part of a label's name, so it counts only where there is no other mark.
    counts = {mark: sum(mark in text for text in texts) for mark in _DELIMITERS}
    return max(_DELIMITERS, key=lambda mark: (counts[mark] > 0, mark != ",", counts[mark]))


def infer_kind(place: str, column: str, counts: Counter[Raw]) -> Kind:
    """`counts` says how many rows have each value, blanks aside."""
    if any(isinstance(value, tuple) for value in counts):
        return "multilabel"
    texts = {str(value): count for value, count in counts.items()}
    present = {text: count for text, count in texts.items() if text.casefold() not in NOT_AVAILABLE}
    numbers = {text: number for text in present if (number := as_number(text)) is not None}
    if any(re.fullmatch(r"\d+(,\d{1,2}){2,}", text) for text in present):
        return "multilabel"
    if _are_measurements(texts):
        return "number"
    if not numbers or sum(texts[text] for text in numbers) < _MOSTLY * sum(present.values()):
        return "multilabel" if _combines_names(set(texts)) else "class"

    def ambiguous(choices: str) -> UsageError:
        shown = ", ".join(map(repr, sorted(numbers, key=len)[-3:]))
        return UsageError("ambiguous_kind", f"{place}: {column!r} has values such as {shown}. Say {choices}.")

    if _might_list_numbered_labels(set(numbers)):
        raise ambiguous(
            "whether they are decimals or lists of labels with --kind number or --kind multilabel"
        )
    distinct = set(numbers.values())
    if not all(number.is_integer() for number in distinct):
        return "number"
    if len(distinct) <= _MOST_NUMBERED_CLASSES or any(re.match(r"0\d", text) for text in numbers):
        return "class"
    if names.fold(column) in names.NUMBER or 2 * len(distinct) > counts.total():
        return "number"
    if names.fold(column) in names.CLASS:
        return "class"
    raise ambiguous("whether they name classes or measure something with --kind class or --kind number")


def _are_measurements(texts: dict[str, int]) -> bool:
    """`4.5 kg` or `12%`, nearly all different: better refused as numbers than learned as classes."""
    with_units = sum(bool(_WITH_UNIT.fullmatch(text)) for text in texts)
    return with_units > max(_MOST_NUMBERED_CLASSES, sum(texts.values()) / 2)


def _combines_names(texts: set[str]) -> bool:
    """`billing, refund` is two labels if its parts occur in other company, and else is one class's name."""
    delimiter = find_delimiter(texts)
    lists = [parts for text in texts if len(parts := split_labels(text, delimiter)) > 1]
    first, later = {parts[0] for parts in lists}, {part for parts in lists for part in parts[1:]}
    loose = texts | (first & later)
    return bool(lists) and 2 * sum(not loose.isdisjoint(parts) for parts in lists) >= len(lists)


def _might_list_numbered_labels(texts: set[str]) -> bool:
    """`3,10` beside `3` and `10`. Halves alone are taken for ratings."""
    pairs = [text.split(",") for text in texts if re.fullmatch(r"\d+,\d+", text)]
    if all(second in ("0", "5") for _, second in pairs):
        return False
    return 2 * sum(first != second and texts >= {first, second} for first, second in pairs) > len(pairs)
