"""Visit all the objects that are reachable from some roots."""

import io
import math
import socket
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import nn
from torch.utils.data import Dataset

from turret import torch_internals
from turret.objects.fields import (
    LEAVES,
    SEQUENCES,
    WHOLE,
    Path,
    builtin_of,
    children,
    fields,
    holds_objects,
    is_a,
    is_code,
    is_library,
    items_of,
)
from turret.objects.opaque import is_generator

Skip = Callable[[Any], bool]
_CONTAINERS = (dict, *SEQUENCES)
_HANDLES = (
    io.IOBase,
    socket.socket,
    threading.Thread,
    threading.Condition,
    type(threading.Lock()),
    type(threading.RLock()),
)


class Large(NamedTuple):
    """Above these sizes, data is compared by one digest instead of part by part."""

    items: float = 256  # of a container
    bytes: float = 1 << 16  # of a tensor or an array


LARGE, NOTHING_IS_LARGE = Large(), Large(math.inf, math.inf)


class Node(NamedTuple):
    path: Path
    value: Any
    fields: Any  # a dict; a list for a sequence; None for what is not entered
    is_table: bool = False  # whether it is a large container of data, which is not entered


def length(value: Any) -> int:
    """Return the length of a container, or 0 for anything else."""
    if type(value) is dict or type(value) is list:
        return len(value)
    if is_a(value, _CONTAINERS):
        return builtin_of(value).__len__(value)
    return value.size if holds_objects(value) else 0


def is_table(container: Any, large: Large = LARGE) -> bool:
    """Whether this is a large container of data, such as examples, and not of datasets, transforms or modules."""
    if length(container) <= large.items:
        return False
    items = container if type(container) is list else items_of(container)
    items = items.values() if type(items) is dict else items
    for kind, item in dict(zip(map(type, items), items, strict=True)).items():
        own = None if kind in LEAVES else fields(item)
        parts = [item, *(own.values() if type(own) is dict else ())]
        if callable(item) or any(is_generator(part) or is_a(part, nn.Module) for part in parts) or is_a(item, Dataset):
            return False
    return True


def is_writer(value: Any) -> bool:
    """Whether `value` is a library's object that holds a file, a connection or a thread, like a tracker's client."""
    if is_code(value) or is_a(value, (*_CONTAINERS, nn.Module, Dataset, np.ndarray)):
        return False
    if type(value).__module__ in ("types", "argparse", "functools") or not is_library(type(value).__module__):
        return False
    return any(is_a(node.value, _HANDLES) for node in walk({0: value}, is_code))


def weights_in(roots: Mapping[Any, Any]) -> Iterator[Any]:
    """Yield the parameters and buffers of the modules among the roots. Other code tracks their changes."""
    return (each for root in roots.values() if is_a(root, nn.Module) for each in torch_internals.own_tensors(root))


def walk(
    roots: Mapping[Any, Any],
    skip: Skip | None = None,
    large: Large = LARGE,
    avoid: Collection[tuple[int, Any]] = (),
) -> Iterator[Node]:
    """Yield each object once, under the first root that reaches it, and by its shortest path from there.

    No path leads to an object to `skip`, or through a field to `avoid`, which is its owner's `id` and a key.
    """
    seen = {*map(id, roots.values()), *map(id, weights_in(roots))}

    def is_new(child: Any) -> bool:
        if id(child) in seen:
            return False
        seen.add(id(child))
        return not (skip and skip(child))

    for name, root in roots.items():
        yield from walk_from(name, root, is_new, large, avoid)


def walk_from(
    name: Any, root: Any, enters: Callable[[Any], bool], large: Large, avoid: Collection[tuple[int, Any]] = ()
) -> Iterator[Node]:
    pending: deque[tuple[Path, Any]] = deque([((name,), root)])
    while pending:
        path, value = pending.popleft()
        if is_table(value, large):
            yield Node(path, value, None, is_table=True)
            continue
        own = fields(value)
        yield Node(path, value, own)
        if not own or is_a(value, set) or (avoid and (id(value), WHOLE) in avoid):
            continue
        is_in_model = len(path) == 1 and getattr(name, "kind", "") == "module"
        if is_a(value, nn.Module) and not is_in_model:  # such as a teacher in a closure
            own = own | torch_internals.module_parts(value)
        for key, child in children(own):
            if not (avoid and (id(value), key) in avoid) and enters(child):
                pending.append(((*path, key), child))
