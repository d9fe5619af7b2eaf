"""Dropout for a batch so small that, on a CPU, an operator costs more to call than to run.

Such a batch attends in one block, and draws the masks of all its native blocks at once. They are the masks
that each block and each group of similar length would have drawn in turn, so a seed trains alike either way.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gluetune.backbones.attention import Heads
from gluetune.backbones.dropout import ENTRIES_PER_DRAW, keep, random_bits
from gluetune.backbones.lengths import similar_lengths
from gluetune.core.batch import Indices, Tokens

# These bound the multiplications of a layer's attention scores, and the entries of its hidden states.
_MOST_MULTIPLICATIONS, _MOST_STATES = 2**20, 2**14


def is_small(tokens: Tokens, heads: Heads, device: torch.device) -> bool:
    width = heads.queries * heads.width
    multiplications = len(tokens.lengths) * int(tokens.lengths.max()) ** 2 * width
    fits = multiplications <= _MOST_MULTIPLICATIONS and len(tokens.ids) * width <= _MOST_STATES
    return fits and device.type == "cpu"


def drop_alike(blocks: Sequence[Any]) -> bool:
    """Return whether the `BertBlock`s all drop out at the same rates, which a plug-in may have changed."""
    return len(set(map(_probabilities, blocks))) == 1


def _probabilities(block: Any) -> tuple[float, ...]:
    attention, modules = block.attention, (block.attention_dropout, block.ffn_dropout)
    hidden = (module.p if module is not None and module.training else 0.0 for module in modules)
    return attention.dropout.p if attention.training else 0.0, *hidden


class BlockMasks(NamedTuple):
    """The factors of a block's three dropouts, or None where a mask has not been drawn."""

    attention: Tensor | None = None
    after_attention: Tensor | None = None
    after_ffn: Tensor | None = None


class PassMasks:
    """The dropout masks of one training pass over a small batch."""

    def __init__(self, blocks: Sequence[Any], tokens: Tokens, heads: Heads) -> None:
        """Prepare to draw for the `BertBlock`s in `blocks`, which must `drop_alike`."""
        self._blocks, self._tokens, self._heads = blocks, tokens, heads
        self._masks: dict[Any, BlockMasks] = {}

    def of(self, block: Any, x: Tensor) -> BlockMasks:
        """Return the masks of `block`, whose input is `x`. The first block draws them, also in its replay."""
        if block is self._blocks[0]:
            self._masks = dict(zip((each.attention for each in self._blocks), self._draw(x), strict=True))
        return self._masks[block.attention]

    def _draw(self, x: Tensor) -> list[BlockMasks]:
        probabilities, depth = _probabilities(self._blocks[0]), len(self._blocks)
        attention_draws, entries = _attention_entries(self._tokens.lengths, self._heads.queries)
        draws = attention_draws, _whole_draws(x.numel()), _whole_draws(x.numel())
        sizes = [size if probability else 0 for size, probability in zip(draws, probabilities, strict=True)]
        attention, *hidden = random_bits(depth * sum(sizes)).view(depth, sum(sizes)).split(sizes, 1)

        def factors(bits: Tensor, probability: float, shape: Sequence[int]) -> Sequence[Tensor]:
            kept, scale = keep(bits, probability)
            return kept.to(x.dtype).mul_(scale).view(depth, *shape).unbind()

        columns: list[Sequence[Tensor | None]] = [[None] * depth] * 3
        if probabilities[0]:
            bits = attention.gather(1, torch.from_numpy(entries.ravel()).expand(depth, -1))
            columns[0] = factors(bits, probabilities[0], entries.shape)
        for column, bits in enumerate(hidden, 1):
            if probabilities[column]:
                columns[column] = factors(bits[:, : x.numel()], probabilities[column], x.shape)
        return [BlockMasks(*masks) for masks in zip(*columns, strict=True)]


def _attention_entries(lengths: Indices, heads: int) -> tuple[int, Indices]:
    """Return how many random numbers the groups' attention takes, and which each entry of the block gets."""
    side, draws, blocks = lengths.max(), 0, []
    for group in similar_lengths(lengths, torch.device("cpu")):
        length = lengths[group].max()
        numbers = draws + np.arange(len(group) * heads * length**2).reshape(-1, length, length)
        blocks.append(np.zeros((len(numbers), side, side), np.int64))
        blocks[-1][:, :length, :length] = numbers
        draws += _whole_draws(numbers.size)
    return draws, np.concatenate(blocks)


def _whole_draws(count: int) -> int:
    return -(-count // ENTRIES_PER_DRAW) * ENTRIES_PER_DRAW
