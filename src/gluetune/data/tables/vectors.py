"""Labels written as a vector of 0 and 1 with one position for each class (multi-hot or one-hot)."""

import re
from collections import Counter

from gluetune.data.tables.cells import as_number
from gluetune.data.tables.values import Value

_TRUTH = {"true": 1.0, "t": 1.0, "yes": 1.0, "false": 0.0, "f": 0.0, "no": 0.0}
#: `0,1` may be a decimal and `010` a class's code, so these are vectors only if the user says so.
_UNCLEAR = re.compile(r"[01],[01]|[01]{2,}")


def positions(value: Value) -> list[float] | None:
    """Return the numbers of `[0, 1, 0]`, `0 1 0`, `0;1;0` or `010`, or None if the cell has anything else."""
    if value.marked or value.nested:
        return None
    parts = value.items
    if parts is None:
        parts = tuple(value.text if re.fullmatch("[01]+", value.text) else re.split(r"[\s,;|]+", value.text))
    numbers = [_TRUTH.get(part.casefold(), as_number(part)) for part in parts]
    return None if None in numbers else [number for number in numbers if number is not None]


def vector_width(counts: Counter[Value], *, multilabel: bool) -> int:
    """Return the usual length of a column's vectors, or 0 if it has none.

    A list of class numbers never repeats a number, and soon has one above 1. Vectors of anything but
    0 and 1, such as probabilities, are found too, so that they can be refused.
    """
    numbers_too = multilabel and might_be_vectors(counts)
    widths, seen = Counter[int](), set()
    for value, rows in counts.items():
        if value.items is None and not numbers_too and as_number(value.text) is not None:
            continue
        numbers = positions(value) or []
        if len(numbers) > 1 and (len(set(numbers)) < len(numbers) or all(0 <= each <= 1 for each in numbers)):
            widths[len(numbers)] += rows
            seen.add(tuple(numbers))
    # Beside `[0]` and `[1]`, `[0, 1]` lists two classes.
    lists_classes = seen <= {(0, 1), (1, 0)} and any(len(positions(value) or []) == 1 for value in counts)
    return widths.most_common(1)[0][0] if 2 * widths.total() > counts.total() and not lists_classes else 0


def might_be_vectors(counts: Counter[Value]) -> bool:
    """Whether every cell is like `0,1` or like `010`, and they are not simply the classes 0 and 1."""
    if not all(value.items is None and _UNCLEAR.fullmatch(value.text) for value in counts):
        return False
    texts = {value.text for value in counts}
    return (
        len(set(map(len, texts))) == 1 and any(text[0] == "0" for text in texts) and texts != {"0,0", "1,0"}
    )
