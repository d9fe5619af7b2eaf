"""Tune the host's allocator, and measure the peak memory of a run.

glibc normally returns freed tensors to the kernel, and then pays a page fault for each page that it reuses.
"""

import ctypes
import gc
import mmap
import platform
import re
import sys
import threading
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias

import psutil

if TYPE_CHECKING:
    import torch

#: None stands for a model that needs no torch, and so runs on the host.
Device: TypeAlias = "torch.device | None"

# These are the parameter numbers of `mallopt`, from glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_MADV_PAGEOUT = 21
_MB = 2**20
_DEFAULT_MMAP_MAX = 65536
_KEPT_ACTIVATIONS = 256 * _MB
_CLEAR_REFS, _STATUS = Path("/proc/self/clear_refs"), Path("/proc/self/status")
#: Written to `clear_refs`, this makes Linux lower the peak resident set size (RSS) to the present one.
_RESET_PEAK_RSS = "5"
_SECONDS_BETWEEN_SAMPLES = 0.01
#: A full garbage collection takes longer than a tiny run, so it waits until this much may be garbage.
_WORTH_COLLECTING = 32 * _MB


class _KernelPeak:
    """The peak RSS since this object was made, as Linux counts it. Raises OSError on other systems."""

    def __init__(self) -> None:
        self.close()  # A sandbox may accept the reset and still keep no peak.
        _CLEAR_REFS.write_text(_RESET_PEAK_RSS)

    def close(self) -> int:
        # `getrusage` would not do, because its figure includes the process that started this one.
        if (found := re.search(rb"VmHWM:\s*(\d+) kB", _STATUS.read_bytes())) is None:
            raise OSError(f"{_STATUS} has no VmHWM")
        return int(found[1]) * 1024


class _SampledPeak:
    """The peak RSS since this object was made, where the system's own peak cannot be reset.

    A run that raises the system's peak gets that exact figure. Any other gets the largest sample of a thread.
    """

    def __init__(self) -> None:
        self._earlier_peak, self._largest_sample = _lifetime_peak(), _resident()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._sample, name="peak memory", daemon=True)
        self._thread.start()

    def _sample(self) -> None:
        while not self._closed.wait(_SECONDS_BETWEEN_SAMPLES) and _lifetime_peak() == self._earlier_peak:
            self._largest_sample = max(self._largest_sample, _resident())

    def close(self) -> int:
        self._closed.set()
        self._thread.join()
        peak = _lifetime_peak()
        return peak if peak > self._earlier_peak else max(self._largest_sample, _resident())


@dataclass
class _Measurement:
    """The peaks of one run so far, in bytes. A run that was given a GPU may still work on the host."""

    device: Device
    host: int = 0
    cuda: int = 0


class _Meter:
    """Shares the process's counters among nested runs, by crediting them all before a counter is reset."""

    def __init__(self) -> None:
        #: The outermost run comes first.
        self._measurements: list[_Measurement] = []
        self._host: _KernelPeak | _SampledPeak | None = None
        #: The fewest bytes that were in use at the start of any run since the last garbage collection.
        self._least_since_collection = 0

    def begin(self, device: Device) -> None:
        self._credit_measurements()
        self._release_memory(device)
        # Before CUDA is initialised there is no peak, and resetting that of a numbered device would raise.
        if (cuda := _cuda(device)) and cuda.is_initialized():
            cuda.reset_peak_memory_stats(device)
        self._measurements.append(_Measurement(device))
        self._host = _host_peak()

    def end(self, device: Device) -> int:
        if not self._measurements:
            return cuda.max_memory_allocated(device) if (cuda := _cuda(device)) else _lifetime_peak()
        self._credit_measurements()
        ended = self._measurements.pop()
        if self._measurements:
            self._host = _host_peak()
        return ended.cuda if _cuda(device) else ended.host

    def _credit_measurements(self) -> None:
        host, self._host = self._host.close() if self._host else 0, None
        for measurement in self._measurements:
            measurement.host = max(measurement.host, host)
            if cuda := _cuda(measurement.device):
                measurement.cuda = max(measurement.cuda, cuda.max_memory_allocated(measurement.device))

    def _release_memory(self, device: Device) -> None:
        """Free what earlier runs left behind. Their models have reference cycles, so that may take a GC."""

        def in_use() -> int:
            release_freed_memory()
            return _resident() + (cuda.memory_allocated(device) if (cuda := _cuda(device)) else 0)

        now = in_use()
        if now > self._least_since_collection + _WORTH_COLLECTING:
            gc.collect()
            self._least_since_collection = in_use()
        else:
            self._least_since_collection = min(self._least_since_collection, now)


_METER = _Meter()


def reset_peak_memory(device: Device) -> None:
    """Begin to measure a run on `device`, after giving back the memory that earlier runs have freed.

    Each call is paired with one of `peak_memory_mb`, and pairs may nest. A stage then has its own figure, and
    the run that started it has one that includes the stage.
    """
    _METER.begin(device)


def peak_memory_mb(device: Device) -> float:
    """End the innermost measurement and return its peak: of tensors on a CUDA device, and otherwise of RSS.

    If nothing is being measured, the result is the peak of the whole process.
    """
    return _METER.end(device) / _MB


def _cuda(device: Device) -> ModuleType | None:
    """Return `torch.cuda` if `device` is of that type."""
    return import_module("torch.cuda") if device and device.type == "cuda" else None


def _host_peak() -> _KernelPeak | _SampledPeak:
    try:
        return _KernelPeak()
    except OSError:
        return _SampledPeak()


def _resident() -> int:
    return psutil.Process().memory_info().rss


def _lifetime_peak() -> int:
    """Return the peak RSS of the process since it started, in bytes."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@cache
def keep_freed_memory() -> None:
    """Make glibc keep enough freed memory for the activations of one forward pass."""
    _mallopt({_MMAP_THRESHOLD: 32 * _MB, _TRIM_THRESHOLD: _KEPT_ACTIVATIONS})


@cache
def keep_freed_gradients() -> None:
    """Make glibc keep freed blocks of any size, such as the gradient of an embedding table.

    Allocating that gradient anew would take a tenth of each training step.
    """
    keep_freed_memory()
    _mallopt({_MMAP_MAX: 0, _TRIM_THRESHOLD: 1024 * _MB})


def release_freed_memory() -> None:
    """Return all freed memory to the kernel, and stop keeping large blocks until the next training step."""
    if keep_freed_gradients.cache_info().currsize:
        _mallopt({_MMAP_MAX: _DEFAULT_MMAP_MAX, _TRIM_THRESHOLD: _KEPT_ACTIVATIONS})
        keep_freed_gradients.cache_clear()
    if glibc := _glibc():
        glibc.malloc_trim(0)


def release_mapped_pages(tensor: "torch.Tensor") -> None:
    """Let Linux drop the pages of a tensor that is mapped from a file. Its values remain valid."""
    if glibc := _glibc():
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        length = tensor.data_ptr() + tensor.nbytes - start
        glibc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_PAGEOUT)


def _mallopt(options: dict[int, int]) -> None:
    if glibc := _glibc():
        for option, value in options.items():
            glibc.mallopt(option, value)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
