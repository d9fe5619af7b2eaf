"""Tokenised examples, and batches of them.

A batch holds its sequences end to end with no padding, and each backbone pads or packs them as it needs.
Shapes use E for the number of examples, S for the sequences and T for the tokens.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gluetune.tasks.task import Example

Indices = NDArray[np.int64]


class TokenSequence(NamedTuple):
    """One sequence of token ids, with the positions whose outputs the readout needs.

    Attributes:
        types: The token type (segment) ids. Empty means all zero.
        read: The positions whose outputs are returned. If empty, the backbone returns one pooled output.
        prefix: Leading tokens that other sequences share, which a packed decoder reads once into a KV cache.
        positions: The position ids, if they are not 0, 1, 2 and so on. Only a packed model accepts them.
        branches: For tree attention in a packed decoder, each token's branch. A token sees branch 0, which
            is the prompt, and its own, so that several answers continue one copy of the prompt.
    """

    ids: Sequence[int]
    types: Sequence[int] = ()
    read: Sequence[int] = ()
    prefix: tuple[int, ...] = ()
    positions: Sequence[int] = ()
    branches: Sequence[int] = ()

    def without_prefix(self) -> "TokenSequence":
        """Return the same sequence with its shared prefix copied into `ids`."""
        if not self.prefix:
            return self
        shift = len(self.prefix)
        types, branches = ([*[0] * shift, *each] if each else () for each in (self.types, self.branches))
        read = [shift + position for position in self.read]
        positions = [*range(shift), *(shift + at for at in self.positions)] if self.positions else ()
        return TokenSequence([*self.prefix, *self.ids], types, read, (), positions, branches)


class Pick(NamedTuple):
    """One term of an answer's score: `weight` times the value at `row` and `column` of the outputs."""

    answer: int
    row: int
    column: int
    weight: float = 1.0


class Encoded(NamedTuple):
    """One tokenised example, ready to join a batch.

    Attributes:
        source: The input sequences. An example has several if it has choices or a long text in windows.
        target: The decoder's sequences, for an encoder-decoder.
        picks: How outputs add up to the answers' scores. Rows count from this example's first output.
        cut: Whether the text was truncated.
    """

    example: Example
    source: Sequence[TokenSequence]
    target: Sequence[TokenSequence] = ()
    picks: Sequence[Pick] = ()
    cut: bool = False

    @property
    def tokens(self) -> int:
        return sum([len(sequence.ids) for sequence in (*self.source, *self.target)])

    @property
    def batch_key(self) -> object:
        """The task and the shared prefix, which must be equal for all the examples of a batch."""
        return self.example.task, [sequence.prefix for sequence in self.source[:1]]

    @property
    def outputs(self) -> int:
        """The number of output rows that the backbone returns for this example."""
        return sum(len(sequence.read) or 1 for sequence in self.target or self.source)


@dataclass(frozen=True)
class Tokens:
    """The S sequences of a batch as flat arrays of T tokens. They stay on the host, to avoid device syncs.

    Attributes:
        ids: `[T]`, the token ids.
        types: `[T]`, the token type ids.
        lengths: `[S]`, the length of each sequence.
        example: `[S]`, the example that each sequence belongs to.
        read: The indices into T of the tokens whose outputs the readout needs.
        position_ids: `[T]`, the positions that the model is given.
        num_virtual_tokens: How many leading tokens of each sequence are placeholders for a soft prompt.
        prefix: The shared tokens that every sequence continues. They are not among the T tokens.
        branches: `[T]`, each token's branch for tree attention, or None if no sequence has any.
    """

    ids: Indices
    types: Indices
    lengths: Indices
    example: Indices
    read: Indices
    position_ids: Indices
    num_virtual_tokens: int = 0
    prefix: tuple[int, ...] = ()
    branches: Indices | None = None

    @classmethod
    def join(cls, by_example: Sequence[Sequence[TokenSequence]], num_virtual_tokens: int = 0) -> "Tokens":
        """Concatenate each example's sequences, with `num_virtual_tokens` placeholders before each."""
        sequences = list(chain.from_iterable(by_example))
        if len({sequence.prefix for sequence in sequences}) > 1:
            sequences = [sequence.without_prefix() for sequence in sequences]
        ids: list[int] = []
        types: list[int] = []
        read: list[int] = []
        position_ids: list[int] = []
        placeholders = [0] * num_virtual_tokens
        for sequence in sequences:
            read += [len(ids) + num_virtual_tokens + position for position in sequence.read]
            ids += [*placeholders, *sequence.ids]
            types += [*placeholders, *(sequence.types or [0] * len(sequence.ids))]
            if sequence.positions:
                position_ids += range(num_virtual_tokens)
                position_ids += [num_virtual_tokens + position for position in sequence.positions]
            else:
                position_ids += range(num_virtual_tokens + len(sequence.ids))
        lengths = [num_virtual_tokens + len(sequence.ids) for sequence in sequences]
        example = [index for index, members in enumerate(by_example) for _ in members]
        array = partial(np.array, dtype=np.int64)
        columns = array(ids), array(types), array(lengths), array(example), array(read), array(position_ids)
        branches = None
        if any(sequence.branches for sequence in sequences):
            branches = np.concatenate(
                [array([*placeholders, *(each.branches or [0] * len(each.ids))]) for each in sequences]
            )
        return cls(*columns, num_virtual_tokens, sequences[0].prefix if sequences else (), branches)

    @cached_property
    def layouts(self) -> dict[Hashable, Any]:
        """The index tensors that backbones have made from these tokens, which every pass then reuses."""
        return {}

    @cached_property
    def starts(self) -> Indices:
        """`[S]`, the index of each sequence's first token."""
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def sequence_index(self) -> Indices:
        """`[T]`, the sequence that each token belongs to."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @cached_property
    def example_index(self) -> Indices:
        """[T], the example that each token belongs to."""
        return self.example[self.sequence_index]

    @cached_property
    def pair_example_index(self) -> Indices:
        """`[pairs]`, the example of each query-key pair of tokens within a sequence."""
        return np.repeat(self.example, self.lengths**2)

    @cached_property
    def positions(self) -> Indices:
        """`[T]`, each token's offset from the start of its sequence."""
        return np.arange(len(self.ids)) - self.starts[self.sequence_index]


@dataclass(frozen=True)
class Batch:
    """A micro-batch of E tokenised examples of one task. `len(batch)` is E.

    Attributes:
        task: The task's name.
        examples: The E examples, with their text fields and labels.
        source: The input tokens, end to end with no padding.
        target: The decoder's tokens for an encoder-decoder, and otherwise None.
        output_example_index: `[outputs]`, the example that each row of the backbone's outputs belongs to.
        columns: Tensors for the readout, on the model's device. In a labelled batch, `columns["gold"]` holds
            the labels: `[E, answers]` booleans for classes, or `[E]` scaled values for a number.
    """

    task: str
    examples: Sequence[Example]
    source: Tokens
    target: Tokens | None
    output_example_index: Indices
    columns: Mapping[str, Tensor]

    def __len__(self) -> int:
        return len(self.examples)

    def by_example(self, values: Tensor, example_index: Indices, reduction: str = "mean") -> Tensor:
        """Reduce values of tokens or of outputs to one value for each example.

        Args:
            values: `[n]`.
            example_index: `[n]`, the example of each value, such as `batch.source.example_index`.
            reduction: One of those of `torch.scatter_reduce`, such as `mean` or `sum`.

        Returns:
            `[E]`, with 0 for an example that has no values.
        """
        index = on(values.device, example_index)
        return values.new_zeros(len(self)).scatter_reduce(0, index, values, reduction, include_self=False)

    @property
    def labelled(self) -> bool:
        """Whether `columns` holds the labels."""
        return "gold" in self.columns


def chunks(
    rows: Sequence[Encoded], max_rows: int | None, max_tokens: float, num_virtual_tokens: int = 0
) -> Iterator[Sequence[Encoded]]:
    """Split `rows`, in order, into micro-batches of at most `max_rows` rows and `max_tokens` tokens.

    A new micro-batch also starts where `batch_key` changes. A row that exceeds `max_tokens` goes alone.
    """
    start = tokens = 0
    for index, row in enumerate(rows):
        size = row.tokens + num_virtual_tokens * len(row.source)
        full = index - start == max_rows or tokens + size > max_tokens
        if index > start and (full or row.batch_key != rows[start].batch_key):
            yield rows[start:index]
            start, tokens = index, 0
        tokens += size
    if rows:
        yield rows[start:]


def on(device: torch.device, array: NDArray[np.generic]) -> Tensor:
    """Return a NumPy array as a tensor on `device`. A copy to CUDA does not block."""
    return torch.from_numpy(np.ascontiguousarray(array)).to(device, non_blocking=device.type == "cuda")
