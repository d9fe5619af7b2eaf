"""Random tensors as a function of a seed, any rows of which can be drawn without the others.

torch draws on one CPU core, and only from the start of a stream. Here each entry has its place in a PCG
stream, which can jump, and a table turns the stream's bits into values.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import EllipsisType
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

#: All of a tensor, a run of its rows, or the rows that a vector names.
Rows = EllipsisType | slice | Tensor
Kind = Literal["gaussian", "signs"]

# This many values and their bits stay in a core's cache.
_CACHED_VALUES = 2**17
_QUANTILES = 2**16
# Odd, so that its multiples reach every quantile, and near _QUANTILES / φ, so that they spread evenly.
_GOLDEN_STRIDE = 40_503


class Noise:
    """Entries that are N(0, 1) or ±1, in the shape and type of `like` and on its device."""

    def __init__(self, like: Tensor, seed: int, kind: Kind = "gaussian") -> None:
        self._like, self._seed, self._kind = like, seed, kind
        self._width = math.prod(like.shape[1:]) if like.ndim > 1 else like.numel()
        self._codebook = codebook(kind)
        self._words_per_row = math.ceil(self._width / self._codebook.per_word)
        self._values_per_row = self._words_per_row * self._codebook.per_word

    def __call__(self, rows: Rows = ...) -> Tensor:
        like = self._like
        if not like.is_cpu:
            return self._on_accelerator()[rows]
        if isinstance(rows, Tensor):
            values = self._scattered(rows.tolist())
        else:
            every = range(len(like) if like.ndim > 1 else 1)
            values = self._consecutive(every if rows is ... else every[rows])
        shape = (len(values), *like.shape[1:]) if like.ndim > 1 else like.shape
        return values[:, : self._width].reshape(shape).to(like.dtype)

    def _consecutive(self, rows: range) -> Tensor:
        values = torch.empty(len(rows), self._values_per_row)
        threads = max(1, min(torch.get_num_threads(), values.numel() // _CACHED_VALUES))
        per_thread = math.ceil(len(rows) / threads)

        def fill(start: int) -> None:
            stream = np.random.PCG64DXSM(self._seed).advance((rows.start + start) * self._words_per_row)
            for piece in values[start : start + per_thread].view(-1).split(_CACHED_VALUES):
                self._codebook.decode(stream.random_raw(piece.numel() // self._codebook.per_word), piece)

        others = [_pool().submit(fill, thread * per_thread) for thread in range(1, threads)]
        fill(0)
        for other in others:
            other.result()
        return values

    def _scattered(self, rows: list[int]) -> Tensor:
        stream, place = np.random.PCG64DXSM(self._seed), 0
        words = np.empty((len(rows), self._words_per_row), dtype=np.uint64)
        for own, row in zip(words, rows, strict=True):
            own[:] = stream.advance((row - place) * self._words_per_row).random_raw(self._words_per_row)
            place = row + 1
        values = torch.empty(len(rows), self._values_per_row)
        self._codebook.decode(words.ravel(), values.view(-1))
        return values

    def _on_accelerator(self) -> Tensor:
        draws = torch.Generator(self._like.device).manual_seed(self._seed)
        values = torch.empty_like(self._like)
        if self._kind == "gaussian":
            return values.normal_(generator=draws)
        return values.bernoulli_(generator=draws).mul_(2).sub_(1)


class Codebook(NamedTuple):
    code: type[np.uint8 | np.uint16]
    #: By code, its fp32 values. Two are joined into one int64, since torch gathers from a vector fastest.
    table: Tensor
    #: How many values 64 bits make.
    per_word: int

    def decode(self, words: NDArray[np.uint64], values: Tensor) -> None:
        codes = torch.from_numpy(words.view(self.code).astype(np.int32))
        out = values.view(self.table.dtype).view(-1, *self.table.shape[1:])
        torch.index_select(self.table, 0, codes, out=out)


@cache
def codebook(kind: Kind) -> Codebook:
    """A byte stands for eight signs, and two bytes for one of 65,536 equally likely points of N(0, I₂).

    The points are a lattice in the square of quantiles, so each coordinate alone takes 65,536 values.
    """
    if kind == "signs":
        return Codebook(np.uint8, (torch.arange(256)[:, None] >> torch.arange(8) & 1) * 2.0 - 1, 64)
    shares = (torch.arange(_QUANTILES, dtype=torch.float64) + 0.5) / _QUANTILES
    points = torch.special.ndtri(torch.stack([shares, shares * _GOLDEN_STRIDE % 1], 1))
    return Codebook(np.uint16, points.float().view(torch.int64).squeeze(1), 8)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="noise")
