"""Attention over packed lines: each token attends within its own line only."""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from gluetune.backbones import flash
from gluetune.backbones.dropout import dropout as drop
from gluetune.backbones.lengths import grid, similar_lengths
from gluetune.core.batch import Tokens, on
from gluetune.core.forward import widened

PACKED_ATTENTION = "gluetune_packed"
#: The devices whose fused attention has no dropout. Given any, the CPU falls back on a slow path, and MPS
#: raises an error unless an input needs a gradient.
WITHOUT_FUSED_DROPOUT = ("cpu", "mps")
# Lines that continue a prefix attend to it in groups of about this many tokens.
_GROUP_TOKENS = 128

#: By attention layer, the keys and values of a prefix.
KVCache = dict[nn.Module, tuple[Tensor, Tensor]]
#: Changes the scores of all real pairs of tokens, `[pairs, heads]`.
ScoreEdit = Callable[[Tensor], Tensor]


class Layer(NamedTuple):
    module: Any
    scale: float
    dropout: float
    window: int | None
    edit: ScoreEdit | None = None


class Packing:
    """How one pass's flat tokens spread into a few padded blocks for attention, and back."""

    def __init__(self, tokens: Tokens, device: torch.device) -> None:
        self._lengths, self._groups = tokens.lengths, similar_lengths(tokens.lengths, device)
        grids = [grid(tokens.starts[lines], tokens.lengths[lines]) for lines in self._groups]
        cells = np.concatenate([cells.ravel() for cells, _ in grids])
        real_cells = np.flatnonzero(np.concatenate([real.ravel() for _, real in grids]))
        self._spread = on(device, cells)
        self._collect = on(device, real_cells[np.argsort(cells[real_cells])])
        self._real = [on(device, real) for _, real in grids]
        self._biases: dict[tuple[bool, int | None, torch.dtype], list[Tensor]] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Three of `[1, heads, T, width]` to `[1, T, heads, width]`."""
        causal = bool(layer.module.is_causal)
        if layer.edit is None and flash.accepts(value):
            return flash.attend(
                [query, key, value],
                self._bounds,
                int(self._lengths.max()),
                scale=layer.scale,
                dropout=layer.dropout,
                causal=causal,
                window=layer.window,
            )
        biases = self.biases(causal, layer.window, value.dtype)
        queries, keys, values = map(self.spread, (query, *_for_every_head(query, key, value)))
        if layer.edit is None:
            blocks = zip(queries, keys, values, biases, strict=True)
            return self.collect([_attend(*block, layer.dropout, layer.scale) for block in blocks])
        raw = [widened(own @ others.mT) * layer.scale for own, others in zip(queries, keys, strict=True)]
        edited = zip(self._edited(raw, layer.edit), biases, values, strict=True)
        return self.collect([drop((s + bias).softmax(-1), layer.dropout) @ v for s, bias, v in edited])

    def _edited(self, blocks: list[Tensor], edit: ScoreEdit) -> list[Tensor]:
        """Blocks of `[lines, heads, length, length]`, of which `edit` sees the real pairs."""
        by_pair = [block.movedim(1, -1) for block in blocks]
        cells = torch.cat([block.flatten(0, 2) for block in by_pair])
        cells = cells.index_copy(0, self._pairs, edit(cells.index_select(0, self._pairs)).to(cells.dtype))
        parts = cells.split([block.shape[:3].numel() for block in by_pair])
        return [part.view(block.shape).movedim(-1, 1) for part, block in zip(parts, by_pair, strict=True)]

    @cached_property
    def _bounds(self) -> Tensor:
        return on(self._spread.device, np.cumsum([0, *self._lengths], dtype=np.int32))

    @cached_property
    def _pairs(self) -> Tensor:
        """Where each line's pairs of real tokens lie among the cells of all the blocks."""
        cells, start = {}, 0
        for lines in self._groups:
            side = self._lengths[lines].max()
            for line in lines:
                real = np.arange(self._lengths[line])
                cells[line] = np.add.outer(start + side * real, real).ravel()
                start += side * side
        return on(self._spread.device, np.concatenate([cells[line] for line in sorted(cells)]))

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


class Prefill(Packing):
    """The pass over a prefix, which keeps what later tokens need of it."""

    def __init__(self, tokens: Tokens, device: torch.device) -> None:
        super().__init__(tokens, device)
        self.past: KVCache = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.past[layer.module] = key, value
        return super().attend(layer, query, key, value)


class Continuing:
    """Each token attends to a remembered prefix and to its own line so far. No line gets its own copy."""

    def __init__(self, tokens: Tokens, device: torch.device, past: KVCache) -> None:
        self._past = past
        _, firsts = np.unique(tokens.starts // _GROUP_TOKENS, return_index=True)
        self._groups = [slice(*ends) for ends in pairwise([*tokens.starts[firsts], len(tokens.ids)])]
        self._prefix = torch.arange(len(tokens.prefix), device=device)
        self._places, self._line = on(device, tokens.positions + len(tokens.prefix)), on(device, tokens.line)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        outputs = []
        for group in self._groups:
            keys, values = (
                torch.cat([earlier, own[:, :, group]], 2)
                for earlier, own in zip(self._past[layer.module], (key, value), strict=True)
            )
            allowed = self._allowed(group, layer.window)
            outputs.append(
                _attend(query[:, :, group], *_for_every_head(query, keys, values), allowed, 0.0, layer.scale)
            )
        return torch.cat(outputs, 2).transpose(1, 2).contiguous()

    def _allowed(self, group: slice, window: int | None) -> Tensor:
        places, line = self._places[group], self._line[group]
        behind = places[:, None] - torch.cat([self._prefix, places])
        allowed = (behind >= 0) & (behind < window) if window else behind >= 0
        allowed[:, len(self._prefix) :] &= line[:, None] == line
        return allowed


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


def _for_every_head(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Some models share each key and value among several heads."""
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        return key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    return key, value


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout: float, scale: float) -> Tensor:
    if dropout and query.device.type in WITHOUT_FUSED_DROPOUT:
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
    packing: Packing | Continuing,  # Required: transformers builds no mask, so without it lines would mix.
    score_edit: Callable[[nn.Module], ScoreEdit | None],
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    layer = Layer(module, scaling, dropout, sliding_window, score_edit(module))
    return packing.attend(layer, query.to(value.dtype), key.to(value.dtype), value), None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)
