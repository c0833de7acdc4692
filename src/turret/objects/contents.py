"""Tell whether the content of a tensor, an array, a frame, an opaque object or a large container has changed."""

import os
import pickle
import re
import time
import zlib
from collections.abc import Container
from contextlib import suppress
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from turret import torch_internals
from turret.checksums import checksum
from turret.objects import frames, opaque
from turret.objects.fields import (
    SCALARS,
    Absent,
    children,
    closure_of,
    fields,
    holds_objects,
    is_a,
    is_code,
    items_of,
    same,
)
from turret.objects.walking import NOTHING_IS_LARGE, Large, Node, length, walk
from turret.tensors import same_bits

MAPPED = 64 << 20  # bytes. Above this, ask the OS whether a memory map was written instead of reading it.
_TICK = 0.02  # seconds. The clock for files' times moves in smaller steps than this.


def _is_ordinary(tensor: Any) -> bool:
    special = tensor.layout != torch.strided or tensor.is_nested or tensor.is_inference() or tensor.is_meta
    return type(tensor) in (torch.Tensor, nn.Parameter) and not (special or tensor.is_quantized)


def is_large_map(value: Any) -> bool:
    return is_a(value, np.memmap) and bool(value.filename) and value.nbytes > MAPPED


def _is_in_memory(device: int) -> bool:
    """Whether a file system keeps its files in memory, where a write through a map does not set their time."""
    pattern = rb"(?m)^\d+ \d+ %d:%d .* - (tmpfs|ramfs|hugetlbfs) " % (os.major(device), os.minor(device))
    with suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
        return re.search(pattern, mounts.read()) is not None
    return False


def _digest_of_map(array: np.memmap) -> Any:
    assert array.filename
    with suppress(OSError):
        if array.mode != "c":
            array.flush()  # so that the next write sets the file's time
            status = os.stat(array.filename)
            if _is_in_memory(status.st_dev):
                return checksum(array)
            time.sleep(min(max(status.st_mtime + _TICK - time.time(), 0), _TICK))  # or it could set the same time
            return status.st_mtime_ns
        name = re.escape(os.fsencode(os.path.realpath(array.filename)))
        with open("/proc/self/smaps", "rb") as maps:  # a page that has been written is no longer the file's
            written = re.findall(rb"(?s) %s\n.*?Anonymous: +(\d+).*?Swap: +(\d+)" % name, maps.read())
        if set(written) == {(b"0", b"0")}:
            return "as in the file"
    return checksum(array)


class _Digester(pickle.Pickler):
    """Checksums a container. Pickle's C code handles lists, dicts and scalars; other objects count by their fields."""

    def __init__(self, elsewhere: Container[int] | None) -> None:
        self.sum, self._elsewhere, self._seen = 0, elsewhere, dict[int, Any]()
        super().__init__(SimpleNamespace(write=self._add), 5)

    def _add(self, data: bytes) -> None:
        self.sum = zlib.crc32(data, self.sum)

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        if is_a(value, (torch.Tensor, np.ndarray, np.generic)) and not holds_objects(value):
            return tuple, (digest(value),)
        if self._elsewhere is None or id(value) in self._elsewhere or id(value) in self._seen or is_code(value):
            return tuple, (id(value),)
        self._seen[id(value)] = value
        return tuple, (id(value), fields(value))


def digest(value: Any, elsewhere: Container[int] | None = ()) -> Any:
    """Return a checksum of the value's content, which is comparable within one process only.

    Objects whose `id` is in `elsewhere` count by their `id` alone. If `elsewhere` is None, all objects do.
    """
    if is_a(value, torch.Tensor):
        return checksum(value) if _is_ordinary(value) else 0
    if is_a(value, (np.ndarray, np.generic)) and not holds_objects(value):
        if is_a(value, np.memmap) and not value.flags.writeable:
            return 0
        return _digest_of_map(value) if is_large_map(value) else checksum(value)
    if is_a(value, frames.kinds()):
        return frames.stamp(value)
    if opaque.is_opaque(value):
        return checksum(opaque.state(value))
    items = value if type(value) in (list, dict) else items_of(value)
    try:
        digester = _Digester(elsewhere)
        digester.fast = True  # no memo, so it fails on a list that contains itself
        digester.dump(items)
    except (ValueError, RecursionError):
        (digester := _Digester(None)).dump(items)
    return digester.sum


def fingerprint(value: Any) -> int:
    """Return a checksum that stays the same in another process, or when the script builds the value again."""
    marks = []
    for node in walk({0: [value]}, lambda each: is_code(each) or is_a(each, RemovableHandle), NOTHING_IS_LARGE):
        own = node.fields.values() if isinstance(node.fields, dict) else node.fields or ()
        marks.append([v if type(v) in SCALARS else getattr(v, "__qualname__", type(v).__qualname__) for v in own])
        if is_a(node.value, frames.kinds()):
            marks.append([frames.fingerprint(node.value)])
        elif is_a(node.value, (torch.Tensor, np.ndarray)) and not getattr(node.value, "requires_grad", False):
            marks.append([checksum(node.value.cpu() if isinstance(node.value, torch.Tensor) else node.value)])
    return zlib.crc32(ascii(marks).encode())


def fingerprint_of_code(value: Any) -> int:
    """Return a fingerprint of the code of the functions in `value`, since names do not tell lambdas apart."""
    held = (each for node in walk({0: [value]}, is_code) for _, each in children(node.fields or []))
    marks = [
        (
            each.__code__.co_names,
            [v for v in (*each.__code__.co_consts, *closure_of(each).values()) if type(v) in SCALARS],
        )
        for each in held
        if type(each) is FunctionType
    ]
    return zlib.crc32(ascii(marks).encode())


class Content:
    """The content of an object at one moment, kept in order to detect later changes.

    The quick check, `has_changed`, compares all of a small object. For a large one, or one on a GPU, it compares only
    the length or torch's count of writes. Any other change shows only in the `digest`.
    """

    __slots__ = ("_stamp", "copy", "digest", "needs_digest", "value")

    def __init__(self, value: Any, stamp: Any, copy: Any, needs_digest: bool) -> None:
        self.value, self._stamp, self.copy, self.needs_digest = value, stamp, copy, needs_digest
        self.digest: Any = None

    @classmethod
    def of(cls, node: Node, large: Large) -> "Content | None":
        value = node.value
        if node.is_table:
            return cls(value, length(value), items_of(value), True)
        if is_a(value, torch.Tensor):
            if not _is_ordinary(value):
                return None
            is_computed = value.grad_fn is not None  # a feature or a loss, which is replaced rather than written
            copy = value.detach().clone() if value.nbytes <= large.bytes and not is_computed else Absent
            needs_digest = not is_computed and (copy is Absent or not value.is_cpu)
            return cls(value, torch_internals.write_stamp(value), copy, needs_digest)
        if is_a(value, np.ndarray):
            if value.dtype.hasobject or not value.flags.writeable:
                return None
            size = value.nbytes
        elif is_a(value, frames.kinds()):
            size = frames.cost(value)
        elif opaque.is_generator(value) or type(value).__module__ == "itertools":
            copy = opaque.state(value) if opaque.is_generator(value) else Absent  # a count cannot be rewound
            return cls(value, digest(value), copy, False) if opaque.is_opaque(value) else None
        else:
            return cls(value, None, Absent, True) if opaque.is_opaque(value) else None
        return cls(value, digest(value), value.copy(), False) if size <= large.bytes else cls(value, None, Absent, True)

    def has_changed(self) -> bool:
        """Whether a quick check finds a change. It reads neither large data nor GPU memory."""
        value = self.value
        if is_a(value, torch.Tensor):
            if self.copy is not Absent and value.is_cpu:
                return not same_bits(self.copy, value)
            return self._stamp != torch_internals.write_stamp(value)
        return self._stamp is not None and self._stamp != (length(value) if self.needs_digest else digest(value))

    def old(self) -> Any:
        """Return the copy that undoes a change, or `Absent`. A table's copy is shallow: it cannot restore an item."""
        if self.needs_digest and type(self.copy) in (list, dict) and len(self.copy) == length(self.value):
            now = items_of(self.value)
            pairs = (self.copy.items(), now.items()) if type(now) is dict else (self.copy, now)
            return Absent if all(map(same, *pairs)) else self.copy
        return self.copy
