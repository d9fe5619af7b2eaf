"""Helpers for reading labelling tools' exports: walking the rows, and taking annotators' majority vote."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from statistics import median_low
from typing import Any, TypeVar

from gluetune.data.tables.cells import as_container, as_text, is_blank
from gluetune.data.tables.table import NoLabel, Table
from gluetune.errors import UsageError

T = TypeVar("T")
Row = Mapping[str, Any]

UNLABELLED = NoLabel()
DISPUTED = NoLabel("on whose label the annotators are tied")
REPEATED = NoLabel("that only added an annotation to another row")


def map_rows(table: Table, tool: str, function: Callable[[Row], T]) -> list[T]:
    """Apply `function` to each row's named cells, and refuse a row that lacks the shape that it expects."""
    results = []
    for index, cells in enumerate(table.rows):
        try:
            results.append(function(dict(zip(table.columns, cells, strict=True))))
        except (AttributeError, LookupError, TypeError, ValueError):
            raise UsageError(
                "bad_row",
                f"{table.place(index)} is not in the form of {tool}, as the other rows are. "
                "Correct or delete it.",
            ) from None
    return results


def parsed(cell: Any) -> Any:
    """Return the list or object that a cell holds or has printed in it, or else the cell itself."""
    return cell if (container := as_container(cell)) is None else container


def first_filled(table: Table, column: str) -> Any:
    """Return the first cell of the column that holds anything, or None if there is no such cell or column."""
    cells = table.cells(column) if column in table.columns else []
    return next((cell for cell in cells if not is_blank(cell) and cell not in ([], {})), None)


def consensus(answers: Iterable[Any]) -> Any:
    """Return the annotators' majority answer, the median if they gave numbers, or `NoLabel` for a tie.

    A list of labels counts as one answer, whatever its order.
    """
    given = [answer for answer in answers if not isinstance(answer, NoLabel) and not is_blank(answer)]
    if len(given) <= 1:
        return given[0] if given else UNLABELLED
    if all(isinstance(answer, float) for answer in given):
        return median_low(given)
    keys = [frozenset(map(as_text, answer if isinstance(answer, list) else [answer])) for answer in given]
    (commonest, votes), *others = Counter(keys).most_common(2)
    return DISPUTED if others and others[0][1] == votes else given[keys.index(commonest)]


def merged(keys: Sequence[Hashable], answers: Sequence[T], combine: Callable[[list[T]], Any]) -> list[Any]:
    """Combine the rows that annotate the same text, which are those with equal `keys`.

    Returns:
        For the first row with each key, `combine` of all their `answers`. For the others, `NoLabel`.
    """
    rows = defaultdict(list)
    for index, key in enumerate(keys):
        rows[key].append(index)
    labels: list[Any] = [REPEATED] * len(keys)
    for indices in rows.values():
        labels[indices[0]] = combine([answers[index] for index in indices])
    return labels


def blank_is_unlabelled(table: Table, column: str) -> list[Any]:
    """Read a label column in which a blank means "not annotated", even in a multi-label task."""
    return [UNLABELLED if is_blank(cell) else cell for cell in table.cells(column)]
