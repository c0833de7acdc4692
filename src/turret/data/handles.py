"""Notice that a dataset has opened a file or a connection, so that it can still be shipped as it was before."""

import copy
import dis
import weakref
from collections.abc import Iterable
from functools import cached_property, lru_cache
from types import CodeType, FunctionType
from typing import Any

from turret.cluster.transport import shippable, shipping
from turret.reachable import SCALARS, WHOLE, Absent, Difference, Record, assign, fields, is_library, names_in, walk

_watched: weakref.WeakSet[Record] = weakref.WeakSet()


def remember_opened(record: Record) -> list[Difference]:
    """Tell `shipping` of the handles that have been opened since the record, and return the other differences."""
    differences, opened = record.differences(), {}
    nodes = {node.path: node.value for node in record.nodes} if differences else {}
    for each in differences:
        in_container = isinstance(each.owner, dict | list)
        was_empty = in_container or each.old is None or each.old is Absent
        if was_empty and each.path[0][1] in ("data", "kept") and shippable.holds_a_handle(each.new):
            holder, key = (nodes.get(each.path[:-1]), each.path[-1]) if in_container else (each.owner, each.key)
            if hasattr(type(holder), "__weakref__") and key in (fields(holder) or ()):
                opened[id(holder)] = holder
    rest = []
    for each in differences:
        container_of = nodes.get(each.path[:-1]) if isinstance(each.owner, dict | list) else None
        if id(container_of) in opened and shippable.holds_a_handle(each.owner):
            before = copy.copy(each.owner)
            for other in (other for other in differences if other.owner is each.owner):
                assign(before, other.key, other.old)
            shipping.ship_with(container_of, each.path[-1], before)
        elif id(each.owner) in opened and each.key != WHOLE and _is_unset(each.old):  # with it, `opened` or `pid`
            shipping.ship_with(each.owner, each.key, *(() if each.old is Absent else (each.old,)))
        else:
            rest.append(each)
    return rest


def _is_unset(value: Any) -> bool:
    return value is Absent or (type(value) in SCALARS and value in (None, False, -1))


def watch(dataset: Any) -> Record:
    """Before loading. Give the record to `remember_opened` afterwards; until it is dropped, `look` does so too."""
    _watched.add(record := Record({("data", "data"): dataset}, code=False, contents=False))
    return record


def look(datasets: Iterable[Any]) -> bool:
    """Before shipping. Returns whether other workers will have to open something anew."""
    for record in list(_watched):
        remember_opened(record)
    reopens = False
    for _, owner, own, _ in walk(dict(enumerate(datasets)), code=False):
        if not isinstance(own, dict) or isinstance(owner, dict):
            continue
        replaced = shipping.replaced_attributes(owner)
        if not any(shippable.holds_a_handle(own.get(name)) for name in replaced):
            replaced.clear()  # the script has put something else there
        _find_opened(owner, own)
        reopens |= bool(shipping.replaced_attributes(owner))
    return reopens


def _find_opened(owner: Any, own: dict[str, Any]) -> None:
    """The script itself may have been the first to use a dataset, so this goes by its class's code."""
    kind = own.get("__class__")
    if kind is None or is_library(kind.__module__) or not hasattr(kind, "__weakref__"):
        return
    used = _used_in_reading(kind)
    methods = {
        name: _attributes_set_by(each)
        for base in kind.__mro__[::-1]
        for name, each in vars(base).items()
        if name == "__init__" or name in used
    }
    at_first = methods.pop("__init__", frozenset())
    for names in (names & own.keys() for names in methods.values()):
        if opened := [name for name in names if type(own[name]) not in SCALARS and shippable.holds_a_handle(own[name])]:
            for name in (*opened, *(name for name in names if own[name] is True)):
                unset = False if own[name] is True else None
                shipping.ship_with(owner, name, *((unset,) if name in at_first else ()))


def _used_in_reading(kind: type) -> set[str]:
    """The names that loading an example can come to, from method to method."""
    found = ["__getitem__", "__getitems__"]
    for name in found:
        method = getattr(kind, name, None)
        if isinstance(function := getattr(method, "fget", None) or getattr(method, "func", method), FunctionType):
            found += [each for each in names_in(function.__code__) if each not in found]
    return set(found)


@lru_cache(1024)
def _stores(code: CodeType) -> frozenset[str]:
    return frozenset(step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR")


def _attributes_set_by(method: Any) -> frozenset[str]:
    if isinstance(method, cached_property):
        return frozenset([method.attrname or ""])
    function = method.fget if isinstance(method, property) else method
    return _stores(function.__code__) if isinstance(function, FunctionType) else frozenset()


def spare(differences: list[Difference]) -> None:
    """These are a callback's, and are not to be taken for a part of opening something."""
    changed = {(id(each.owner), each.key): each.new for each in differences if each.key != WHOLE}
    for node in (node for record in _watched for node in record.nodes if isinstance(node.fields, dict)):
        node.fields.update({key: new for (owner, key), new in changed.items() if owner == id(node.value)})
