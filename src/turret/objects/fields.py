"""Read and set the parts of any object, without running its code.

An object's *fields* are its attributes, a dict's items, a list's elements, or the variables that a function uses.
A *path* is a root's name followed by keys of fields, and means the same place in every process.
"""

import site
import sys
import sysconfig
from argparse import Namespace
from collections import ChainMap, OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import islice
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from turret import torch_internals
from turret.checksums import checksum
from turret.objects import frames, opaque

Path = tuple[Any, ...]
WHOLE = ()  # the key for all the content of a container, a tensor, an array, a pandas frame or an opaque object
ORDER = ("the order of the keys",)  # the key under which a dict's key order is read and set
SCALARS = frozenset({bool, int, float, str, type(None)})
LEAVES = SCALARS | {bytes, complex, range}
SEQUENCES = (list, tuple, deque, set)

_NTH = "the item number"  # in a path, with an index: the value under a key that is an object
_ATTRIBUTES = ("the attributes",)  # the key of the `__dict__` of a subclass of dict
_PLAIN_OBJECTS = (SimpleNamespace, Namespace, UserDict, UserList, ChainMap)
_WRAPPED = {staticmethod: "__func__", classmethod: "__func__", property: "fget", cached_property: "func"}
_RUNTIME = frozenset({*sys.stdlib_module_names, "turret", "numpy", "pandas", "tqdm"}) - {"__main__"}
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


class Absent:
    """The value of a field that does not exist."""


def is_a(value: Any, kinds: Any) -> bool:
    """Like `isinstance`, but never reads `__class__`, which would make a lazy proxy load."""
    return issubclass(type(value), kinds)


def is_code(value: Any) -> bool:
    return is_a(value, (type, FunctionType, MethodType, ModuleType))


def is_runtime(module: str | None) -> bool:
    """Whether this module's objects, such as loggers, threads or trainers, hold internals and not the user's state."""
    return (module or "").partition(".")[0] in _RUNTIME or (module or "").startswith("torch._")


def is_library(module: str | None) -> bool:
    """Whether the module of this name is installed, rather than a script or a part of the user's project."""
    if (module or "").partition(".")[0] in ("torch", "turret", "builtins"):
        return True
    file = getattr(sys.modules.get(module or ""), "__dict__", {}).get("__file__")
    return module != "__main__" and (file.startswith(_LIBRARIES) if file else module in sys.modules)


@lru_cache(1 << 16)
def names_in(code: CodeType) -> tuple[str, ...]:
    """Return the global and attribute names that `code` uses, including those of its inner functions."""
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in names_in(constant))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


def closure_of(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is empty
            found[name] = cell.cell_contents
    return found


def _variables(function: FunctionType) -> dict[str, Any]:
    """Return the variables that a function uses. For a library's function, only its closure or what it wraps."""
    namespace = function.__globals__
    if is_library(home := namespace.get("__name__")):
        if "__wrapped__" in vars(function):
            return {"__wrapped__": vars(function)["__wrapped__"]}
        return closure_of(function) if "<locals>" in function.__qualname__ and not is_runtime(home) else {}
    found = {name: namespace[name] for name in names_in(function.__code__) if name in namespace}
    return (
        found
        | closure_of(function)
        | {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
    )


def readers(function: FunctionType) -> list[Callable[[], Any]]:
    """Return C-level getters whose results change whenever the function's fields do. Empty cells raise ValueError."""
    names = () if is_library(function.__globals__.get("__name__")) else names_in(function.__code__)
    own, cells = _variables(function), zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return [
        *(partial(function.__globals__.get, name, Absent) for name in names),
        *(partial(getattr, cell, "cell_contents") for name, cell in cells if name in own),
        *(partial(getattr, function, name, None) for name in ("__defaults__", "__kwdefaults__", "__wrapped__")),
    ]


def builtin_of(container: Any) -> Any:
    """Return the container's built-in base class. A subclass's own methods may have side effects, such as imports."""
    kinds = (OrderedDict, dict, *SEQUENCES)
    return type(container) if type(container) in kinds else next(kind for kind in kinds if is_a(container, kind))


def items_of(container: Any) -> Any:
    """Return a shallow copy of the items: a dict for a dict, and otherwise a list."""
    if type(container) is np.ndarray:
        return container.ravel().tolist()
    kind = builtin_of(container)
    return list(kind.__iter__(container)) if kind in SEQUENCES else dict(kind.items(container))


@lru_cache(4096)
def slots_of(kind: type) -> list[tuple[str, Any]]:
    slotted = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    found = {name: member for own in slotted for name, member in own.items() if type(member) is MemberDescriptorType}
    return sorted(found.items())


def attributes_of(value: Any) -> dict[str, Any] | None:
    """The live `__dict__`, if there is one."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


def holds_objects(value: Any) -> bool:
    """Whether `value` is a NumPy array of objects, which is treated as a list."""
    return type(value) is np.ndarray and value.dtype == object


def fields(value: Any) -> Any:
    """Return a shallow copy of the fields: a list for a sequence, else a dict. None if `value` is not looked into."""
    kind: Any = type(value)
    if kind is torch.Tensor or kind is nn.Parameter:  # a subclass's `__dict__` holds its internals
        return dict(vars(value))
    if issubclass(kind, nn.Module):
        return torch_internals.module_fields(value) | {"__class__": kind}
    if issubclass(kind, dict):
        own = attributes_of(value)
        return items_of(value) | ({_ATTRIBUTES: own} if own and own is not value else {})
    if issubclass(kind, SEQUENCES) or holds_objects(value):
        return items_of(value)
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
        if is_library(value.__module__ if is_class else vars(value).get("__name__")):
            return None
        own = {k: v for k, v in vars(value).items() if type(v) is FunctionType or not k.startswith(("__", "_abc_"))}
        return own | {"__bases__": value.__bases__} if is_class else own
    if issubclass(kind, torch.optim.Optimizer):
        return torch_internals.optimizer_attributes(value) | {"__class__": kind}
    if (is_runtime(kind.__module__) and kind not in _PLAIN_OBJECTS) or issubclass(kind, torch.Tensor):
        return None
    slots = {}
    for name, member in slots_of(kind):
        with suppress(AttributeError):
            slots[name] = member.__get__(value)
    own = attributes_of(value)
    return (slots or None) if own is None else {**own, **slots, "__class__": kind}


def is_name(key: Any) -> bool:
    """Whether a dict's key means the same in every process."""
    return type(key) in SCALARS or (type(key) is tuple and bool(key) and all(map(is_name, key)))


def keyed(own: Any) -> Iterator[tuple[Any, Any]]:
    """Yield (key in a path, value) for each item of `own`, which is a result of `fields`."""
    if type(own) is list:
        return enumerate(own)
    return ((key if is_name(key) else (_NTH, at), child) for at, (key, child) in enumerate(own.items()))


def children(own: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the pairs of `keyed(own)` whose values are not `LEAVES`, such as numbers and strings."""
    return (pair for pair in keyed(own) if type(pair[1]) not in LEAVES)


def get(owner: Any, key: Any) -> Any:
    """A field's value, or `Absent`."""
    if key == WHOLE:
        if is_a(owner, (dict, *SEQUENCES)) or holds_objects(owner):
            return items_of(owner)
        return opaque.state(owner) if opaque.is_opaque(owner) else owner
    if holds_objects(owner):
        return owner.flat[key] if key in range(owner.size) else Absent
    if is_a(owner, (list, tuple, deque)):
        kind = builtin_of(owner)
        return kind.__getitem__(owner, key) if type(key) is int and key < kind.__len__(owner) else Absent
    if is_a(owner, dict):
        if key == ORDER:
            return list(items_of(owner))
        if type(key) is tuple and key[0] == _NTH:
            return next(islice(builtin_of(owner).values(owner), key[1], None), Absent)
        return attributes_of(owner) if key == _ATTRIBUTES else dict.get(owner, key, Absent)
    if is_a(owner, (type, ModuleType)) and key != "__bases__":
        return vars(owner).get(key, Absent)
    parts = torch_internals.module_parts(owner) if is_a(owner, nn.Module) else {}
    own = fields(owner)
    return (parts | own if type(own) is dict else parts).get(key, Absent)


def find(roots: Mapping[Any, Any], path: Path) -> Any:
    """Return the object that `path` leads to, or `Absent`."""
    found = roots.get(path[0], Absent)
    for key in path[1:]:
        found = Absent if found is Absent else get(found, key)
    return found


def assign(owner: Any, key: Any, value: Any) -> None:
    """Set a field, or with `Absent` delete it."""
    if key == WHOLE:
        _fill(owner, value)
    elif is_a(owner, dict):
        _set_item(owner, key, value)
    elif is_a(owner, nn.Module) and key != "__class__":
        torch_internals.set_module_field(owner, key, *(() if value is Absent else (value,)))
    elif type(owner) is FunctionType and key in owner.__code__.co_freevars:
        cell = (owner.__closure__ or ())[owner.__code__.co_freevars.index(key)]
        delattr(cell, "cell_contents") if value is Absent else setattr(cell, "cell_contents", value)
    elif type(owner) is FunctionType and key not in ("__defaults__", "__kwdefaults__"):
        if key not in names_in(owner.__code__):
            raise LookupError(key)
        _set_item(owner.__globals__, key, value)
    elif value is Absent:
        with suppress(AttributeError):
            delattr(owner, key)
    elif is_code(owner):
        setattr(owner, key, value)
    else:
        object.__setattr__(owner, key, value)


def _set_item(owner: Any, key: Any, value: Any) -> None:
    kind = builtin_of(owner)
    if key == ORDER:
        items = items_of(owner)
        _fill(
            owner,
            {name: item for name, item in items.items() if name not in set(value)}
            | {name: items[name] for name in value if name in items},
        )
    elif key == _ATTRIBUTES:
        _fill(vars(owner), {} if value is Absent else dict(value))
    elif value is not Absent:
        kind.__setitem__(owner, key, value)
    elif dict.__contains__(owner, key):
        kind.__delitem__(owner, key)


def _fill(owner: Any, value: Any) -> None:
    if is_a(owner, torch.Tensor) and owner.shape == value.shape:
        owner.detach().copy_(value.detach())
    elif is_a(owner, torch.Tensor):
        owner.data = value.to(owner.device, copy=True)
    elif holds_objects(owner):
        owner[...] = np.fromiter(value, object).reshape(owner.shape)
    elif is_a(owner, np.ndarray):
        if owner.dtype.hasobject or checksum(owner) != checksum(value):  # a memory map may have these values already
            owner[...] = value
    elif is_a(owner, frames.kinds()):
        frames.overwrite(owner, value)
    elif is_a(owner, dict):
        (kind := builtin_of(owner)).clear(owner)
        for key, item in value.items():
            if key != _ATTRIBUTES:
                kind.__setitem__(owner, key, item)
    elif is_a(owner, (list, deque, set)):
        (kind := builtin_of(owner)).clear(owner)
        (set.update if kind is set else kind.extend)(owner, value)
    else:
        opaque.load(owner, value)


def replaced(value: Any, keys: Path, new: Any) -> Any:
    """Return `value` with `new` at the place that `keys` lead to. Tuples are rebuilt; all else changes in place."""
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
        assign(value, list(items_of(value))[key[1]] if type(key) is tuple and key[0] == _NTH else key, child)
    return value


def spelled(path: Path, key: Any = WHOLE) -> str:
    """Format a place for a message. A root's name is a tuple whose first item is its title."""
    hidden = (
        "",
        "__class__",
        "__self__",
        "__func__",
        "__wrapped__",
        "__kwdefaults__",
        "fget",
        WHOLE,
        ORDER,
        _ATTRIBUTES,
    )
    keys = [each for each in (path[0][0], *path[1:], key) if each not in hidden]
    return "".join(f".{each}" if isinstance(each, str) else f"[{each!r}]" for each in keys).removeprefix(".")


def same(one: Any, other: Any) -> bool:
    """Whether a field is unchanged: the same object, or an equal number, string or tuple of such."""
    if one is other:
        return True
    if type(one) is tuple and type(other) is tuple:
        return len(one) == len(other) and all(map(same, one, other))
    return type(one) is type(other) and type(one) in LEAVES and one == other
