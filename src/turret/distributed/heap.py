"""Keep freed memory while training, and return it to the system afterwards."""

import ctypes
import gc
import mmap
import os
import platform
import sys
import weakref
from collections import deque
from contextlib import suppress

import torch
from torch import nn

LARGE = 1 << 20  # bytes of a tensor
_WORTH_COLLECTING = 16 << 20  # bytes of weights. A collection takes a tenth of a second, whatever it finds.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MMAP_CEILING = 32 << 20  # the most that glibc allows, and reaches by itself as large blocks are freed
_idle = deque[mmap.mmap](maxlen=4)  # the maps that `empty_apart` has last got back, whose pages are in place


def _glibc() -> ctypes.CDLL | None:
    """Return glibc, or None if this system has none or the user has set TURRET_MALLOC=0."""
    return ctypes.CDLL(None) if os.environ.get("TURRET_MALLOC") != "0" and platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory(keep: bool) -> None:
    """Have glibc keep freed tensors' pages, which the next step would otherwise fault in again."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_CEILING)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30 if keep else 2 * _MMAP_CEILING)
        libc.malloc_trim(0)
    _idle.clear()


def trim() -> None:
    """Have glibc give up the pages of freed tensors, which it keeps if anything lies above them."""
    if libc := _glibc():
        libc.malloc_trim(0)


class Trimmer:
    """Trims the heap whenever another 16 MB have been freed."""

    def __init__(self) -> None:
        self._freed = 0

    def note(self, freed: int) -> None:
        self._freed += freed
        if self._freed >= 16 * LARGE:
            self._freed = 0
            trim()


def _mapped(size: int) -> memoryview:
    try:
        _idle.remove(memory := next(each for each in list(_idle) if len(each) == size))
    except (StopIteration, ValueError):  # the latter if a tensor was freed meanwhile, and has pushed it out
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    view = memoryview(memory)
    if size <= _MMAP_CEILING:
        weakref.finalize(view, _idle.append, memory).atexit = False
    return view


def empty_apart(length: int, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty`, but a large tensor on the host is mapped by itself, and its memory returns to the system with it.

    On the heap, activations would settle in the gap that it leaves, so the next one of its size would need new memory.
    """
    if length * dtype.itemsize >= LARGE and device.type == "cpu" and sys.platform == "linux":
        with suppress(OSError):  # torch's own error for a lack of memory is the one that callers expect
            return torch.frombuffer(_mapped(length * dtype.itemsize), dtype=dtype)
    return torch.empty(length, dtype=dtype, device=device)


def is_large(model: nn.Module) -> bool:
    """Whether the model is so large that stale copies of it are worth a `collect`."""
    return sum(each.numel() * each.element_size() for each in model.parameters()) >= _WORTH_COLLECTING


def collect() -> None:
    """Free tensors that only cycles hold. Python's collector counts objects, not bytes, so it is in no hurry."""
    gc.collect()
    trim()
