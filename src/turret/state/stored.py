"""Turn a ledger into the entries of a checkpoint, and back.

Plain data is stored. For other values: a callback's change to the job is stored as a fingerprint that the script must
match after a resume; a first-use set-up is left out with its flags, so that it runs again; the rest becomes `Lost`.
"""

import copy
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from types import GeneratorType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from turret.distributed.transport import shippable
from turret.objects import frames
from turret.objects.assignments import Alias, Assignment, Place, Root, carry_out
from turret.objects.contents import fingerprint, fingerprint_of_code, is_large_map
from turret.objects.fields import SCALARS, WHOLE, Absent, Path, find, get, is_a
from turret.objects.walking import is_writer
from turret.state import first_use
from turret.state.ledger import Entry, Ledger
from turret.state.plain_data import Converter, NotPlainError, SecretError, from_plain
from turret.tensors import placed, with_places
from turret.torch_internals import MODULE_HOOKS

Stored = dict[str, Any]


def marks(key: Any, value: Any) -> Stored:
    """Return fingerprints of a field's data and of its functions, to tell whether the script has rebuilt it."""
    if key in MODULE_HOOKS and value is not Absent:
        value = [hook for _, hook in value]  # their numbers depend on what else has been hooked
    return {"fingerprint": fingerprint(value), "code": fingerprint_of_code(value)}


def matches(stored: Stored, value: Any) -> bool:
    return all(stored.get(name, mark) == mark for name, mark in marks(stored["key"], value).items())


def _plain_path(path: Path) -> Path:
    return tuple(path[0]), *path[1:]


def _path(plain: Path) -> Path:
    return Root(*plain[0]), *plain[1:]


def place_of(stored: Stored) -> Place:
    return _path(stored["path"]), stored["key"]


def _head(each: Assignment) -> Stored:
    return {"path": _plain_path(each.path), "key": each.key}


def modules_in(where: Mapping[Any, Any]) -> dict[str, nn.Module]:
    return {f"module {root.owner}": each for root, each in where.items() if root.kind == "module"}


def with_value(each: Assignment, where: Mapping[Any, Any], device: torch.device, lost_as: str | None = None) -> Stored:
    """Return the entry for an assignment. Raises NotPlainError or SecretError if a checkpoint cannot hold it."""
    if each.value is Absent:
        return _head(each)
    if is_large_map(each.value):
        raise NotPlainError
    homes = [find(where, home) for _, home, view in each.aliases if not view]
    linked = {
        id(home) for home in homes if not is_a(home, (list, dict, set, np.ndarray)) and type(home) is not torch.Tensor
    }
    is_callbacks = each.root.kind == "callback" and type(each.value) not in SCALARS
    converter = Converter(linked, lost_as, originals=modules_in(where) if is_callbacks else None)
    is_written = each.key == WHOLE and is_a(each.value, torch.Tensor)
    name = " ".join(key for key in (*each.path[1:], each.key) if type(key) is str)
    if type(each.value) is str and converter.is_secret(each.value, name):
        raise SecretError
    value = converter.to_plain(each.value.detach() if is_written else each.value, name)
    aliases = [(keys, _plain_path(home), view) for keys, home, view in each.aliases]
    check = {"check": marks(each.key, each.value)} if converter.has_objects else {}
    return _head(each) | {"aliases": aliases, "value": with_places(value, device)} | check


def store(
    ledger: Ledger,
    assignments: list[Assignment],
    where: Mapping[Any, Any],
    device: torch.device,
    step: int,
    *,
    may_be_lost: Callable[[Assignment], bool],
) -> dict[Place, Stored]:
    """Return a checkpoint's entries, by place. `assignments` are the current values at the ledger's places."""
    found: dict[Place, Stored] = {}
    set_ups: list[Entry] = []
    changed_within = {path[:end] for path, _ in ledger.entries for end in range(2, len(path) + 1)}
    for each in assignments:
        entry = ledger.entries[each.place]
        try:
            found[each.place] = with_value(each, where, device)
        except SecretError:
            set_ups.append(entry)
        except NotPlainError:
            is_code = each.key in (*MODULE_HOOKS, "__class__")
            is_handle = not is_code and _is_a_handle(each)
            is_state = entry.repeats or (*each.path, each.key) in changed_within or _has_own_state(each)
            if entry.by_callback and (is_code or not (entry.by_training or is_handle)):
                found[each.place] = _head(each) | marks(each.key, each.value)
            elif is_state and not (is_code or is_handle or entry.by_callback) and may_be_lost(each):
                found[each.place] = with_value(each, where, device, str(each)) | {"lost": True}
            elif is_code or is_handle or not entry.repeats:
                set_ups.append(entry)
    values = {each.place: each.value for each in assignments if each.place in found}
    flags = first_use.flags_of(set_ups, ledger, values, step)
    return {
        place: stored | ({} if ledger.entries[place].by_callback else {"by training": True})
        for place, stored in found.items()
        if place not in flags
    }


def _is_a_handle(each: Assignment) -> bool:
    if is_a(each.value, (nn.Module, Optimizer, LRScheduler, GeneratorType)):
        return False
    return is_writer(each.value) or shippable.holds_a_handle(each.value)


def _has_own_state(each: Assignment) -> bool:
    """Whether the value has state of its own, unlike a helper that is simply rebuilt. A callback's list counts."""
    if each.root.kind == "score" and is_a(each.value, nn.Module):  # such as a reward model that is loaded on first use
        return each.value.training
    is_a_record = each.root.kind == "callback" and is_a(each.value, (list, dict, deque))
    return is_a_record or is_a(each.value, (nn.Module, Iterator))


class Unrestored(NamedTuple):
    stored: Stored
    assignment: Assignment | None  # if the checkpoint has the value, and only its place is missing


def assignment_of(
    stored: Stored, where: Mapping[Any, Any], classes: Mapping[str, type], device: torch.device
) -> Assignment:
    path, key = place_of(stored)
    home = torch.device("cpu") if path[0].kind in ("data", "stream", "kept") else device
    scripted = Absent if (owner := find(where, path)) is Absent else get(owner, key)
    value = from_plain(placed(stored["value"], home), classes, scripted) if "value" in stored else Absent
    value = frames.from_plain(stored["frame"]) if "frame" in stored else value  # as release 0f07712 stored one
    return Assignment(
        path, key, value, tuple(Alias(keys, _path(at), view) for keys, at, view in stored.get("aliases", ()))
    )


def make(ledger: Ledger, each: Assignment, where: Mapping[Any, Any], *, by_callback: bool) -> bool:
    """Make the assignment and enter it in the ledger. Return False if its place does not exist."""
    owner = find(where, each.path)
    old = Absent if owner is Absent else get(owner, each.key)
    if old is owner and hasattr(owner, "shape"):  # a tensor, an array or a frame, which is about to be written
        old = owner.detach().clone() if isinstance(owner, torch.Tensor) else copy.deepcopy(owner)
    if carry_out([each], where):
        return False
    ledger.add_restored(each.place, owner, old, by_callback=by_callback)
    return True


def restore(
    ledger: Ledger,
    entries: list[Stored],
    where: Mapping[Any, Any],
    classes: Mapping[str, type],
    device: torch.device,
    allow: Collection[str],
) -> list[Unrestored]:
    """Restore a checkpoint's entries, and return the ones that the script still has to supply."""
    left = []
    for stored in entries:
        if "fingerprint" in stored:
            left.append(Unrestored(stored, None))
        elif not ("state" in allow and stored.get("lost")):
            try:
                each = assignment_of(stored, where, classes, device)
            except NotPlainError:
                left.append(Unrestored(stored | stored["check"], None))
                continue
            if not make(ledger, each, where, by_callback="by training" not in stored):
                left.append(Unrestored(stored, each))
    return left
