"""Cutting a stream of rows into windows that are small enough to hold and to tokenize at once."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from gluetune.tasks.task import Example

_Item = TypeVar("_Item")

_MOST_ROWS, _MOST_CHARACTERS = 4096, 2**20


def bounded_batches(
    items: Iterable[_Item], characters: Callable[[_Item], int], *, scale: int = 1
) -> Iterator[list[_Item]]:
    """Yield consecutive lists of `items`. Each ends once it has 4,096 items or about a million characters.

    `scale` multiplies both limits.
    """
    batch: list[_Item] = []
    size = 0
    for item in items:
        batch.append(item)
        size += characters(item)
        if len(batch) == scale * _MOST_ROWS or size >= scale * _MOST_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def windows(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """Group examples into consecutive lists that are small enough to tokenize at once."""
    return bounded_batches(examples, characters_read)


def characters_read(example: Example) -> int:
    """Return the length of a row's texts, which a model reads once for each of its choices."""
    return sum(map(len, example.fields.values())) * max(1, len(example.choices))
