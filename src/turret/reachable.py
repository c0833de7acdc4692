"""Walk the objects that can be reached from some roots, and later find what has changed in them.

An object's *fields* are its attributes, a dict's items, a list's elements, or the variables that a function uses.
A *path* is a root's name followed by keys of fields, and means the same place on every worker.
"""

import math
import os
import re
import site
import sys
import sysconfig
from argparse import Namespace
from collections import UserDict, deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import islice, takewhile
from operator import is_
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from turret import frames, torch_internals
from turret.tensors import checksum, same_bits

Path = tuple[Any, ...]
WHOLE = ()  # the key of all the content of a list, a set, a tensor, an array or a pandas frame
ORDER = ("the order of the keys",)  # the key of that, for a dict
SCALARS = frozenset({bool, int, float, str, type(None)})

_LEAVES = SCALARS | {bytes, complex, range}
_SEQUENCES = (list, tuple, deque, set)
_ARRAYS = (torch.Tensor, np.ndarray)
_CODE = (type, FunctionType, MethodType, ModuleType)
_PLAIN_OBJECTS = (SimpleNamespace, Namespace, UserDict)  # of the standard library, which is otherwise not entered
_WRAPPED = {staticmethod: "__func__", classmethod: "__func__", property: "fget", cached_property: "func"}
_NTH = "the item number"  # in a path, with an index: the value under a key that is an object
_CLOSED = frozenset({*sys.stdlib_module_names, "turret", "numpy", "pandas", "tqdm"})
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_COPIED = 1 << 16  # bytes. A write to a tensor or an array up to this size can be undone.
_MAPPED = 64 << 20  # bytes. Above this, the system is asked whether a memory map has been written.


class Absent:
    """The value of a field that does not exist."""


class Limits(NamedTuple):
    items: float  # of a container, above which its items are compared but not entered
    bytes: float  # of a CPU tensor or an array, above which its content is not compared
    objects: float


QUICK, THOROUGH = Limits(64, _COPIED, 20_000), Limits(100_000, math.inf, 300_000)


class Difference(NamedTuple):
    path: Path  # of the owner
    key: Any
    owner: Any
    old: Any  # `Absent` too for a tensor or an array that was too large to copy
    new: Any
    is_deep: bool = False  # whether a walk within the `QUICK` limits would have missed it


def is_library(module: str | None) -> bool:
    """Whether the module of this name is installed, rather than a script or a part of the user's project."""
    if (module or "").partition(".")[0] in ("torch", "turret", "builtins"):
        return True
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    return module != "__main__" and (file.startswith(_LIBRARIES) if file else module in sys.modules)


@lru_cache(4096)
def names_in(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that code names, in its inner functions too."""
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in names_in(constant))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


def _variables(function: FunctionType) -> dict[str, Any]:
    if is_library(function.__globals__.get("__name__")):  # a decorator's wrapper, at best
        return {"__wrapped__": vars(function)["__wrapped__"]} if "__wrapped__" in vars(function) else {}
    found = {name: function.__globals__[name] for name in names_in(function.__code__) if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is empty
            found[name] = cell.cell_contents
    return found | {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}


def fields(value: Any) -> dict[Any, Any] | None:
    """A shallow copy of the fields of anything but a sequence. None for what is not entered."""
    kind = type(value)
    if kind is torch.Tensor or kind is nn.Parameter:  # a subclass keeps its own workings there
        return dict(vars(value))
    if issubclass(kind, dict):
        return dict(value)
    if kind is FunctionType:
        return _variables(value)
    if kind is MethodType:
        return {"__self__": value.__self__, "__func__": value.__func__}
    if kind in _WRAPPED:
        return {_WRAPPED[kind]: getattr(value, _WRAPPED[kind])}
    if kind is partial:
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if issubclass(kind, type | ModuleType):
        is_class = issubclass(kind, type)
        if is_library(value.__module__ if is_class else value.__name__):
            return None
        own = {k: v for k, v in vars(value).items() if type(v) is FunctionType or not k.startswith(("__", "_abc_"))}
        return own | {"__bases__": value.__bases__} if is_class else {k: v for k, v in own.items() if not callable(v)}
    if issubclass(kind, nn.Module):
        return torch_internals.module_fields(value) | {"__class__": kind}
    if issubclass(kind, torch.optim.Optimizer):
        return torch_internals.optimizer_attributes(value) | {"__class__": kind}
    home = kind.__module__ or ""
    closed = home.partition(".")[0] in _CLOSED or home.startswith(("_", "torch._"))
    if (closed and home != "__main__" and kind not in _PLAIN_OBJECTS) or issubclass(kind, torch.Tensor):
        return None
    slotted = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    names = {name for own in slotted for name, member in own.items() if type(member) is MemberDescriptorType}
    slots = {name: getattr(value, name) for name in sorted(names) if hasattr(value, name)}
    try:
        return {**object.__getattribute__(value, "__dict__"), **slots, "__class__": kind}
    except AttributeError:
        return slots or None


def _holds_objects(value: Any) -> bool:
    """Whether it is an array that counts as a list."""
    return type(value) is np.ndarray and value.dtype == object


def get(owner: Any, key: Any) -> Any:
    """A field's value, or `Absent`."""
    if _holds_objects(owner):
        return owner.ravel().tolist() if key == WHOLE else owner.flat[key] if key in range(owner.size) else Absent
    if key == WHOLE:
        return list(owner) if isinstance(owner, _SEQUENCES) else dict(owner) if isinstance(owner, dict) else owner
    if key == ORDER:
        return list(owner)
    if type(key) is tuple and key[0] == _NTH and isinstance(owner, dict):
        return next(islice(owner.values(), key[1], None), Absent)
    if isinstance(owner, list | tuple | deque):
        return owner[key] if isinstance(key, int) and key < len(owner) else Absent
    parts = torch_internals.module_parts(owner) if isinstance(owner, nn.Module) else {}
    return (owner if isinstance(owner, dict) else parts | (fields(owner) or {})).get(key, Absent)


def find(roots: Mapping[Any, Any], path: Path) -> Any:
    """What a path leads to, or `Absent`."""
    found = roots.get(path[0], Absent)
    for key in path[1:]:
        found = Absent if found is Absent else get(found, key)
    return found


def assign(owner: Any, key: Any, value: Any) -> None:
    """Set a field, or with `Absent` delete it."""
    if key == WHOLE:
        if isinstance(owner, torch.Tensor) and owner.shape == value.shape:
            owner.detach().copy_(value)
        elif isinstance(owner, torch.Tensor):
            owner.data = value.to(owner.device, copy=True)
        elif _holds_objects(owner):
            owner[...] = np.fromiter(value, object).reshape(owner.shape)
        elif isinstance(owner, np.ndarray):
            if owner.dtype.hasobject or checksum(owner) != checksum(value):  # a map of a file may have it already
                owner[...] = value
        elif isinstance(owner, frames.kinds()):
            frames.overwrite(owner, value)
        else:
            owner.clear()
            owner.update(value) if isinstance(owner, set | dict) else owner.extend(value)
    elif key == ORDER:
        for name in (name for name in value if name in owner):
            owner[name] = owner.pop(name)
    elif isinstance(owner, nn.Module) and key != "__class__":
        torch_internals.set_module_field(owner, key, *(() if value is Absent else (value,)))
    elif type(owner) is FunctionType and key in owner.__code__.co_freevars:
        cell = (owner.__closure__ or ())[owner.__code__.co_freevars.index(key)]
        delattr(cell, "cell_contents") if value is Absent else setattr(cell, "cell_contents", value)
    elif type(owner) is FunctionType and key in ("__defaults__", "__kwdefaults__"):
        setattr(owner, key, value)
    elif isinstance(owner, dict | FunctionType):
        items = owner if isinstance(owner, dict) else owner.__globals__
        items.pop(key, None) if value is Absent else items.__setitem__(key, value)
    elif value is Absent:
        with suppress(AttributeError):
            delattr(owner, key)
    elif isinstance(owner, type | ModuleType):
        setattr(owner, key, value)
    else:
        object.__setattr__(owner, key, value)


def replaced(value: Any, keys: Path, new: Any) -> Any:
    """`value`, with `new` where the keys lead. Only tuples are made anew."""
    if not keys:
        return new
    key, old = keys[0], get(value, keys[0])
    if old is Absent or (child := replaced(old, keys[1:], new)) is old:
        return value
    if isinstance(value, tuple):
        return tuple.__new__(type(value), (*value[:key], child, *value[key + 1 :]))
    if isinstance(value, list | deque):
        value[key] = child
    else:
        assign(value, list(value)[key[1]] if type(key) is tuple and key[0] == _NTH else key, child)
    return value


def spelled(path: Path, key: Any = WHOLE) -> str:
    """A place, for a message. A root's name is a tuple that begins with how to call it."""
    keys = (path[0][0], *path[1:], *(() if key in (WHOLE, ORDER) else (key,)))
    hidden = ("", "__class__", "__self__", "__func__", "__wrapped__", "__kwdefaults__", "fget")
    return "".join(f".{k}" if isinstance(k, str) else f"[{k!r}]" for k in keys if k not in hidden).removeprefix(".")


def _is_name(key: Any) -> bool:
    """Whether a dict's key means the same in every process."""
    return type(key) in SCALARS or (type(key) is tuple and bool(key) and all(map(_is_name, key)))


def same(one: Any, other: Any) -> bool:
    """Whether a field is unchanged: the same object, or an equal number, string or tuple of such."""
    if one is other:
        return True
    if type(one) is tuple and type(other) is tuple:
        return len(one) == len(other) and all(map(same, one, other))
    return type(one) is type(other) and type(one) in _LEAVES and one == other


def _stamp_of_array(array: np.ndarray, limits: Limits) -> Any:
    if not array.flags.writeable or array.dtype.hasobject or array.nbytes > limits.bytes:
        return None
    if isinstance(array, np.memmap) and array.filename and array.nbytes > _MAPPED:  # too slow to read
        with suppress(OSError):
            if array.mode != "c":
                array.flush()  # so that the next write sets the file's time
                return os.stat(array.filename).st_mtime_ns
            name = re.escape(os.fsencode(os.path.realpath(array.filename)))
            with open("/proc/self/smaps", "rb") as maps:  # a page that has been written is no longer the file's
                written = re.findall(rb"(?s) %s\n.*?Anonymous: +(\d+).*?Swap: +(\d+)" % name, maps.read())
            if set(written) == {(b"0", b"0")}:
                return "as in the file"
    return checksum(array)


class _Content(NamedTuple):
    """What tells whether a tensor, an array or a pandas frame has been written."""

    stamp: Any
    copy: Any = Absent

    @classmethod
    def of(cls, value: Any, limits: Limits, among_many: bool = False) -> "_Content":
        if not isinstance(value, torch.Tensor):
            if isinstance(value, np.ndarray):
                size, stamp = value.nbytes, _stamp_of_array(value, limits)
            else:
                stamp = frames.stamp(value) if (size := frames.cost(value)) <= limits.bytes else None
            return cls(stamp, value.copy() if stamp is not None and size <= _COPIED and not among_many else Absent)
        if (
            type(value) not in (torch.Tensor, nn.Parameter)
            or value.layout != torch.strided
            or value.is_inference()
            or value.is_meta
        ):
            return cls(None)
        if among_many:
            return cls(torch_internals.write_stamp(value))
        if value.nbytes <= _COPIED:
            return cls(torch_internals.write_stamp(value), value.detach().clone())
        compared = value.is_cpu and value.nbytes <= limits.bytes
        return cls(checksum(value) if compared else torch_internals.write_stamp(value))

    def differs(self, value: Any, limits: Limits, among_many: bool) -> bool:
        if isinstance(self.copy, torch.Tensor) and isinstance(value, torch.Tensor):
            return not same_bits(self.copy, value) if value.is_cpu else self.stamp != torch_internals.write_stamp(value)
        return self.stamp is not None and self.stamp != _Content.of(value, limits, among_many).stamp


class Node(NamedTuple):
    path: Path
    value: Any
    fields: Any  # a dict; a list for a sequence; None for what is not entered
    among_many: bool  # whether it is inside a large container


def _is_crowded(value: Any, own: Any) -> bool:
    """Whether it is a large container, other than one of datasets."""
    if len(own) <= QUICK.items or not issubclass(type(value), (dict, np.ndarray, *_SEQUENCES)):
        return False
    return not (type(own) is list and issubclass(type(own[0]), Dataset))


def children(own: Any) -> Iterator[tuple[Any, Any]]:
    """The objects among a node's fields, each with its key in a path."""
    for at, (key, child) in enumerate(enumerate(own) if type(own) is list else own.items()):
        if type(child) not in _LEAVES:
            yield key if _is_name(key) else (_NTH, at), child


def walk(
    roots: Mapping[Any, Any], limits: Limits = QUICK, *, code: bool = True, avoid: Collection[tuple[int, Any]] = ()
) -> Iterator[Node]:
    """Each object once, by its shortest path. With `code`, functions, classes and the user's modules are entered.

    No path leads through the fields to `avoid`, each of which is its owner's `id` and a key.
    """
    pending: deque[tuple[Path, Any, bool]] = deque(((name,), root, False) for name, root in roots.items())
    seen = {id(root) for root in roots.values()}
    for module in (root for root in roots.values() if isinstance(root, nn.Module)):
        seen.update(map(id, torch_internals.own_tensors(module)))  # weights and buffers are looked after elsewhere
    while pending:
        path, value, among_many = pending.popleft()
        kind = type(value)
        if not code and issubclass(kind, _CODE):
            continue
        own: Any = list(value) if issubclass(kind, _SEQUENCES) else fields(value)
        if _holds_objects(value) and value.nbytes <= limits.bytes:
            own = get(value, WHOLE)
        yield Node(path, value, own, among_many)
        if not own or kind is set or len(seen) > limits.objects or (id(value), WHOLE) in avoid:
            continue
        if (crowded := _is_crowded(value, own)) and len(own) > limits.items:
            continue
        if len(path) > 1 and issubclass(kind, nn.Module):  # such as a teacher in a closure
            own = own | torch_internals.module_parts(value)
        for key, child in children(own):
            if id(child) not in seen and not (avoid and (id(value), key) in avoid):
                seen.add(id(child))
                pending.append(((*path, key), child, among_many or crowded))


class Record:
    """What could be reached at one moment."""

    def __init__(
        self, roots: Mapping[Any, Any], limits: Limits = QUICK, *, code: bool = True, contents: bool = True
    ) -> None:
        """Without `contents`, writes to tensors and arrays are not looked for."""
        self._limits = limits
        self.nodes = list(walk(roots, limits, code=code))
        kinds = (*_ARRAYS, *frames.kinds())
        arrays = (node for node in self.nodes if contents and issubclass(type(node.value), kinds))
        self._contents = [(node, _Content.of(node.value, limits, node.among_many)) for node in arrays]

    def follow(self, roots: Mapping[Any, dict[str, Any]]) -> None:
        """These dicts have taken the place of the roots with their names. One with a new name was empty."""
        unseen = dict(roots)
        for at, node in enumerate(takewhile(lambda node: len(node.path) == 1, self.nodes)):
            if node.path[0] in unseen:
                self.nodes[at] = node._replace(value=unseen.pop(node.path[0]))
        self.nodes[:0] = [Node((name,), value, {}, False) for name, value in unseen.items()]

    def differences(self) -> list[Difference]:
        """What has changed since."""
        found = []
        for path, owner, before, among_many in self.nodes:
            if type(before) is list:
                items = get(owner, WHOLE) if type(owner) is np.ndarray else owner
                if len(before) != len(items) or not (all(map(is_, before, items)) or all(map(same, before, items))):
                    is_deep = among_many or (type(owner) is np.ndarray and owner.nbytes > QUICK.bytes)
                    found.append(Difference(path, WHOLE, owner, before, list(items), is_deep))
            elif before is not None and not _untouched(before, now := fields(owner) or {}):
                keys = [key for key in before | now if not same(before.get(key, Absent), now.get(key, Absent))]
                is_dict = isinstance(owner, dict)
                moved = is_dict and list(now) != [key for key in before | now if key in now]
                if is_dict and (len(keys) > QUICK.items or not all(map(_is_name, now if moved else keys))):
                    found.append(Difference(path, WHOLE, owner, before, now, among_many))
                else:
                    values = [(ORDER, list(before), list(now))] if moved else []
                    values += [(key, before.get(key, Absent), now.get(key, Absent)) for key in keys]  # type: ignore[misc]
                    found += [Difference(path, key, owner, old, new, among_many) for key, old, new in values]
        for (path, array, _, among_many), content in self._contents:
            if content.differs(array, self._limits, among_many):
                found.append(Difference(path, WHOLE, array, content.copy, array, among_many or content.copy is Absent))
        return found


def _untouched(before: dict[Any, Any], now: dict[Any, Any]) -> bool:
    return len(now) == len(before) and all(map(is_, now.values(), before.values())) and all(map(is_, now, before))


def undo(differences: list[Difference]) -> list[Difference]:
    """Put back what can be put back, and return the rest."""
    lost = [each for each in differences if each.key == WHOLE and each.old is Absent]
    for each in reversed(differences):
        if not (each.key == WHOLE and each.old is Absent):
            assign(each.owner, each.key, each.old)
    return lost
