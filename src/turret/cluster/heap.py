"""Return to the system the memory that a process has finished with."""

import ctypes
import gc
import os
import platform

from torch import nn

_WORTH_COLLECTING = 16 << 20  # bytes of weights. A collection takes a tenth of a second, whatever it finds.


def trim() -> None:
    """Have glibc give up the pages of freed tensors, which it keeps if anything lies above them."""
    if os.environ.get("TURRET_MALLOC") != "0" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def is_large(model: nn.Module) -> bool:
    """Whether stale copies of it are worth a `collect`."""
    return sum(each.numel() * each.element_size() for each in model.parameters()) >= _WORTH_COLLECTING


def collect() -> None:
    """Free tensors that only cycles hold. Python's collector counts objects, not bytes, so it is in no hurry."""
    gc.collect()
    trim()
