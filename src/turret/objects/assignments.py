"""Repeat an assignment in another process, keeping the value's references to objects that exist there."""

import dataclasses
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from turret.checksums import checksum
from turret.objects.aliases import Memory, View, viewed, write_into
from turret.objects.fields import (
    ORDER,
    SCALARS,
    WHOLE,
    Absent,
    Path,
    assign,
    attributes_of,
    children,
    fields,
    find,
    get,
    is_a,
    is_code,
    replaced,
    spelled,
)
from turret.objects.opaque import is_generator
from turret.objects.walking import walk
from turret.tensors import form
from turret.torch_internals import module_parts

Place = tuple[Path, Any]  # an object's path, and the key of one of its fields
ON_CHIEF = ("stream", "callback", "score")  # the kinds of roots that the other workers do not have


class Root(NamedTuple):
    """The first element of a path, which names the object where the path starts."""

    title: str  # for a message
    kind: str  # "module", "parameter" (or buffer), "optimizer", "code", "data", "kept", "import", or one ON_CHIEF
    owner: str  # which of that kind, such as a module's or an objective's name


class Alias(NamedTuple):
    """A part of an assignment's value that must not be copied, because the same object is also at `home`."""

    keys: Path  # lead from the value to this part
    home: Path
    view: View | None = None  # set if the part is only a view of the tensor at `home`


class Assignment(NamedTuple):
    path: Path
    key: Any
    value: Any
    aliases: tuple[Alias, ...] = ()

    @property
    def root(self) -> Root:
        return self.path[0]

    @property
    def place(self) -> Place:
        return self.path, self.key

    def __str__(self) -> str:
        return spelled(self.path, self.key)


def current(places: Iterable[Place], where: Mapping[Any, Any]) -> list[Assignment]:
    """Return the current value at each place as an assignment, with containers before their contents."""
    in_order = sorted(places, key=lambda place: (len(place[0]), place[1] == ORDER))
    owners = ((path, key, find(where, path)) for path, key in in_order)
    return [Assignment(path, key, get(owner, key)) for path, key, owner in owners if owner is not Absent]


def with_aliases(assignments: list[Assignment], where: Mapping[Any, Any]) -> list[Assignment]:
    """Return the assignments with `aliases` set: parts that are existing objects, or are in an earlier assignment."""
    values = {at: [each.value] for at, each in enumerate(assignments) if each.value is not Absent}
    parts = {at: list(walk({0: value}, is_code)) for at, value in values.items()}
    if not any(len(nodes) > 1 for nodes in parts.values()):
        return assignments
    avoid = {(id(find(where, each.path)), each.key) for each in assignments}
    homes = {node.path: node.value for node in walk(where, avoid=avoid)}
    if any(each.root.kind not in ON_CHIEF for each in assignments):
        homes = {path: value for path, value in homes.items() if path[0].kind not in ON_CHIEF}
    for root, module in where.items():
        own = module_parts(module).items() if root.kind == "module" else ()
        homes |= {(root, name): part for name, part in own if torch.is_tensor(part)}
    by_id, memory = {id(value): path for path, value in homes.items() if can_change(value)}, Memory(homes)
    found = list(assignments)
    for at, nodes in parts.items():
        each, aliases, linked = assignments[at], [], set[Path]()
        place = each.path if each.key == WHOLE else (*each.path, each.key)
        for node in (node for node in nodes if node.fields and type(node.value) is not set):
            if any(node.path[1:length] in linked for length in range(2, len(node.path) + 1)):
                continue
            for key, part in children(node.fields):
                keys = (*node.path[1:], key)  # the first key is the value's index in its wrapper list
                if not can_change(part) or (each.key == WHOLE and len(keys) == 1):
                    continue
                if home := (by_id[id(part)], None) if id(part) in by_id else memory.around(part):
                    aliases.append(Alias(keys[1:], *home))
                    linked.add(keys)
                elif each.root.kind not in ON_CHIEF:
                    by_id[id(part)] = (*place, *keys[1:])
        found[at] = each._replace(aliases=tuple(aliases))
    return found


def can_change(value: Any) -> bool:
    is_data = is_a(value, (torch.Tensor, np.ndarray, list, dict, set, deque)) or is_generator(value)
    return is_data or (attributes_of(value) is not None and not is_code(value))


def _linked(assignment: Assignment, where: Mapping[Any, Any]) -> Any:
    """Return the assignment's value, with each alias's copy replaced by this process's own object."""
    value = assignment.value
    for keys, home, view in assignment.aliases:
        copy, own = find({0: value}, (0, *keys)), find(where, home)
        if own is copy or own is Absent or (view and (own := viewed(own, view, copy)) is None):
            continue
        if copy is None:  # a checkpoint holds only the link
            fits = True
        elif home[0].kind == "module" and len(home) == 2 and home[1] in module_parts(where[home[0]]):  # loaded apart
            fits = torch.is_tensor(own)
            if fits and not view and not isinstance(own, nn.Parameter) and form(own) != form(copy):
                own.data = copy.to(own.device)
        elif isinstance(copy, torch.Tensor | np.ndarray):
            fits = write_into(own, copy)
        else:  # this process's object may have been made by a forward pass or a step
            fits = isinstance(own, type(copy)) and (home[0].kind not in ("module", "optimizer") or _alike(own, copy))
        value = replaced(value, keys, own) if fits else value
    return value


def _alike(one: Any, other: Any) -> bool:
    return checksum(fields(one) or one) == checksum(fields(other) or other)


def carry_out(assignments: Iterable[Assignment], where: Mapping[Any, Any]) -> list[Assignment]:
    """Make the assignments, and return the ones that failed, as when their place does not exist."""
    failed = []
    for each in assignments:
        owner = find(where, each.path)
        try:
            if owner is Absent:
                raise LookupError
            old, value = get(owner, each.key), _linked(each, where)
            if each.aliases or not (_is_plain(old) and _is_plain(value) and repr(old) == repr(value)):  # others hold it
                assign(owner, each.key, value)
        except (LookupError, AttributeError, TypeError, ValueError, RuntimeError):
            failed.append(each)
    return failed


def _is_plain(value: Any, depth: int = 6) -> bool:
    """Whether `value` is a setting: a number or a string, or a small container or record of those."""
    if type(value) in SCALARS:
        return True
    if isinstance(value, SimpleNamespace | Namespace) or dataclasses.is_dataclass(type(value)):
        value = getattr(value, "__dict__", Absent)
    if not depth or type(value) not in (list, tuple, dict) or len(value) > 1000:
        return False
    return all(_is_plain(item, depth - 1) for item in (value.items() if type(value) is dict else value))
