"""Notice that a dataset has opened a file or a connection, so that it can still be shipped as it was before."""

import copy
import weakref
from typing import Any

from turret.cluster.transport import shipping
from turret.reachable import SCALARS, WHOLE, Absent, Difference, Record, assign, fields


def remember_opened(record: Record) -> list[Difference]:
    """Tell `shipping` of the handles that have been opened since the record, and return the other differences."""
    differences, opened = record.differences(), {}
    nodes = {node.path: node.value for node in record.nodes} if differences else {}
    for each in differences:
        in_container = isinstance(each.owner, dict | list)
        was_empty = in_container or each.old is None or each.old is Absent
        if was_empty and each.path[0][1] in ("data", "kept") and shipping.holds_a_handle(each.new):
            holder, key = (nodes.get(each.path[:-1]), each.path[-1]) if in_container else (each.owner, each.key)
            if hasattr(type(holder), "__weakref__") and key in (fields(holder) or ()):
                opened[id(holder)] = holder
    rest = []
    for each in differences:
        container_of = nodes.get(each.path[:-1]) if isinstance(each.owner, dict | list) else None
        if id(container_of) in opened and shipping.holds_a_handle(each.owner):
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


_watched: weakref.WeakSet[Record] = weakref.WeakSet()


def watch(dataset: Any) -> Record:
    """Before loading. Give the record to `remember_opened` afterwards; until it is dropped, `look` does so too."""
    _watched.add(record := Record({("data", "data"): dataset}, code=False, contents=False))
    return record


def look() -> None:
    """Before shipping."""
    for record in list(_watched):
        remember_opened(record)


def spare(differences: list[Difference]) -> None:
    """These are a callback's, and are not to be taken for a part of opening something."""
    changed = {(id(each.owner), each.key): each.new for each in differences if each.key != WHOLE}
    for node in (node for record in _watched for node in record.nodes if isinstance(node.fields, dict)):
        node.fields.update({key: new for (owner, key), new in changed.items() if owner == id(node.value)})
