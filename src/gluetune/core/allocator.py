"""glibc hands freed tensors back to the kernel, and then pays a page fault for each page to have it again."""

import ctypes
import platform
from functools import cache

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_MB = 2**20


@cache
def keep_freed_memory() -> None:
    """Enough for a pass's activations."""
    _set({_MMAP_THRESHOLD: 32 * _MB, _TRIM_THRESHOLD: 256 * _MB})


@cache
def keep_freed_gradients() -> None:
    """Blocks of any size too. Each step makes a word table's gradient anew, at a tenth of its time."""
    keep_freed_memory()
    _set({_MMAP_MAX: 0, _TRIM_THRESHOLD: 1024 * _MB})


def _set(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
