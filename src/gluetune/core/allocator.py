"""Tune glibc's allocator to keep freed memory, which otherwise costs a page fault for each page reused."""

import ctypes
import platform
from functools import cache

# These are the parameter numbers of `mallopt`, from glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_MB = 2**20
_DEFAULT_MMAP_MAX = 65536
_KEPT_ACTIVATIONS = 256 * _MB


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


def _mallopt(options: dict[int, int]) -> None:
    if glibc := _glibc():
        for option, value in options.items():
            glibc.mallopt(option, value)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
