"""glibc hands freed tensors back to the kernel, and then pays a page fault for each page to have it again."""

import ctypes
import platform
from functools import cache

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_MB = 2**20
_DEFAULT_MMAP_MAX = 65536
_KEPT_ACTIVATIONS = 256 * _MB


@cache
def keep_freed_memory() -> None:
    """Enough for a pass's activations."""
    _set({_MMAP_THRESHOLD: 32 * _MB, _TRIM_THRESHOLD: _KEPT_ACTIVATIONS})


@cache
def keep_freed_gradients() -> None:
    """Blocks of any size too. Each step makes a word table's gradient anew, at a tenth of its time."""
    keep_freed_memory()
    _set({_MMAP_MAX: 0, _TRIM_THRESHOLD: 1024 * _MB})


def release_freed_memory() -> None:
    """Give the kernel all that has been freed, and stop keeping large blocks until a step asks again."""
    if keep_freed_gradients.cache_info().currsize:
        _set({_MMAP_MAX: _DEFAULT_MMAP_MAX, _TRIM_THRESHOLD: _KEPT_ACTIVATIONS})
        keep_freed_gradients.cache_clear()
    if glibc := _glibc():
        glibc.malloc_trim(0)


def _set(options: dict[int, int]) -> None:
    if glibc := _glibc():
        for option, value in options.items():
            glibc.mallopt(option, value)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
