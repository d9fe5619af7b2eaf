"""Seeded noise tensors, any rows of which can be drawn without the others.

torch draws on one CPU core, and only from the start of a stream. Here each entry has its place in a PCG
stream, which can jump, and all cores turn the stream's bits into values through a table.
"""

import math
from functools import cache
from types import EllipsisType
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

#: An index of a tensor's first axis: every row, a range of rows, or a vector of row numbers.
Rows = EllipsisType | slice | Tensor
Kind = Literal["gaussian", "signs"]
Values = NDArray[np.float32]

# Noise is decoded in chunks of this many values per thread, which fit in a CPU core's cache.
_CACHED_VALUES = 2**17
_QUANTILES = 2**16
# The stride is odd, so its multiples reach every quantile, and near _QUANTILES / φ, so they spread evenly.
_GOLDEN_STRIDE = 40_503


class Noise:
    """A reproducible tensor of N(0, 1) or ±1 entries, with the shape, dtype and device of `like`."""

    def __init__(self, like: Tensor, seed: int, kind: Kind = "gaussian") -> None:
        self._like, self._seed, self._kind = like, seed, kind
        self._width = math.prod(like.shape[1:]) if like.ndim > 1 else like.numel()
        self._per_word, self._decode = (8, _gaussians) if kind == "gaussian" else (64, _signs)
        self._words_per_row = math.ceil(self._width / self._per_word)

    def __call__(self, rows: Rows = ...) -> Tensor:
        """Draw those `rows` of the tensor, which have the same values at every call."""
        like = self._like
        if not like.is_cpu:
            return self._on_accelerator()[rows]
        if isinstance(rows, Tensor):
            values = self._scattered(rows.tolist())
        else:
            all_rows = range(like.shape[0] if like.ndim > 1 else 1)
            values = self._consecutive(all_rows if rows is ... else all_rows[rows])
        shape = (len(values), *like.shape[1:]) if like.ndim > 1 else like.shape
        return torch.from_numpy(np.ascontiguousarray(values[:, : self._width]).reshape(shape)).to(like.dtype)

    def _consecutive(self, rows: range) -> Values:
        values, stream = self._empty(len(rows)), np.random.PCG64DXSM(self._seed)
        if rows.start:
            stream.advance(rows.start * self._words_per_row)
        at_once = math.ceil(torch.get_num_threads() * _CACHED_VALUES / values.shape[1])
        for start in range(0, len(rows), at_once):
            chunk = values[start : start + at_once]
            self._decode(stream.random_raw((len(chunk), self._words_per_row)), chunk)
        return values

    def _scattered(self, rows: list[int]) -> Values:
        stream, next_row = np.random.PCG64DXSM(self._seed), 0
        words = np.empty((len(rows), self._words_per_row), dtype=np.uint64)
        for row_words, row in zip(words, rows, strict=True):
            row_words[:] = stream.advance((row - next_row) * self._words_per_row).random_raw(
                self._words_per_row
            )
            next_row = row + 1
        self._decode(words, values := self._empty(len(rows)))
        return values

    def _empty(self, rows: int) -> Values:
        return np.empty((rows, self._words_per_row * self._per_word), dtype=np.float32)

    def _on_accelerator(self) -> Tensor:
        generator = torch.Generator(self._like.device).manual_seed(self._seed)
        values = torch.empty_like(self._like)
        if self._kind == "gaussian":
            return values.normal_(generator=generator)
        return values.bernoulli_(generator=generator).mul_(2).sub_(1)


def _signs(words: NDArray[np.uint64], values: Values) -> None:
    """Fill `values` with ±1, one for each bit of `words`."""
    bits = np.unpackbits(words.view(np.uint8), bitorder="little").view(np.int8)
    torch.from_numpy(values).view(-1).copy_(torch.from_numpy(bits + bits - 1))


def _gaussians(words: NDArray[np.uint64], values: Values) -> None:
    """Fill `values` with Gaussians, by looking up a pair for each 16 bits of `words` on all threads."""
    codes, pairs = torch.from_numpy(words.view(np.uint16)).long(), torch.from_numpy(values.view(np.int64))
    torch.gather(gaussian_pairs().expand(len(words), -1), 1, codes, out=pairs)


@cache
def gaussian_pairs() -> Tensor:
    """Return a table of 65,536 equally likely points of N(0, I₂), each as two fp32 values in one int64.

    They are a lattice in the square of quantiles, so each coordinate alone also takes 65,536 values.
    """
    quantiles = (torch.arange(_QUANTILES, dtype=torch.float64) + 0.5) / _QUANTILES
    points = torch.special.ndtri(torch.stack([quantiles, quantiles * _GOLDEN_STRIDE % 1], 1))
    return points.float().view(torch.int64).squeeze(1)
