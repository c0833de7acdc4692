"""Read from a dataset's bytecode which attributes it sets while it loads an example, and their initial values."""

import dis
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from types import CodeType, FunctionType
from typing import Any

from turret.objects.fields import SCALARS, Absent, names_in

_Steps = tuple[dis.Instruction, ...]


def _methods(kind: type, names: Iterable[str]) -> Iterator[tuple[str, Any, CodeType]]:
    """Yield (name, method, code) for the methods with these names, in the class and in its bases."""
    for name, method in ((name, vars(base)[name]) for name in names for base in kind.__mro__ if name in vars(base)):
        function = method.fget if isinstance(method, property) else getattr(method, "func", method)
        while isinstance(function, FunctionType):
            yield name, method, function.__code__
            function = vars(function).get("__wrapped__")


@lru_cache(1024)
def instructions(code: CodeType) -> _Steps:
    return tuple(dis.get_instructions(code))


@lru_cache(256)
def names_used(kinds: frozenset[type]) -> frozenset[str]:
    """Return the names that loading an example can reach, by following method calls through these classes."""
    found = ["__getitem__", "__getitems__", "__call__"]
    for name in found:
        more = {each for kind in kinds for *_, code in _methods(kind, [name]) for each in names_in(code)}
        found += more.difference(found)
    return frozenset(found)


@lru_cache(4096)
def set_with(kind: type, name: str, used: frozenset[str]) -> frozenset[str]:
    """Return `name` and the attributes that loading sets along with it, such as a flag or a shard's number."""
    methods = list(_methods(kind, used - {"__init__"}))
    leads = [name]  # the attribute, and then the methods that set it, directly or not
    for at, lead in enumerate(leads):
        for title, _, code in methods:
            if title not in leads[1:] and any(_marks(step, lead, is_method=at > 0) for step in instructions(code)):
                leads.append(title)
    cached = [title for title, method, _ in methods if title == name and isinstance(method, cached_property)]
    stored = (_stored_along(instructions(code), leads) for title, _, code in methods if title in leads[1:])
    return frozenset(cached).union(*stored)


def _marks(step: dis.Instruction, lead: str, *, is_method: bool) -> bool:
    return step.opcode in dis.hasname and step.argval == lead and (step.opname == "STORE_ATTR") != is_method


def _stored_along(steps: _Steps, leads: list[str]) -> Iterator[str]:
    """Yield the attributes that the code sets, except under an `if` that has none of the `leads`."""
    marks = [s.offset for s in steps for at, lead in enumerate(leads) if _marks(s, lead, is_method=at > 0)]
    branches = [range(step.offset, step.argval) for step in steps if step.opname.startswith("POP_JUMP")]
    others = [branch for branch in branches if not any(mark in branch for mark in marks)]
    return (s.argval for s in steps if s.opname == "STORE_ATTR" and not any(s.offset in each for each in others))


def at_first(kind: type, name: str, otherwise: Any) -> Any:
    """Return the constant that `__init__` assigns to `name`; `otherwise` for a non-constant; `Absent` if unset."""
    for *_, code in _methods(kind, ["__init__"]):
        steps = instructions(code)
        for at in reversed(range(2, len(steps))):
            if (steps[at].opname, steps[at].argval) == ("STORE_ATTR", name):
                source = steps[at - 2]  # the instruction in between loads `self`
                is_constant = source.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(source.argval) in SCALARS
                return source.argval if is_constant else otherwise
    return Absent
