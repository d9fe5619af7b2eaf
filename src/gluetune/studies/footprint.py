"""Measuring how much memory a run took of its GPU and of the host, and how much there was to take."""

import os
import sys
from typing import NamedTuple

import psutil

from gluetune.core.memory import peak_memory_mb

_MB = 2**20


class Footprint(NamedTuple):
    """A run's peak memory, and the memory that was free for it and for other runs, in bytes."""

    device: int
    device_room: int
    host: int
    host_room: int


def measure_footprint() -> Footprint | None:
    """Return the footprint of this process and its worker so far, or None unless it used a CUDA device."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None

    from gluetune.training.memory import DeviceMemory

    peak, index = max((torch.cuda.max_memory_reserved(at), at) for at in range(torch.cuda.device_count()))
    if not peak:
        return None
    device, host = DeviceMemory.on(torch.device("cuda", index)), DeviceMemory.on(torch.device("cpu"))
    worker = psutil.Process(os.getppid()).memory_info().rss
    host_peak = int(peak_memory_mb(None) * _MB)
    return Footprint(peak, device.used + device.free, host_peak + worker, host.used + host.free + worker)
