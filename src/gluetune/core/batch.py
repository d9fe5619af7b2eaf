"""Examples as tokens. A batch is always flat: padding is a backbone's private business."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gluetune.tasks.task import Example

Indices = NDArray[np.int64]


class TokenSequence(NamedTuple):
    """One sequence of tokens."""

    ids: Sequence[int]
    types: Sequence[int] = ()
    #: The positions that the readout looks at. With none, it gets a summary of the line.
    read: Sequence[int] = ()
    #: Tokens that come first, and that other lines begin with too. Only a packed decoder takes them.
    prefix: tuple[int, ...] = ()
    #: The positions that the model is told, where they are not 0, 1, 2… Only a packed model takes them.
    positions: Sequence[int] = ()

    def spelled_out(self) -> "TokenSequence":
        if not self.prefix:
            return self
        types = [*[0] * len(self.prefix), *self.types] if self.types else ()
        return TokenSequence(
            [*self.prefix, *self.ids], types, [len(self.prefix) + place for place in self.read]
        )


class Pick(NamedTuple):
    """One share of an answer's score: `weight` times the value at a `row` and `column` of the outputs."""

    answer: int
    row: int
    column: int
    weight: float = 1.0


class Encoded(NamedTuple):
    """One example, ready to join any batch. The rows of `picks` count from its own first output."""

    example: Example
    source: Sequence[TokenSequence]
    target: Sequence[TokenSequence] = ()
    picks: Sequence[Pick] = ()
    cut: bool = False

    @property
    def tokens(self) -> int:
        return sum([len(line.ids) for line in (*self.source, *self.target)])

    @property
    def kinship(self) -> object:
        """Rows share a batch only if this is equal."""
        return self.example.task, [line.prefix for line in self.source[:1]]

    @property
    def outputs(self) -> int:
        return sum(len(line.read) or 1 for line in self.target or self.source)


@dataclass(frozen=True)
class Tokens:
    """S lines of T tokens in all, end to end. They stay on the host, where indexing costs no device sync."""

    ids: Indices  # [T]
    types: Indices  # [T]
    lengths: Indices  # [S]
    example: Indices  # [S], the example that each line belongs to
    read: Indices  # into T
    position_ids: Indices  # [T]
    #: How many of each line's first tokens are placeholders for a soft prompt.
    num_virtual_tokens: int = 0
    #: What every line continues. It is no part of the T tokens.
    prefix: tuple[int, ...] = ()

    @classmethod
    def join(
        cls, lines_by_example: Sequence[Sequence[TokenSequence]], num_virtual_tokens: int = 0
    ) -> "Tokens":
        ids: list[int] = []
        types: list[int] = []
        read: list[int] = []
        told: list[int] = []
        lines = list(chain.from_iterable(lines_by_example))
        if len({line.prefix for line in lines}) > 1:
            lines = [line.spelled_out() for line in lines]
        for line in lines:
            ids += [0] * num_virtual_tokens
            types += [0] * num_virtual_tokens
            read += [len(ids) + position for position in line.read]
            ids += line.ids
            told += range(num_virtual_tokens + len(line.ids) * (not line.positions))
            told += [num_virtual_tokens + position for position in line.positions]
            types += line.types or [0] * len(line.ids)
        lengths = [num_virtual_tokens + len(line.ids) for line in lines]
        example = [index for index, own in enumerate(lines_by_example) for _ in own]
        columns = {
            "ids": ids,
            "types": types,
            "lengths": lengths,
            "example": example,
            "read": read,
            "position_ids": told,
        }
        arrays = {name: np.array(own, dtype=np.int64) for name, own in columns.items()}
        return cls(**arrays, num_virtual_tokens=num_virtual_tokens, prefix=lines[0].prefix if lines else ())

    @cached_property
    def starts(self) -> Indices:
        """[S], where each line begins."""
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def line(self) -> Indices:
        """[T], the line that each token belongs to."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @cached_property
    def example_index(self) -> Indices:
        """[T], the example that each token belongs to."""
        return self.example[self.line]

    @cached_property
    def pair_example_index(self) -> Indices:
        """The example of each pair of tokens that share a line."""
        return np.repeat(self.example, self.lengths**2)

    @cached_property
    def positions(self) -> Indices:
        """[T], each token's place in its line."""
        return np.arange(len(self.ids)) - self.starts[self.line]


@dataclass(frozen=True)
class Batch:
    """E examples of one task."""

    task: str
    examples: Sequence[Example]
    source: Tokens
    #: The decoder's lines, in an encoder-decoder.
    target: Tokens | None
    #: The example that each row of the backbone's outputs belongs to.
    output_example_index: Indices
    #: What the readout wants beside the tokens, on the model's device.
    columns: Mapping[str, Tensor]

    def __len__(self) -> int:
        return len(self.examples)

    def by_example(self, values: Tensor, example_index: Indices, reduction: str = "mean") -> Tensor:
        """[E], from one value for each of `example_index`."""
        index = on(values.device, example_index)
        return values.new_zeros(len(self)).scatter_reduce(0, index, values, reduction, include_self=False)

    @property
    def labelled(self) -> bool:
        return "gold" in self.columns


def chunks(
    rows: Sequence[Encoded], most_rows: int | None, most_tokens: float, num_virtual_tokens: int = 0
) -> Iterator[Sequence[Encoded]]:
    """Consecutive runs of kindred `rows` within both limits. A row past the token limit goes alone."""
    start = tokens = 0
    for index, row in enumerate(rows):
        size = row.tokens + num_virtual_tokens * len(row.source)
        full = index - start == most_rows or tokens + size > most_tokens
        if index > start and (full or row.kinship != rows[start].kinship):
            yield rows[start:index]
            start, tokens = index, 0
        tokens += size
    if rows:
        yield rows[start:]


def on(device: torch.device, array: NDArray[np.generic]) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array)).to(device, non_blocking=device.type == "cuda")
