"""Let workers map large arrays instead of receiving copies."""

import ctypes
import mmap
import os
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from turret import torch_internals
from turret.distributed.transport.memory import Map, Segment, map_file

LARGE = 1 << 20  # bytes from which an array is shared
_CHUNK = 1 << 24

# The maps into which this process's own tensors have moved, by address.
_homes: weakref.WeakValueDictionary[int, Map] = weakref.WeakValueDictionary()


@dataclass
class File:
    """Unpickles as a private map of the file, so that a worker's writes stay its own."""

    path: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_privately, (self.path,)


def _map_privately(path: str) -> Map:
    return map_file(path, private=True)


def bytes_at(address: int, size: int) -> np.ndarray:
    """A view of this process's memory. The caller keeps its owner alive."""
    return np.frombuffer(memoryview((ctypes.c_ubyte * size).from_address(address)), np.uint8)


def _address(mapped: mmap.mmap) -> int:
    return np.frombuffer(mapped, np.uint8).ctypes.data


class SharedPool:
    """The shared copies of one serialized object's arrays. Keep it until the workers have unpickled."""

    def __init__(self) -> None:
        self._segment: Segment | None = None
        self._end = 0
        self._files: dict[str, File] = {}
        self._placed: dict[tuple[int, int], tuple[File, int]] = {}
        self._movable: list[tuple[torch.UntypedStorage, int]] = []
        self._mapped_files = _mapped_files()

    def place(self, address: int, size: int, storage: torch.UntypedStorage | None = None) -> tuple[File, int]:
        """Return a file and an offset at which a worker finds these bytes. Raises OSError if there is no room."""
        if (address, size) not in self._placed:
            path, offset = self._find(address, size) or self._copy(address, size, storage)
            self._placed[address, size] = self._files.setdefault(path, File(path)), offset
        return self._placed[address, size]

    def _find(self, address: int, size: int) -> tuple[str, int] | None:
        for start, end, offset, path in self._mapped_files:
            if start <= address and address + size <= end:
                return path, offset + address - start
        for start, home in list(_homes.items()):
            if start <= address and address + size <= start + len(home) and home.segment:
                offset, original = address - start, np.frombuffer(map_file(home.segment.path), np.uint8)
                mine, theirs = bytes_at(address, size), original[offset : offset + size]
                chunks = (slice(at, at + _CHUNK) for at in range(0, size, _CHUNK))
                if all(np.array_equal(mine[chunk], theirs[chunk]) for chunk in chunks):
                    return home.segment.path, offset
        return None

    def _copy(self, address: int, size: int, storage: torch.UntypedStorage | None) -> tuple[str, int]:
        self._segment = self._segment or Segment()
        offset, data, written = self._end, bytes_at(address, size), 0
        while written < size:
            written += os.pwrite(self._segment.fd, data[written : written + _CHUNK].data, offset + written)
        self._end = -(-(offset + size) // mmap.PAGESIZE) * mmap.PAGESIZE
        # A storage stops being resizable when NumPy or anything else borrows its address.
        if storage is not None and storage.resizable() and not storage.is_shared():
            self._movable.append((storage, offset))
        return self._segment.path, offset

    def move_in(self) -> None:
        """Point this process's tensors at the shared copy too, which frees their own memory."""
        if not self._movable or self._segment is None or self._segment.named:
            return
        home = map_file(self._segment.path, private=True)
        home.segment = self._segment
        _homes[_address(home)] = home
        for storage, offset in self._movable:
            shared = torch.frombuffer(home, dtype=torch.uint8, count=storage.nbytes(), offset=offset)
            torch_internals.swap_memory(storage, shared.untyped_storage())


def _mapped_files() -> list[tuple[int, int, int, str]]:
    """(start, end, offset, path) of each shared map of a file: a memory map that workers can open too."""
    found = []
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
            span, mode, offset, _, _, *path = line.split(maxsplit=5)
            if mode.endswith("s") and path and os.path.isfile(path[0]):
                start, end = (int(number, 16) for number in span.split("-"))
                found.append((start, end, int(offset, 16), path[0]))
    return found
