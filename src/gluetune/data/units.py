"""Grouping rows for stratified sampling.

A unit is a set of rows that must stay on one side of a split. A stratum is a set of units with like labels.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from gluetune.data.duplicates import Hashes
from gluetune.tasks.task import Example, Task

_NUMBER_STRATA = 10


class Unit(NamedTuple):
    """Rows that must stay on the same side of a split, because they share a group or a text."""

    rows: list[int]
    #: The classes that occur in those rows.
    classes: tuple[str, ...]


def classes_of(task: Task, example: Example) -> tuple[str, ...]:
    """Return the classes that an example is labelled with. Regression and entity tasks have none."""
    if task.kind == "entity" or not isinstance(example.label, str | tuple):
        return ()
    return example.label if isinstance(example.label, tuple) else (example.label,)


def inseparable(
    task: Task, examples: Sequence[Example], rows: Iterable[int], near_copies: Hashes | None = None
) -> list[Unit]:
    """Group `rows` into units, joining those that share a group or a text, even through other rows.

    Rows with equal `near_copies`, which has a hash for each of `examples`, are joined too.
    """
    parent = {row: row for row in rows}

    def root(row: int) -> int:
        """Find the row that represents this row's unit (union-find with path halving)."""
        while parent[row] != row:
            parent[row] = parent[parent[row]]
            row = parent[row]
        return row

    first_with: dict[Hashable, int] = {}
    for row in parent:
        example = examples[row]
        text = tuple(" ".join(example.fields[name].casefold().split()) for name in task.fields)
        for shared in (text, example.group, None if near_copies is None else int(near_copies[row])):
            if shared is not None:
                parent[root(row)] = root(first_with.setdefault(shared, row))

    members: dict[int, list[int]] = {}
    for row in parent:
        members.setdefault(root(row), []).append(row)
    return [
        Unit(rows, tuple(dict.fromkeys(name for row in rows for name in classes_of(task, examples[row]))))
        for rows in members.values()
    ]


def count_by_class(units: Iterable[Unit]) -> Counter[str]:
    """Count, for each class, the units in which it occurs."""
    return Counter(name for unit in units for name in unit.classes)


def shuffled_strata(
    task: Task, examples: Sequence[Example], units: Sequence[Unit], rng: np.random.Generator
) -> list[list[Unit]]:
    """Group units by their rarest class or the decile of their regression label, and shuffle each group."""
    shuffled = [units[position] for position in rng.permutation(len(units)).tolist()]
    if task.kind == "number":
        shuffled.sort(key=lambda unit: _mean_label(examples, unit))
        deciles = np.array_split(np.arange(len(shuffled)), min(_NUMBER_STRATA, max(1, len(shuffled) // 2)))
        return [[shuffled[position] for position in rng.permutation(decile)] for decile in deciles]

    counts = count_by_class(units)
    strata: dict[str | None, list[Unit]] = {}
    for unit in shuffled:
        strata.setdefault(min(unit.classes, key=counts.__getitem__, default=None), []).append(unit)
    return sorted(strata.values(), key=len)


def _mean_label(examples: Sequence[Example], unit: Unit) -> float:
    labels = [examples[row].label for row in unit.rows]
    return sum(label for label in labels if isinstance(label, int | float)) / len(labels)


def sentences_and_phrases(texts: Sequence[str]) -> dict[int, list[int]]:
    """Map each row that no longer row contains to the rows that it contains, itself included.

    Containment is of whole words, whatever their case. The work grows with the number of rows, and with
    the square of a sentence's length.
    """
    rows_by_text = defaultdict(list)
    for row, text in enumerate(texts):
        rows_by_text[" ".join(text.casefold().split())].append(row)

    sentences: dict[int, list[int]] = {}
    contained: set[str] = set()
    # Longest first, so that a phrase is known as one before its own turn comes.
    for text in sorted(rows_by_text, key=len, reverse=True):
        if text not in contained:
            phrases = rows_by_text.keys() & _word_ngrams(text)
            contained |= phrases
            rows = sorted(row for phrase in phrases for row in rows_by_text[phrase])
            sentences.update(dict.fromkeys(rows_by_text[text], rows))
    return dict(sorted(sentences.items()))


def _word_ngrams(text: str) -> Iterator[str]:
    """Yield every sequence of consecutive words in `text`."""
    edges = [0, *accumulate(len(word) + 1 for word in text.split(" "))]
    return (text[start : end - 1] for first, start in enumerate(edges) for end in edges[first + 1 :])
