"""What the machine has, and what is fast on it."""

import os
import platform
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.nn.functional import linear

from gluetune.core.peak_memory import peak_memory_mb as peak_memory_mb
from gluetune.core.peak_memory import reset_peak_memory as reset_peak_memory
from gluetune.errors import UsageError

#: `product(x, weight)` is `x Wᵀ`.
Product = Callable[[Tensor, Tensor], Tensor]

# Rounding and casts must be paid for by a clear gain in the products.
_WORTHWHILE_SPEEDUP = 1.5

# oneDNN and torch each keep the set-ups of 1,024 shapes, which takes most of a gigabyte. Packed batches
# seldom repeat a shape from step to step, so one step's worth is enough. These are read at the first product.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
os.environ.setdefault("LRU_CACHE_CAPACITY", "128")


def find_device(name: str | None) -> torch.device:
    """The device that `--device` names, or else the best one here."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name in (None, "auto"):
        return accelerator or torch.device("cpu")
    here = ["cpu"]
    if accelerator:
        here += [accelerator.type]
        here += [f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count())]
    if name not in here:
        raise UsageError(
            "unknown_device", f"--device {name} is not on this machine. It has: {', '.join(here)}."
        )
    return torch.device(name)


@cache
def bf16_is_fast(device: torch.device) -> bool:
    """Measured, since bf16 is several times faster than fp32 on some processors and far slower on others."""
    if device.type == "cuda":
        with torch.cuda.device(device):  # torch answers for the current device, which may be another kind.
            return torch.cuda.is_bf16_supported(including_emulation=False)
    try:
        return speedup(device, linear, torch.bfloat16) > _WORTHWHILE_SPEEDUP
    except (RuntimeError, TypeError):  # Older Apple systems lack the type.
        return False


def speedup(device: torch.device, product: Product, dtype: torch.dtype = torch.float32) -> float:
    """How many times as fast `product` is in `dtype` as torch's own linear layer in fp32."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine, several would time their waits for each other.
    try:
        return _product_seconds(device, linear, torch.float32) / _product_seconds(device, product, dtype)
    finally:
        torch.set_num_threads(threads)


def _product_seconds(device: torch.device, product: Product, dtype: torch.dtype) -> float:
    rows, weight = (torch.ones(size, 512, device=device, dtype=dtype) for size in (256, 512))
    times = []
    for _ in range(6):
        start = time.perf_counter()
        product(rows, weight)
        synchronise(device)
        times.append(time.perf_counter() - start)
    return min(times)


def synchronise(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def tokens_per_pass(device: torch.device, *, training: bool = True) -> int:
    """Enough to keep the device busy. On a CPU, more only costs memory and cache misses."""
    if device.type == "cpu":
        return 2048 if training else 1024
    return 16384


def describe_hardware(device: torch.device) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "memory_mb": psutil.virtual_memory().total // 2**20,
        "system": platform.system(),
    }
