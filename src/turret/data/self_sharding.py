"""Under a launcher, rank 0 reads a stream for all. One that shards itself by rank would give it only a part.

A stream shards itself if the ranks' first items differ. The exception is one that is random, or that reads the
weights, and that every rank has built from the same values.
"""

import gc
import io
import os
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, GeneratorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import IterableDataset

from turret.checksums import checksum
from turret.distributed import launchers
from turret.distributed.environment import variables_set
from turret.errors import TurretError, refusal
from turret.objects.fields import attributes_of, closure_of, is_a, is_library, names_in
from turret.objects.opaque import is_generator

_SIZES = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "NNODES", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE")
_RANKS = ("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
_PARTS, _ITEMS = 20_000, 200  # how much is looked at: of a stream, and of one container in it
_MACHINERY = ("logging", "threading", "multiprocessing", "tqdm")  # whose objects differ from process to process
_PLAIN = (int, float, str, bytes)

# What this rank has looked into. Rank 0 has since read further in its own copies, so they no longer compare.
_looked_into: deque[Callable[[], Any]] = deque(maxlen=64)


def ranks() -> int:
    launch = launchers.detect()
    return launch.size if launch else 1


@contextmanager
def as_only_rank() -> Iterator[None]:
    """Within this context, `torch.distributed` and the environment report rank 0 in a world of one."""
    values = dict.fromkeys(_SIZES, "1") | dict.fromkeys(_RANKS, "0")
    with ExitStack() as undo, variables_set({name: value for name, value in values.items() if name in os.environ}):
        for name, answer in ("get_world_size", 1), ("get_rank", 0):
            undo.callback(setattr, dist, name, getattr(dist, name))
            setattr(dist, name, lambda group=None, answer=answer: answer)
        yield


class Opening(NamedTuple):
    """How one rank's copy of a stream begins."""

    makeup: int  # from before it was read
    first: int | None = None  # the checksum of its first item, unless it has none or cannot be read there
    varies: bool = False  # whether it is random, or reads the weights


def opening(stream: Any, read_first: Callable[[], tuple[int | None, Any]]) -> Opening:
    """Look into a stream. `read_first` returns the first item's checksum, and the iterator that gave it."""
    movable, before = list(filter(_moves, _parts(stream))), makeup(stream)
    earlier = {id(reference()) for reference in _looked_into}
    _looked_into.extend(map(_reference, movable))
    if not earlier.isdisjoint(map(id, movable)):
        return Opening(before)
    try:
        first, iterator = read_first()
        varies = any(map(_varies, _parts([stream, iterator]))) or (iterator is not stream and read_first()[0] != first)
    except Exception:  # its files need only be on rank 0's host
        return Opening(before)
    return Opening(before, first, varies)


def check(openings: list[Opening], first: int | None) -> None:
    """Refuse a stream if the ranks' `openings` do not fit the checksum of rank 0's `first` item."""
    for rank, theirs in enumerate(openings):
        if None not in (first, theirs.first) and theirs.first != first:
            if theirs.varies and theirs.makeup == openings[0].makeup:
                continue
            raise TurretError(
                refusal(
                    "stream",
                    f"The stream begins with another item on rank {rank} than on rank 0, so it seems to shard itself. "
                    f"Rank 0 alone reads a stream, for all ranks, and would get only 1/{len(openings)} of its data. "
                    "Build it for rank 0 in a world of one on every rank, or give each tower its own shard with "
                    "turret.PerTower. If it is only random, give it the same seed on every rank.",
                )
            )


def makeup(stream: Any) -> int:
    """Return a checksum of the plain values that a stream holds or that its code refers to, such as a rank."""
    marks = []
    for part in _parts(stream):
        if type(part) in _PLAIN:
            marks.append(repr(part))
        elif is_a(part, (torch.Tensor, np.ndarray)) and not is_a(part, nn.Parameter):
            is_dense = part.ndim and getattr(part, "layout", torch.strided) == torch.strided
            marks.append(str(checksum(part[:2] if is_dense else part)))
    return zlib.crc32(ascii(sorted(marks)).encode())


def _parts(root: Any) -> list[Any]:
    found, seen = [root], {id(root)}
    for part in found:
        if len(found) < _PARTS:
            new = [each for each in list(_held_by(part))[:_ITEMS] if type(each) in _PLAIN or id(each) not in seen]
            seen.update(map(id, new))
            found += new
    return found


def _held_by(part: Any) -> Iterable[Any]:
    if type(part) is GeneratorType:
        frame = part.gi_frame
        return [*gc.get_referents(part), *_globals_of(frame.f_code, frame.f_globals)] if frame else ()
    if type(part) is FunctionType:
        held = [*closure_of(part).values(), *(part.__defaults__ or ())]
        return [*held, *_globals_of(part.__code__, part.__globals__)]
    if is_a(part, type):
        own = (base for base in part.__mro__ if not is_library(base.__module__))
        return [value for base in own for name, value in vars(base).items() if name != "__module__"]
    module = str(type(part).__module__)
    is_leaf = is_a(part, (ModuleType, torch.Tensor, np.ndarray, set, frozenset)) or _varies(part)
    if is_leaf or module.partition(".")[0] in _MACHINERY:
        return ()
    if is_library(module) and not is_a(part, (dict, list, tuple)) and (named := attributes_of(part)):
        # A library's private strings may differ in each process, as the id of a file system does.
        return [value for name, value in named.items() if not (type(value) is str and str(name).startswith("_"))]
    return gc.get_referents(part)


def _globals_of(code: Any, names: dict[str, Any]) -> list[Any]:
    if is_library(names.get("__name__", "")):
        return []
    return [names[name] for name in sorted(names_in(code)) if name in names]


def _varies(part: Any) -> bool:
    return is_generator(part) or is_a(part, nn.Module) or str(type(part).__module__).startswith("turret.")


def _moves(part: Any) -> bool:
    """Whether reading a stream may change this part of it: an iterator, or an iterable that is no container."""
    kind = type(part)
    is_container = hasattr(kind, "__getitem__") or hasattr(kind, "__contains__")
    is_log = is_a(part, io.IOBase) and "r" not in str(getattr(part, "mode", ""))
    return hasattr(kind, "__iter__") and (is_a(part, IterableDataset) or not is_container) and not is_log


def _reference(part: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(part)
    except TypeError:  # a built-in iterator
        return lambda: part
