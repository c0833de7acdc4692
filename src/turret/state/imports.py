"""Repeat on the workers whatever the script or a constructor has changed in imported modules on the chief.

The chief lists the globals and class attributes that the job's code can name, with a summary (mark) of each. A worker
compares those with its own import, and is sent what differs, such as a registry's entries or a swapped function.
"""

import importlib
import pickle
import sys
import zlib
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from turret.data.loading_code import instructions
from turret.distributed.transport import shippable
from turret.objects import frames
from turret.objects.assignments import Assignment, Place, Root, can_change
from turret.objects.contents import digest
from turret.objects.fields import (
    LEAVES,
    WHOLE,
    Absent,
    Path,
    assign,
    closure_of,
    fields,
    find,
    get,
    is_a,
    is_code,
    is_library,
    is_name,
    is_runtime,
    names_in,
)
from turret.objects.record import Difference, undo
from turret.objects.walking import is_table, is_writer, walk

Marks = dict[Path, dict[Any, Any]]  # by an object's path, and then by the key of a field
_METHODS = (FunctionType, staticmethod, classmethod, property)
_changed: list[Difference] = []  # on a worker: what the latest job has done to its modules


def _path_of(value: Any) -> Path | None:
    """Return the path of a module, class or function, or None if another process cannot import it by name."""
    is_module = is_a(value, ModuleType)
    home = vars(value).get("__name__") if is_module else value.__module__
    module = sys.modules.get(home) if isinstance(home, str) else None
    if home in ("__main__", "__mp_main__") or not vars(module or Absent).get("__spec__"):
        return None
    path = (Root(home, "import", home), *(() if is_module else value.__qualname__.split(".")))
    found = find({path[0]: module}, path)
    return path if getattr(found, "__func__", found) is value else None


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _package_of(code: Any) -> str:
    return _package(vars(code).get("__name__") if is_a(code, ModuleType) else code.__module__)


class Names:
    """The globals and class attributes that the job's code can name, and what those hold."""

    def __init__(self, roots: dict[Root, Any]) -> None:
        self.values: dict[Path, dict[Any, Any]] = defaultdict(dict)  # by the owner's path, and then by key
        imported: list[Any] = []

        def is_imported(value: Any) -> bool:
            imported.extend([value] if is_code(value) and type(value) is not MethodType and _path_of(value) else ())
            return bool(imported) and imported[-1] is value

        pickled = [node.value for node in walk({n: r for n, r in roots.items() if not is_imported(r)}, is_imported)]
        code = {id(each): each for each in (*imported, *pickled, *set(map(type, pickled))) if is_code(each)}.values()
        self._packages = set(map(_package_of, code))  # a library that only other libraries use is not followed
        self._shipped = {id(value) for value in pickled if can_change(value)}
        self._seen: set[int] = set()
        self._codes: dict[Any, list[CodeType]] = defaultdict(list)  # of the functions, by module
        self._left: dict[Any, set[Any]] = defaultdict(set)  # by root: the names of what cannot be sent
        self._pending: deque[tuple[Path | None, Any, bool]] = deque((None, each, False) for each in code)
        while self._pending:
            self._visit(*self._pending.popleft())

    def _follows(self, module: Any) -> bool:
        if _package(module) == "torch":
            return module in ("torch", "torch._tensor") or str(module).startswith("torch.nn")
        return not is_runtime(module) and (_package(module) in self._packages or not is_library(module))

    def _note(self, path: Path | None, key: Any, value: Any) -> None:
        if type(value) not in LEAVES and is_writer(value):  # each process has its own
            self._left[path and path[0]].add(key)
            return
        is_torchs = path and _package(path[0].owner) == "torch"  # in torch, only code is compared
        if (
            path
            and not is_a(value, ModuleType)
            and (not is_torchs or is_a(value, (*_METHODS, type, BuiltinFunctionType)))
        ):
            self.values[path][key] = value
        if type(value) not in LEAVES and not (is_torchs and not is_a(value, _METHODS)):
            self._pending.append((path and (*path, key), value, path is not None))

    def _visit(self, path: Path | None, value: Any, is_imported: bool) -> None:
        """`is_imported` says whether a worker has it from its own import, rather than from the pickle."""
        if id(value) in self._seen or id(value) in self._shipped or is_a(value, ModuleType):
            return
        self._seen.add(id(value))
        if type(value) is FunctionType:
            self._visit_function(value, is_imported)
        elif is_a(value, type):
            self._pending.extend((None, base, is_imported) for base in value.__bases__)
            own = _path_of(value)
            for name, each in list(vars(value).items()) if self._follows(value.__module__) else ():
                if is_a(each, _METHODS) or not name.startswith(("__", "_abc_")):
                    self._note(own, name, each)
        elif not _is_whole(value):
            own = fields(value)
            by_key = path if _is_by_key(value, own) else None
            for key, each in own.items() if type(own) is dict else enumerate(own or ()):
                if by_key:
                    self._note(by_key, key, each)
                elif is_code(each) or is_a(each, (*_METHODS, tuple, list, partial)):
                    self._pending.append((None, each, is_imported))

    def _visit_function(self, function: FunctionType, is_imported: bool) -> None:
        namespace, names = function.__globals__, names_in(function.__code__)
        home = namespace.get("__name__")
        held = [*closure_of(function).values(), *(function.__defaults__ or ())]
        self._pending.extend((None, each, is_imported) for each in held if is_code(each))
        if not self._follows(home):
            return
        self._codes[home].append(function.__code__)
        if not is_library(home):
            named = (*held, *(namespace.get(name) for name in names))
            self._packages.update(_package_of(each) for each in named if is_code(each))
        module = sys.modules.get(home or "")
        is_shared = module and vars(module) is namespace and (is_imported or is_library(home) or _path_of(function))
        pending = [(_path_of(module) if is_shared else None, namespace)]
        modules = {id(each): each for each in held if is_a(each, ModuleType)}
        pending += [(_path_of(each), vars(each)) for each in modules.values() if self._follows(each.__name__)]
        for path, own in pending:
            for name, value in ((name, own[name]) for name in names if name in own and not name.startswith("__")):
                self._note(path, name, value)
                if is_a(value, ModuleType) and id(value) not in modules and self._follows(vars(value).get("__name__")):
                    modules[id(value)] = value
                    pending.append((_path_of(value), vars(value)))

    def marks(self) -> Marks:
        """Return each value's mark. An object that is also in the job never matches, so workers get a single copy."""
        return {
            path: {
                key: "in the job" if id(value) in self._shipped else mark
                for key, value in own.items()
                if (mark := _mark(value)) is not None
            }
            for path, own in self.values.items()
        }

    def assignments(self, places: Iterable[Place]) -> list[Assignment]:
        """Return assignments for the differing places. Unpicklable values, and their flags, are left to the worker."""
        found, left = [], self._left
        differing = {(*path, key) for path, key in places}
        for *owner, key in sorted(differing, key=repr):
            path, value = tuple(owner), self.values[tuple(owner)][key]
            if any(path[:length] in differing for length in range(2, len(path) + 1)):
                continue
            if shippable.holds_a_handle(value):
                left[path[0]].add(key)
            else:
                found.append(Assignment(path, key, value))
        flags = {
            root: _flags_for(self._codes[root.owner], left[root])
            for root in {each.root for each in found} & left.keys()
        }
        return [each for each in found if each.key not in flags.get(each.root, ())]

    def may_be_a_cache(self, patch: Assignment) -> bool:
        """Whether the value may be just a cache, which a worker can do without."""
        return can_change(patch.value) and id(patch.value) not in self._shipped

    def functions(self) -> list[Difference]:
        """Return the libraries' functions, each as the `Difference` that a callback would make by swapping it."""
        return [
            Difference(path, key, owner, value, value)
            for path, own in self.values.items()
            if is_library(path[0].owner) and is_a(owner := _owner(path), (ModuleType, type))
            for key, value in own.items()
            if is_a(value, (*_METHODS, BuiltinFunctionType)) and _mark(value) is not None
        ]


def _owner(path: Path) -> Any:
    return find({path[0]: sys.modules.get(path[0].owner, Absent)}, path)


def _names(code: CodeType, how: str) -> set[str]:
    """The globals and attributes that code reads or sets. `how` is "LOAD" or "STORE"."""
    return {step.argval for step in instructions(code) if step.opname in (f"{how}_GLOBAL", f"{how}_ATTR")}


def _flags_for(codes: list[CodeType], handles: set[Any]) -> set[str]:
    """Return the names that are both read and set by the functions that set one of the `handles`."""
    codes = [code for code in codes if _names(code, "STORE") & handles]
    read, stored = ({name for code in codes for name in _names(code, how)} for how in ("LOAD", "STORE"))
    return read & stored


def _is_by_key(value: Any, own: Any) -> bool:
    """Whether each of `own`, the fields of `value`, can be compared and set separately."""
    return type(own) is dict and not is_a(value, (*_METHODS, MethodType, partial)) and all(map(is_name, own))


def _is_whole(value: Any) -> bool:
    return is_table(value) or is_a(value, (torch.Tensor, np.ndarray, *frames.kinds()))


def _mark(value: Any, depth: int = 0) -> Any:
    """Return a summary that is equal in all processes with this value; None for Turret's and the compiler's patches."""
    kind = type(value)
    if kind in LEAVES:
        return repr(value) if kind not in (str, bytes) or len(value) < 99 else zlib.crc32(ascii(value).encode())
    if kind is FunctionType:
        home = value.__globals__.get("__name__")
        # A wrapper, such as torch's around an optimizer's step, counts as the function within.
        if _package(home) in ("torch", "turret") and "__wrapped__" in vars(value):
            return _mark(value.__wrapped__, depth)
        if _package(home) == "turret" or str(home).startswith("torch._dynamo"):
            return None
        held = [*closure_of(value).values(), *(value.__defaults__ or ())] if depth < 2 else ()
        plain = (_mark(each, depth + 1) for each in held if type(each) in LEAVES or is_code(each))
        return home, value.__code__.co_qualname, value.__code__.co_firstlineno, *plain
    if is_a(value, (type, BuiltinFunctionType)):
        return value.__module__, value.__qualname__
    if is_a(value, ModuleType):
        return vars(value).get("__name__")
    if _is_whole(value):
        return kind.__name__, repr(getattr(value, "shape", None)), digest(value, None)
    own = None if depth and is_writer(value) else fields(value)
    if own is None and not depth:
        with suppress(Exception):  # such as a path, a date or a dtype
            return zlib.crc32(pickle.dumps(value))
    if own is None or (not depth and _is_by_key(value, own)) or depth > 4:
        return kind.__module__, kind.__qualname__
    parts = [_mark(each, depth + 1) for each in (own if type(own) is list else (*own, *own.values()))]
    if is_a(value, _METHODS) and None in parts[1:]:
        return None
    return kind.__name__, zlib.crc32(ascii(sorted(parts, key=ascii) if is_a(value, set) else parts).encode())


def stand_ins(assignments: Sequence[Assignment]) -> set[int]:
    """Return the `id` of each assigned function that has the name of the one it replaces, as by `functools.wraps`."""
    places = {(*each.path, each.key) for each in assignments if each.root.kind == "import"}
    values = (getattr(each.value, "__func__", each.value) for each in assignments if is_a(each.value, _METHODS))
    return {id(each) for each in values if type(each) is FunctionType and _path_of(each) in places}


def is_another(old: Any, new: Any) -> bool:
    """Whether a function has been swapped, other than by Turret or the compiler."""
    return _mark(new) not in (None, _mark(old))


def differing(marks: Marks) -> list[Place]:
    """On a worker: the places where its own modules differ from the chief's."""
    found = []
    for path, own in marks.items():
        with suppress(Exception):  # the job's pickle reports a module that is needed and cannot be imported
            importlib.import_module(path[0].owner)
        if (owner := _owner(path)) is not Absent:
            now = vars(owner) if is_a(owner, (type, ModuleType)) else fields(owner)
            pairs = (
                ((key, now.get(key, Absent), mark) for key, mark in own.items())
                if type(now) is not list and now is not None
                else ()
            )
            found += [(path, key) for key, value, mark in pairs if _mark(value) != mark]
    return found


def adopt(assignments: list[Assignment]) -> None:
    """On a worker: make the assignments. Containers are filled in place, as other modules may have imported them."""
    for path, key, value, _ in assignments:
        owner = _owner(path)
        old = get(owner, key)
        if (
            type(old) is type(value)
            and is_a(value, (list, set, dict))
            and not all(map(is_name, value) if is_a(value, dict) else [False])
        ):
            owner, key, old, value = old, WHOLE, get(old, WHOLE), get(value, WHOLE)
        with suppress(AttributeError, TypeError):  # it cannot be set, and a replay shows whether that matters
            assign(owner, key, value)
            _changed.append(Difference(path, key, owner, old, value))


def note_changes(assignments: list[Assignment]) -> None:
    """On a worker: record the old values before a callback's changes to imported modules, for `forget` to restore."""
    owners = ((each, _owner(each.path)) for each in assignments if each.root.kind == "import")
    _changed.extend(Difference(each.path, each.key, owner, get(owner, each.key), None) for each, owner in owners)


def forget() -> None:
    """On a worker: restore its modules to their state just after import."""
    undo(_changed)
    _changed.clear()
