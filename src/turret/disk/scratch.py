"""Tensors whose memory is a mapped scratch file. The file has no name, so it vanishes with the tensor or the process.

A function that takes a `folder` uses ordinary memory if that is None, and for a small tensor.
"""

import ctypes
import errno
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from threading import Thread
from typing import Any

import torch
from torch import nn

from turret.errors import TurretError

SMALLEST = 1 << 16  # bytes that are worth a file
_IN_MEMORY = (0x01021994, 0x858458F6)  # how `statfs` reports tmpfs and ramfs
_MADV_POPULATE_READ = 22  # from Linux 5.14; an older one refuses it, and reads each page when it is needed
_ADVICE = {
    errno.ENOSPC: "Free some disk space",
    errno.EDQUOT: "Free some disk space",
    errno.EFBIG: "Raise the limit on file size (ulimit -f)",
    errno.ENOMEM: "Raise the limit on address space (ulimit -v) or on mapped files (vm.max_map_count)",
}
_folders: dict[int, Path] = {}  # by the address of a map


class ScratchError(TurretError):
    """A scratch file could not be made."""


@cache
def _libc() -> ctypes.CDLL:
    """Python's own `mmap` would keep a descriptor for each tensor, and a process may have only about a thousand."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc


def as_folder(name: str, value: Any) -> Path:
    """Convert `value`, the argument called `name`, to an absolute path."""
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not text or not isinstance(text, str) or "://" in text or "\0" in text:
        raise TurretError(f"`{name}` must be the path of a folder on a local disk, but it is {value!r}.")
    return Path(text).expanduser().absolute()


@contextmanager
def _new_file(folder: Path, what: str) -> Iterator[int]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, prefix="turret-") as file:
            yield file.fileno()
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0, "Make it a folder that you can write to")
        raise ScratchError(
            f"Could not make {what} in {folder}: {error.strerror}. {advice}, or name another."
        ) from error


def check(folder: Path) -> None:
    """Create the folder if need be, and refuse it if it cannot hold scratch files."""
    with _new_file(folder, "a scratch file") as descriptor:
        os.posix_fallocate(descriptor, 0, SMALLEST)
        status = (ctypes.c_ulong * 32)()  # a `struct statfs`, which begins with the kind of file system
        if _libc().fstatfs(descriptor, status) == 0 and status[0] in _IN_MEMORY:
            raise ScratchError(
                f"{folder} is in memory (tmpfs), so files there would save none. Name a folder on a disk."
            )


def _mapped(size: int, folder: Path) -> torch.UntypedStorage:
    with _new_file(folder, f"a scratch file of {size:,} bytes") as descriptor:
        os.posix_fallocate(descriptor, 0, size)  # or a full disk would kill the process at some later write
        address = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
        if address == -1:
            raise OSError(number := ctypes.get_errno(), os.strerror(number))
    _libc().madvise(address, size, mmap.MADV_HUGEPAGE)  # where Linux can, it then reads and tracks 2 MB at a time
    memory, _folders[address] = (ctypes.c_ubyte * size).from_address(address), folder
    weakref.finalize(memory, _unmap, address, size).atexit = False
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


def _unmap(address: int, size: int) -> None:
    del _folders[address]
    _libc().munmap(address, size)


def empty_like(like: torch.Tensor, folder: Path | None, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Return a tensor on the host with the shape and memory order of `like`. In a file, it holds zeros."""
    like = torch.empty_like(like, dtype=dtype, device="meta")
    if folder is None or like.nbytes < SMALLEST:
        return torch.empty_like(like, device="cpu")
    tensor = torch.empty(0, dtype=like.dtype, device="cpu")
    return tensor.set_(_mapped(like.nbytes, folder), 0, like.shape, like.stride())


def room_for(like: torch.Tensor, folder: Path | None, dtype: torch.dtype | None = None) -> torch.Tensor:
    """`empty_like`, for values that an error would lose. If the disk is full, they go into memory."""
    try:
        return empty_like(like, folder, dtype)
    except ScratchError:
        return empty_like(like, None, dtype)


def clone(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    """Return a detached copy on `device`, or else on the tensor's. On the host it is in a file if the tensor is."""
    folder, device = folder_of(tensor), device or tensor.device
    if folder and device.type == "cpu":
        return room_for(tensor.detach(), folder).copy_(tensor.detach())
    return tensor.detach().to(device, copy=True)


def read_ahead(tensor: torch.Tensor) -> None:
    """Have another thread bring a flat tensor's pages in from its file, if it has one."""

    def read() -> None:  # which keeps the tensor mapped
        _libc().madvise(tensor.data_ptr(), tensor.nbytes, _MADV_POPULATE_READ)

    if folder_of(tensor):
        Thread(target=read, name="turret-read-ahead", daemon=True).start()


def folder_of(tensor: torch.Tensor) -> Path | None:
    """Return the folder of the scratch file that holds this tensor, if one does."""
    if not (_folders and type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided):
        return None
    return _folders.get(tensor.untyped_storage().data_ptr())


def folder_of_weights(model: nn.Module) -> Path | None:
    """Return the folder in which the model has been built, if it was built on disk."""
    return next(filter(None, map(folder_of, model.parameters())), None) if _folders else None
