"""Random tensors as a function of a seed, any rows of which can be drawn without the others.

torch draws on one CPU core, and only from the start of a stream. Here each entry has its place in a PCG
stream, which can jump, and a table turns the stream's bits into values.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import EllipsisType
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

#: All of a tensor, a run of its rows, or the rows that a vector names.
Rows = EllipsisType | slice | Tensor
Kind = Literal["gaussian", "signs"]

# One task's bits and values stay in a core's cache.
_TASK_VALUES = 2**17


class Noise:
    """Entries that are N(0, 1) to 16 bits, or ±1, in the shape and type of `like` and on its device."""

    def __init__(self, like: Tensor, seed: int, kind: Kind = "gaussian") -> None:
        self._like, self._seed, self._kind = like, seed, kind
        self._width = math.prod(like.shape[1:]) if like.ndim > 1 else like.numel()
        self._code, self._table = _codebook(kind)
        self._per_word = 8 // self._code.itemsize * self._table[0].numel()
        self._words_per_row = math.ceil(self._width / self._per_word)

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
        values = torch.empty(len(rows), self._words_per_row * self._per_word)
        per_task = max(1, _TASK_VALUES // values.shape[1])
        starts = range(0, len(rows), per_task)
        threads = max(1, min(torch.get_num_threads(), len(starts)))

        def fill(thread: int) -> None:
            for start in starts[thread::threads]:
                own = values[start : start + per_task]
                self._look_up(self._words(rows[start], len(own)), own)

        others = [_pool().submit(fill, thread) for thread in range(1, threads)]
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
        values = torch.empty(len(rows), self._words_per_row * self._per_word)
        self._look_up(words.ravel(), values)
        return values

    def _words(self, first_row: int, rows: int) -> NDArray[np.uint64]:
        stream = np.random.PCG64DXSM(self._seed).advance(first_row * self._words_per_row)
        return stream.random_raw(rows * self._words_per_row)

    def _look_up(self, words: NDArray[np.uint64], values: Tensor) -> None:
        codes = torch.from_numpy(words.view(self._code).astype(np.int32))
        torch.index_select(self._table, 0, codes, out=values.view(len(codes), *self._table.shape[1:]))

    def _on_accelerator(self) -> Tensor:
        draws = torch.Generator(self._like.device).manual_seed(self._seed)
        values = torch.empty_like(self._like)
        if self._kind == "gaussian":
            return values.normal_(generator=draws)
        return values.bernoulli_(generator=draws).mul_(2).sub_(1)


@cache
def _codebook(kind: Kind) -> tuple[np.dtype[np.uint8 | np.uint16], Tensor]:
    """The type of a code, and what each code stands for: one of 65,536 quantiles, or eight signs."""
    if kind == "signs":
        return np.dtype(np.uint8), (torch.arange(256)[:, None] >> torch.arange(8) & 1) * 2.0 - 1
    shares = (torch.arange(2**16, dtype=torch.float64) + 0.5) / 2**16
    return np.dtype(np.uint16), torch.special.ndtri(shares).float()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="noise")
