"""Keep freed memory while training, and return it to the system afterwards."""

import ctypes
import gc
import os
import platform

from torch import nn

_WORTH_COLLECTING = 16 << 20  # bytes of weights. A collection takes a tenth of a second, whatever it finds.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MMAP_CEILING = 32 << 20  # the most that glibc allows, and reaches by itself as large blocks are freed


def _glibc() -> ctypes.CDLL | None:
    """Return glibc, or None if this system has none or the user has set TURRET_MALLOC=0."""
    return ctypes.CDLL(None) if os.environ.get("TURRET_MALLOC") != "0" and platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory(keep: bool) -> None:
    """Have glibc keep freed tensors' pages, which the next step would otherwise fault in again."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_CEILING)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30 if keep else 2 * _MMAP_CEILING)
        libc.malloc_trim(0)


def trim() -> None:
    """Have glibc give up the pages of freed tensors, which it keeps if anything lies above them."""
    if libc := _glibc():
        libc.malloc_trim(0)


def is_large(model: nn.Module) -> bool:
    """Whether the model is so large that stale copies of it are worth a `collect`."""
    return sum(each.numel() * each.element_size() for each in model.parameters()) >= _WORTH_COLLECTING


def collect() -> None:
    """Free tensors that only cycles hold. Python's collector counts objects, not bytes, so it is in no hurry."""
    gc.collect()
    trim()
