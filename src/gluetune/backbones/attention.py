"""Attention over packed lines: each token attends within its own line only."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from gluetune.backbones.dropout import dropout as drop
from gluetune.backbones.lengths import grid, similar_lengths
from gluetune.core.batch import Tokens, on

PACKED_ATTENTION = "gluetune_packed"


class Packing:
    """How one pass's flat tokens spread into a few padded blocks for attention, and back."""

    def __init__(self, tokens: Tokens, device: torch.device) -> None:
        grids = [
            grid(tokens.starts[lines], tokens.lengths[lines])
            for lines in similar_lengths(tokens.lengths, device)
        ]
        cells = np.concatenate([cells.ravel() for cells, _ in grids])
        real_cells = np.flatnonzero(np.concatenate([real.ravel() for _, real in grids]))
        self._spread = on(device, cells)
        self._collect = on(device, real_cells[np.argsort(cells[real_cells])])
        self._real = [on(device, real) for _, real in grids]
        self._biases: dict[tuple[bool, int | None, torch.dtype], list[Tensor]] = {}

    def spread(self, x: Tensor) -> list[Tensor]:
        """`[1, heads, T, width]` to blocks of `[lines, heads, length, width]`."""
        blocks = x.squeeze(0).transpose(0, 1).index_select(0, self._spread)
        sizes = [real.numel() for real in self._real]
        return [
            block.unflatten(0, real.shape).transpose(1, 2)
            for block, real in zip(blocks.split(sizes), self._real, strict=True)
        ]

    def collect(self, blocks: list[Tensor]) -> Tensor:
        """Blocks of `[lines, heads, length, width]` to `[1, T, heads, width]`."""
        cells = [block.transpose(1, 2).flatten(0, 1) for block in blocks]
        return (cells[0] if len(cells) == 1 else torch.cat(cells)).index_select(0, self._collect)[None]

    def biases(self, causal: bool, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        """Per block, what to add to the scores. Layers of one type share it."""
        key = (causal, window, dtype)
        if key not in self._biases:
            self._biases[key] = [_bias(real, *key) for real in self._real]
        return self._biases[key]


def _bias(real: Tensor, causal: bool, window: int | None, dtype: torch.dtype) -> Tensor:
    allowed = real[:, None, None, :]
    if causal or window:
        positions = torch.arange(real.shape[1], device=real.device)
        behind = positions[:, None] - positions
        if causal:
            allowed = allowed & (behind >= 0)
        if window:
            allowed = allowed & (behind.abs() < window)
    # Finite, so that a padding query with nothing in its window yields no NaN.
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min / 2)


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout: float, scale: float) -> Tensor:
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    if dropout and query.device.type == "cpu":  # The fused CPU kernel has no dropout.
        scores = torch.add(bias, query @ key.mT, alpha=scale)
        return drop(scores.softmax(-1), dropout) @ value
    return nn.functional.scaled_dot_product_attention(query, key, value, bias, dropout, scale=scale)


def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    packing: Packing,  # Required: transformers builds no mask for us, so without it lines would mix.
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    biases = packing.biases(bool(module.is_causal), sliding_window, value.dtype)
    queries, keys, values = (packing.spread(x.to(value.dtype)) for x in (query, key, value))
    blocks = zip(queries, keys, values, biases, strict=True)
    return packing.collect([_attend(*block, dropout, scaling) for block in blocks]), None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)
