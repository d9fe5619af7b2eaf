"""The formats in which a frozen matrix is kept: 16-bit floats, int8 or NF4.

Each gives its values back a block of rows at a time, so that no large matrix ever exists whole in fp32.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from gluetune.errors import needing_extra
from gluetune.recipes.options import Quantize

#: In NF4, this many consecutive values share a scale, as in QLoRA.
_NF4_GROUP = 64
#: The bytes that each format takes for one value, with its share of the scales.
BYTES_PER_VALUE: dict[Quantize, float] = {"int8": 1.0, "nf4": 0.5 + 4 / _NF4_GROUP}
# On a CPU a block should stay in the cache. On an accelerator each block costs kernel launches.
_CPU_BLOCK_VALUES, _DEVICE_BLOCK_VALUES = 2**21, 2**26
_EXPONENT_BITS = 0x7F800000


def bitsandbytes() -> ModuleType:
    """Import and return the quantisation functions of bitsandbytes, or name the extra that provides them."""
    with needing_extra("quantize", "--quantize"):
        from bitsandbytes import functional

    return functional


@dataclass(frozen=True)
class Storage(ABC):
    """A matrix of the given `shape`, kept in `tensors`."""

    shape: torch.Size
    tensors: tuple[Tensor, ...]

    @abstractmethod
    def rows(self, rows: slice, dtype: torch.dtype) -> Tensor:
        """Return the values of one of the `blocks`. The caller must not change them."""

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def blocks(self) -> list[slice]:
        """Return slices that cover the rows. Each starts where a group of NF4 values does."""
        most = _CPU_BLOCK_VALUES if self.device.type == "cpu" else _DEVICE_BLOCK_VALUES
        step = max(1, most // self.shape[1] // _NF4_GROUP) * _NF4_GROUP
        return [slice(start, min(start + step, self.shape[0])) for start in range(0, self.shape[0], step)]

    def values(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the whole matrix as a new tensor."""
        whole = torch.empty(self.shape, dtype=dtype, device=self.device)
        for rows in self.blocks():
            whole[rows] = self.rows(rows, dtype)
        return whole

    def to(self, device: torch.device) -> Self:
        return type(self)(self.shape, tuple(tensor.to(device) for tensor in self.tensors))


class Floats(Storage):
    """The checkpoint's own values, which are usually still mapped from its file."""

    @classmethod
    def of(cls, matrix: Tensor) -> Self:
        return cls(matrix.shape, (matrix,))

    def rows(self, rows: slice, dtype: torch.dtype) -> Tensor:
        return self.tensors[0][rows].to(dtype)


class Updatable(Floats):
    """Values that train in fp16, whose steps are 8 times finer than those of bf16."""

    def write(self, rows: Any, values: Tensor) -> None:
        """Store fp32 `values` by stochastic rounding, with the global generator. `values` is overwritten.

        An update is mostly far smaller than fp16's step, so rounding to the nearest value would drop it.
        """
        fp16 = torch.finfo(torch.float16)
        power_of_two = (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
        step = power_of_two.clamp_(min=fp16.tiny).mul_(fp16.eps)
        below = values.div_(step).floor()
        words = torch.empty((values.numel() + 3) // 4, dtype=torch.int64, device=values.device)
        draws = words.random_(-(2**63), None).view(torch.int16)[: values.numel()].view(values.shape)
        rounds_up = values.sub_(below).mul_(2**16).sub_(2**15).gt_(draws)
        self.tensors[0][rows] = below.add_(rounds_up).mul_(step)


class Int8(Storage):
    """Bytes from −127 to 127, and the largest magnitude of each row, as in LLM.int8()."""

    @classmethod
    def of(cls, source: Storage) -> Self:
        codes, largest = torch.empty(source.shape, dtype=torch.int8), torch.empty(source.shape[0])
        for rows in source.blocks():
            block = source.rows(rows, torch.float32)
            codes[rows], largest[rows], _ = bitsandbytes().int8_vectorwise_quant(block)
        return cls(source.shape, (codes, largest))

    def rows(self, rows: slice, dtype: torch.dtype) -> Tensor:
        codes, largest = self.tensors
        return codes[rows].float().mul_(largest[rows, None] / 127).to(dtype)


class Nf4(Storage):
    """QLoRA's 4-bit NormalFloat codes, two to a byte, and the largest magnitude of each group."""

    @classmethod
    def of(cls, source: Storage) -> Self:
        pairs, groups = _nf4_spans(slice(0, source.shape[0]), source.shape[1])
        codes, largest = torch.empty(pairs.stop, 1, dtype=torch.uint8), torch.empty(groups.stop)
        for rows in source.blocks():
            pairs, groups = _nf4_spans(rows, source.shape[1])
            codes[pairs, 0], largest[groups] = _nf4_codes(source.rows(rows, torch.float32).flatten())
        return cls(source.shape, (codes, largest))

    def rows(self, rows: slice, dtype: torch.dtype) -> Tensor:
        (codes, largest), (pairs, groups) = self.tensors, _nf4_spans(rows, self.shape[1])
        library, count = bitsandbytes(), rows.stop - rows.start
        # The block goes as one long row, because the CPU kernel assumes that every row starts a group.
        shape = torch.Size((1, 2 * (pairs.stop - pairs.start)))
        state = library.QuantState(largest[groups], shape, None, _NF4_GROUP, "nf4", dtype)
        return library.dequantize_4bit(codes[pairs], state).flatten()[: count * self.shape[1]].view(count, -1)


def _nf4_codes(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the packed codes and the scales that bitsandbytes' `quantize_4bit` gives for flat `values`.

    On a CPU that function searches for each value's level, which takes minutes for a 7B model. Counting the
    midpoints below each value is vectorised.
    """
    levels = bitsandbytes().get_4bit_type("nf4", device="cpu")
    groups = torch.nn.functional.pad(values, (0, -len(values) % _NF4_GROUP)).view(-1, _NF4_GROUP)
    largest = groups.abs().amax(1)
    scaled = groups.mul_(1 / largest.clamp(min=1e-38)[:, None]).flatten().numpy()
    codes = np.zeros(len(scaled), np.uint8)
    for midpoint in ((levels[:-1] + levels[1:]) / 2).numpy():
        codes += (scaled > midpoint).view(np.uint8)
    return torch.from_numpy(codes[::2] * 16 + codes[1::2])[: -(-len(values) // 2)], largest


def _nf4_spans(rows: slice, width: int) -> tuple[slice, slice]:
    """Return where the codes and the scales of some rows are."""
    start, stop = rows.start * width, rows.stop * width
    return slice(start // 2, -(-stop // 2)), slice(start // _NF4_GROUP, -(-stop // _NF4_GROUP))


def quantized(matrix: Tensor, format: Quantize) -> Storage:
    """Quantise a matrix on the CPU, so that every device gets the same values."""
    return (Int8 if format == "int8" else Nf4).of(Floats.of(matrix))
