"""Find the device to run on, and measure what is fast on it."""

import os
import timeit
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import linear

from gluetune.core.hardware import describe_hardware as describe_hardware
from gluetune.core.memory import peak_memory_mb as peak_memory_mb
from gluetune.core.memory import reset_peak_memory as reset_peak_memory
from gluetune.errors import UsageError

#: `matmul(x, weight)` returns `x Wᵀ`.
Matmul = Callable[[Tensor, Tensor], Tensor]

# bf16 costs precision and casts, so it is chosen only if its matmuls are clearly faster.
_WORTHWHILE_SPEEDUP = 1.5

# oneDNN and torch each cache kernels for 1,024 shapes, which takes most of a gigabyte. Packed batches seldom
# repeat a shape from step to step, so one step's worth is enough. Both settings are read at the first matmul.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
os.environ.setdefault("LRU_CACHE_CAPACITY", "128")


def find_device(name: str | None) -> torch.device:
    """Return the device that `--device` names or, by default, an accelerator if the machine has one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name in (None, "auto"):
        return accelerator or torch.device("cpu")
    available = ["cpu"]
    if accelerator:
        numbered = (f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count()))
        available += [accelerator.type, *numbered]
    if name not in available:
        raise UsageError(
            "unknown_device", f"--device {name} is not on this machine. It has: {', '.join(available)}."
        )
    return torch.device(name)


@cache
def bf16_is_fast(device: torch.device) -> bool:
    """Return whether bf16 matmuls are clearly faster than fp32 ones on `device`.

    Outside CUDA this is measured, since bf16 is several times faster on some processors and far slower on
    others.
    """
    if device.type == "cuda":
        with torch.cuda.device(device):  # torch answers for the current device, which may be another kind.
            return torch.cuda.is_bf16_supported(including_emulation=False)
    try:
        return speedup(device, linear, torch.bfloat16) > _WORTHWHILE_SPEEDUP
    except (RuntimeError, TypeError):  # Older Apple systems lack the type.
        return False


def speedup(device: torch.device, matmul: Matmul, dtype: torch.dtype = torch.float32) -> float:
    """Measure how many times as fast `matmul` is in `dtype` as torch's linear layer is in fp32."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine, several threads would mostly wait for each other.
    try:
        return _matmul_seconds(device, linear, torch.float32) / _matmul_seconds(device, matmul, dtype)
    finally:
        torch.set_num_threads(threads)


def _matmul_seconds(device: torch.device, matmul: Matmul, dtype: torch.dtype) -> float:
    rows, weight = (torch.ones(size, 512, device=device, dtype=dtype) for size in (256, 512))

    def multiply() -> None:
        matmul(rows, weight)
        synchronise(device)

    return min(timeit.repeat(multiply, number=1, repeat=6))


def synchronise(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def tokens_per_pass(device: torch.device, *, training: bool = True) -> int:
    """Return the token budget of one micro-batch. It keeps `device` busy without wasting memory or cache."""
    if device.type == "cpu":
        return 2048 if training else 1024
    return 16384
