"""Notice that a dataset has opened a file or a connection, so that it can still be shipped as it was before."""

import copy
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from turret.data import loading_code
from turret.distributed.transport import shippable, shipping
from turret.objects.fields import SCALARS, WHOLE, Absent, assign, fields, is_code, is_library
from turret.objects.record import Difference, Record
from turret.objects.walking import Node, walk

_watched: weakref.WeakSet[Record] = weakref.WeakSet()
_UNSET = {bool: False, int: -1}  # by type, for a flag or a number whose first value is not known


def _is_handle(value: Any) -> bool:
    return type(value) not in SCALARS and value is not Absent and shippable.holds_a_handle(value)


def _in_data(each: Difference | Node) -> bool:
    return each.path[0][1] in ("data", "kept")


def _names_used(nodes: Iterable[Node]) -> frozenset[str]:
    kinds = (node.fields.get("__class__") for node in nodes if type(node.fields) is dict)
    return loading_code.names_used(
        frozenset(kind for kind in kinds if isinstance(kind, type) and not is_library(kind.__module__))
    )


def remember_opened(record: Record, of_callback: list[Difference] | None = None) -> list[Difference]:
    """Tell `shipping` of the handles that have been opened since the record, and return the other differences."""
    differences, opened = record.differences() if of_callback is None else of_callback, dict[int, set[str]]()
    nodes = {node.path: node.value for node in record.nodes} if any(map(_in_data, differences)) else {}
    for each in differences:
        in_container = isinstance(each.owner, dict | list)
        was_empty = in_container or each.old is None or each.old is Absent
        if was_empty and _in_data(each) and _is_handle(each.new):
            holder, key = (nodes.get(each.path[:-1]), each.path[-1]) if in_container else (each.owner, each.key)
            kind: type = type(holder)
            if hasattr(kind, "__weakref__") and key in (fields(holder) or ()):
                names = loading_code.set_with(kind, key, _names_used(filter(_in_data, record.nodes)))
                if not names and of_callback is None:  # its code does not tell
                    names = frozenset(d.key for d in differences if d.owner is holder and _is_unset(d.old))
                opened.setdefault(id(holder), set()).update(names, [key])
    rest = []
    for each in differences:
        container_of = nodes.get(each.path[:-1]) if isinstance(each.owner, dict | list) else None
        if id(container_of) in opened and shippable.holds_a_handle(each.owner):
            before = copy.copy(each.owner)
            for other in (other for other in differences if other.owner is each.owner):
                assign(before, other.key, other.old)
            shipping.ship_with(container_of, each.path[-1], before)
        elif each.key in opened.get(id(each.owner), ()) and (each.old is Absent or type(each.old) in SCALARS):
            _ship_with(each.owner, each.key, each.old)
        else:
            rest.append(each)
    return rest


def _is_unset(value: Any) -> bool:
    return value is Absent or (type(value) in SCALARS and value in (None, False, -1))


def _ship_with(owner: Any, name: str, value: Any) -> None:
    shipping.ship_with(owner, name, *(() if value is Absent else (value,)))


def watch(dataset: Any) -> Record:
    """Record a dataset before it loads, for `remember_opened`. While the record lives, `look` checks it too."""
    _watched.add(record := Record({("data", "data"): dataset}, is_code, contents=False))
    return record


def look(datasets: Iterable[Any]) -> bool:
    """Find open handles before shipping. Return whether the other workers will have to open any themselves."""
    return bool(open_parts(datasets))


def open_parts(datasets: Iterable[Any]) -> list[Any]:
    """Return the objects in the datasets that have opened a handle, and register them with `shipping`."""
    for record in list(_watched):
        remember_opened(record)
    nodes = [node for node in walk(dict(enumerate(datasets)), is_code) if isinstance(node.fields, dict)]
    nodes, used = [node for node in nodes if not isinstance(node.value, dict)], _names_used(nodes)
    for _, owner, own, _ in nodes:
        replaced = shipping.replaced_attributes(owner)
        if not any(_is_handle(own.get(name)) for name in replaced):
            replaced.clear()  # the script has put something else there
        _find_opened(owner, own, used)
    return [node.value for node in nodes if shipping.replaced_attributes(node.value)]


def _find_opened(owner: Any, own: dict[str, Any], used: frozenset[str]) -> None:
    """Find handles from the class's code, since the script may have opened them before Turret saw the dataset."""
    kind = own.get("__class__")
    if kind is None or is_library(kind.__module__) or not hasattr(kind, "__weakref__"):
        return
    opened = [name for name in own if loading_code.set_with(kind, name, used) and _is_handle(own[name])]
    for name in {each for handle in opened for each in loading_code.set_with(kind, handle, used)} & own.keys():
        first = loading_code.at_first(kind, name, None if name in opened else _UNSET.get(type(own[name]), own[name]))
        if first is not own[name]:
            _ship_with(owner, name, first)


def unopened(owner: Any) -> dict[str, Any]:
    """Return the values that `owner`'s attributes had before it opened a handle, as `open_parts` last found."""
    replaced = shipping.replaced_attributes(owner)
    return {name: copy.copy(value[0]) if value else Absent for name, value in replaced.items()}


@contextmanager
def closed(owners: list[Any]) -> Iterator[None]:
    """Within this context, `owners` (from `open_parts`) are as they were before they opened anything."""
    changes = [
        (each, name, vars(each).get(name, Absent), new) for each in owners for name, new in unopened(each).items()
    ]
    for owner, name, _, new in changes:
        assign(owner, name, new)
    try:
        yield
    finally:
        for owner, name, old, _ in changes:
            assign(owner, name, old)


def sets_of_loading(record: Record, differences: list[Difference]) -> list[list[Difference]]:
    """For each difference that may be a file or cache set by loading, list it with all that loading sets with it."""
    loaded = [
        each for each in differences if _in_data(each) and type(each.new) not in SCALARS and type(each.key) is str
    ]
    used, found = _names_used(filter(_in_data, record.nodes)) if loaded else frozenset(), []
    for each in loaded:
        kind: type = type(each.owner)
        if names := loading_code.set_with(kind, each.key, used):
            now, changed = fields(each.owner) or {}, {d.key: d for d in differences if d.owner is each.owner}
            alike = {name: each._replace(key=name, old=now[name], new=now[name]) for name in names & now.keys()}
            found.append([each, *(changed.get(name, alike[name]) for name in sorted(alike) if name != each.key)])
    return found


def spare(differences: list[Difference]) -> None:
    """Mark a callback's changes as known, so that they are not mistaken for a part of opening a handle."""
    changed = {(id(each.owner), each.key): each.new for each in differences if each.key != WHOLE}
    for node in (node for record in _watched for node in record.nodes if isinstance(node.fields, dict)):
        node.fields.update({key: new for (owner, key), new in changed.items() if owner == id(node.value)})
