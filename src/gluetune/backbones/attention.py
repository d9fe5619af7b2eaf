"""Attention over packed sequences, in which each token attends only within its own sequence."""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from gluetune.backbones.dropout import dropout as drop
from gluetune.backbones.lengths import grid, similar_lengths
from gluetune.core.batch import Tokens, on
from gluetune.core.forward import upcast

PACKED_ATTENTION = "gluetune_packed"
#: On these devices, fused attention has no dropout: the CPU takes a slow path, and MPS may raise an error.
WITHOUT_FUSED_DROPOUT = ("cpu", "mps")
# Sequences that continue a cached prefix attend to it in groups of about this many tokens.
_GROUP_TOKENS = 128
# `torch.nn.attention.varlen` wraps this operator without its dropout. It is not public, so it may go away.
_HAS_FLASH_OPERATOR = hasattr(torch.ops.aten, "_flash_attention_forward")
_FLASH_WIDTHS = range(8, 129, 8)

#: The keys and values of a prefix, by attention module.
KVCache = dict[nn.Module, tuple[Tensor, Tensor]]
#: Changes the attention scores of all pairs of real tokens, `[pairs, heads]`.
ScoreEdit = Callable[[Tensor], Tensor]


class AttentionLayer(NamedTuple):
    """The settings of one call of an attention module, and the edit of its scores if there is one."""

    module: Any
    scale: float
    dropout: float
    window: int | None
    edit: ScoreEdit | None = None


class Packing:
    """Computes attention for the packed sequences of one forward pass.

    It uses FlashAttention's variable-length kernel where it can. Elsewhere it pads the sequences into a few
    blocks of similar length, attends within each block, and packs the result again.
    """

    def __init__(self, tokens: Tokens, device: torch.device) -> None:
        self._lengths, self._groups = tokens.lengths, similar_lengths(tokens.lengths, device)
        grids = [grid(tokens.starts[group], tokens.lengths[group]) for group in self._groups]
        cells = np.concatenate([cells.ravel() for cells, _ in grids])
        real_cells = np.flatnonzero(np.concatenate([real.ravel() for _, real in grids]))
        self._pad_index = on(device, cells)
        self._unpad_index = on(device, real_cells[np.argsort(cells[real_cells])])
        self._real = [on(device, real) for _, real in grids]
        self._biases: dict[tuple[bool, int | None, torch.dtype], list[Tensor]] = {}

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return the attention output, `[1, T, heads, width]`, for inputs of `[1, heads, T, width]`."""
        if layer.edit is None and _flash_supports(value):
            return self._flash_attend(layer, query, key, value)
        biases = self._biases_for(bool(layer.module.is_causal), layer.window, value.dtype)
        queries, keys, values = map(self._pad, (query, *_repeat_kv(query, key, value)))
        if layer.edit is None:
            blocks = zip(queries, keys, values, biases, strict=True)
            return self._unpad([_attend(*block, layer.dropout, layer.scale) for block in blocks])
        scores = [upcast(q @ k.mT) * layer.scale for q, k in zip(queries, keys, strict=True)]
        edited = zip(self._edited(scores, layer.edit), biases, values, strict=True)
        return self._unpad([drop((s + bias).softmax(-1), layer.dropout) @ v for s, bias, v in edited])

    def _flash_attend(self, layer: AttentionLayer, *inputs: Tensor) -> Tensor:
        query, key, value = (x.squeeze(0).transpose(0, 1) for x in inputs)
        causal, longest = bool(layer.module.is_causal), int(self._lengths.max())
        left = layer.window - 1 if layer.window else None
        return torch.ops.aten._flash_attention_forward(
            *(query, key, value, self._cu_seqlens, self._cu_seqlens, longest, longest, layer.dropout, causal),
            return_debug_mask=False,
            scale=layer.scale,
            window_size_left=left,
            window_size_right=0 if causal and layer.window else left,
        )[0].unsqueeze(0)

    def _edited(self, blocks: list[Tensor], edit: ScoreEdit) -> list[Tensor]:
        """Apply `edit` to the scores of real pairs in blocks of `[sequences, heads, length, length]`."""
        by_pair = [block.movedim(1, -1) for block in blocks]
        cells = torch.cat([block.flatten(0, 2) for block in by_pair])
        cells = cells.index_copy(0, self._pairs, edit(cells.index_select(0, self._pairs)).to(cells.dtype))
        parts = cells.split([block.shape[:3].numel() for block in by_pair])
        return [part.view(block.shape).movedim(-1, 1) for part, block in zip(parts, by_pair, strict=True)]

    @cached_property
    def _cu_seqlens(self) -> Tensor:
        return on(self._pad_index.device, np.cumsum([0, *self._lengths], dtype=np.int32))

    @cached_property
    def _pairs(self) -> Tensor:
        """The index of each pair of real tokens among the flattened scores of all the blocks."""
        cells, start = {}, 0
        for group in self._groups:
            side = self._lengths[group].max()
            for index in group:
                real = np.arange(self._lengths[index])
                cells[index] = np.add.outer(start + side * real, real).ravel()
                start += side * side
        return on(self._pad_index.device, np.concatenate([cells[index] for index in sorted(cells)]))

    def _pad(self, x: Tensor) -> list[Tensor]:
        """Split packed `[1, heads, T, width]` into padded blocks of `[sequences, heads, length, width]`."""
        blocks = x.squeeze(0).transpose(0, 1).index_select(0, self._pad_index)
        pairs = zip(blocks.split([real.numel() for real in self._real]), self._real, strict=True)
        return [block.unflatten(0, real.shape).transpose(1, 2) for block, real in pairs]

    def _unpad(self, blocks: list[Tensor]) -> Tensor:
        """Pack padded blocks of `[sequences, heads, length, width]` into `[1, T, heads, width]`."""
        cells = [block.transpose(1, 2).flatten(0, 1) for block in blocks]
        return (cells[0] if len(cells) == 1 else torch.cat(cells)).index_select(0, self._unpad_index)[None]

    def _biases_for(self, causal: bool, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        """Return each block's additive attention mask, which is cached for the layers that share it."""
        key = (causal, window, dtype)
        if key not in self._biases:
            self._biases[key] = [_bias(real, *key) for real in self._real]
        return self._biases[key]


class Prefill(Packing):
    """Computes attention over a shared prefix, and fills a KV cache with each layer's keys and values."""

    def __init__(self, tokens: Tokens, device: torch.device) -> None:
        super().__init__(tokens, device)
        self.cache: KVCache = {}

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.cache[layer.module] = key, value
        return super().attend(layer, query, key, value)


class CachedPrefix:
    """Computes causal attention for sequences that continue one prefix, all from one copy of its KV cache.

    It also keeps the branches of a sequence apart (tree attention), for which the prefix may be empty.
    """

    def __init__(self, tokens: Tokens, device: torch.device, cache: KVCache) -> None:
        self._cache = cache
        _, firsts = np.unique(tokens.starts // _GROUP_TOKENS, return_index=True)
        self._groups = [slice(*ends) for ends in pairwise([*tokens.starts[firsts], len(tokens.ids)])]
        self._prefix = torch.arange(len(tokens.prefix), device=device)
        self._positions = on(device, tokens.position_ids + len(tokens.prefix))
        self._branches = None if tokens.branches is None else on(device, tokens.branches)
        self._sequence_index = on(device, tokens.sequence_index)

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return the attention output, `[1, T, heads, width]`, for inputs of `[1, heads, T, width]`."""
        cached_keys, cached_values = self._cache.get(layer.module) or (key[:, :, :0], value[:, :, :0])
        outputs = []
        for group in self._groups:
            keys = torch.cat([cached_keys, key[:, :, group]], 2)
            values = torch.cat([cached_values, value[:, :, group]], 2)
            keys, values = _repeat_kv(query, keys, values)
            allowed = self._allowed(group, layer.window)
            outputs.append(_attend(query[:, :, group], keys, values, allowed, 0.0, layer.scale))
        return torch.cat(outputs, 2).transpose(1, 2).contiguous()

    def _allowed(self, group: slice, window: int | None) -> Tensor:
        """Return the mask, `[group, prefix + group]`, of the keys that each token of `group` may see."""
        positions, sequence_index = self._positions[group], self._sequence_index[group]
        distance = positions[:, None] - torch.cat([self._prefix, positions])
        allowed = (distance >= 0) & (distance < window) if window else distance >= 0
        allowed[:, len(self._prefix) :] &= sequence_index[:, None] == sequence_index
        if self._branches is not None:
            branches = self._branches[group]
            allowed[:, len(self._prefix) :] &= (branches[:, None] == branches) | (branches == 0)
        return allowed


def _flash_supports(value: Tensor) -> bool:
    """Return whether FlashAttention can run on `value`. A user may force bf16 on a GPU too old for it."""
    suited = value.is_cuda and value.dtype == torch.bfloat16 and value.shape[-1] in _FLASH_WIDTHS
    available = _HAS_FLASH_OPERATOR and torch.backends.cuda.is_flash_attention_available()
    return suited and available and torch.cuda.get_device_capability(value.device) >= (8, 0)


def _bias(real: Tensor, causal: bool, window: int | None, dtype: torch.dtype) -> Tensor:
    """Return the additive mask of a padded block, given which of its `[sequences, length]` cells are real."""
    allowed = real[:, None, None, :]
    if causal or window:
        positions = torch.arange(real.shape[1], device=real.device)
        distance = positions[:, None] - positions
        if causal:
            allowed = allowed & (distance >= 0)
        if window:
            allowed = allowed & (distance.abs() < window)
    return additive_mask(allowed, dtype)


def additive_mask(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """Return 0 where `allowed` and a large negative elsewhere. It is finite, so an empty row gives no NaN."""
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min / 2)


def _repeat_kv(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Repeat the keys and values for each query head, as grouped-query attention needs."""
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
    packing: Packing | CachedPrefix,
    score_edit: Callable[[nn.Module], ScoreEdit | None],
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Compute attention for a transformers module, as its `PACKED_ATTENTION` implementation.

    `packing` has no default, because transformers builds no mask here and sequences would otherwise mix.
    """
    layer = AttentionLayer(module, scaling, dropout, sliding_window, score_edit(module))
    return packing.attend(layer, query.to(value.dtype), key.to(value.dtype), value), None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)
