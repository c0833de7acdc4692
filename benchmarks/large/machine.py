"""Measure a disk, and leave the rest of the machine only so much memory."""

import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.processes import Child, alive

_BLOCK, _BLOCKS = 16 << 20, 256


class DiskSpeed(NamedTuple):
    """In bytes a second."""

    read: float
    write: float


def disk_speed(folder: Path) -> DiskSpeed:
    """Time one stream of large writes and then of reads, past the system's cache."""
    buffer, path, seconds = mmap.mmap(-1, _BLOCK), folder / "speed", []
    buffer.write(os.urandom(_BLOCK))
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_DIRECT)
    try:
        path.unlink()
        os.posix_fallocate(descriptor, 0, _BLOCK * _BLOCKS)
        for move in (os.pwritev, os.preadv):
            began = time.perf_counter()
            for block in range(_BLOCKS):
                move(descriptor, [buffer], block * _BLOCK)
            os.fsync(descriptor)
            seconds.append(time.perf_counter() - began)
    finally:
        os.close(descriptor)
    return DiskSpeed(*(_BLOCK * _BLOCKS / each for each in reversed(seconds)))


def _hold(pipe: Connection, leaving: int) -> None:
    ballast = []
    while (surplus := psutil.virtual_memory().available - leaving) > 1 << 20:
        ballast.append(memory := mmap.mmap(-1, min(surplus, 1 << 30), flags=mmap.MAP_PRIVATE))
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = b"\1" * len(range(0, len(memory), mmap.PAGESIZE))
    pipe.send(None)
    pipe.recv()


@contextmanager
def memory_limited_to(size: int) -> Iterator[None]:
    """Have a process hold all other memory, so that programs and the cache of files have `size` bytes between them."""
    if psutil.swap_memory().total:
        raise SystemExit("Turn swap off, or the memory that this benchmark withholds would be paged out.")
    with Child(_hold, size) as child:
        child.receive()
        yield
        if not alive(child.handle):
            raise SystemExit("Memory ran out, and the system ended the process that was withholding the rest.")
        child.pipe.send(None)
