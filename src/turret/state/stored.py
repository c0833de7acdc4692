"""Turn a ledger into the entries of a checkpoint, and back.

Plain data is stored. Of anything else, a callback's change to the job leaves a fingerprint, which the script has to
match after a resume; a set-up on first use is left out with its flags, and so is made again; and the rest is `Lost`.
"""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from turret.cluster.transport import shippable
from turret.objects import frames
from turret.objects.assignments import Alias, Assignment, Place, Root, carry_out
from turret.objects.contents import fingerprint, is_large_map
from turret.objects.fields import WHOLE, Absent, Path, find, get, is_a
from turret.objects.walking import is_writer
from turret.state.ledger import Entry, Ledger
from turret.state.plain_data import Converter, NotPlainError, SecretError, from_plain
from turret.tensors import placed, with_places
from turret.torch_internals import MODULE_HOOKS

Stored = dict[str, Any]


def mark(key: Any, value: Any) -> int:
    """The fingerprint of a field."""
    if key in MODULE_HOOKS and value is not Absent:
        value = [hook for _, hook in value]  # their numbers depend on what else has been hooked
    return fingerprint(value)


def _plain_path(path: Path) -> Path:
    return tuple(path[0]), *path[1:]


def _path(plain: Path) -> Path:
    return Root(*plain[0]), *plain[1:]


def place_of(stored: Stored) -> Place:
    return _path(stored["path"]), stored["key"]


def _head(each: Assignment) -> Stored:
    return {"path": _plain_path(each.path), "key": each.key}


def with_value(each: Assignment, where: Mapping[Any, Any], device: torch.device, lost_as: str | None = None) -> Stored:
    """A NotPlainError or a SecretError if a checkpoint cannot hold it."""
    if each.value is Absent:
        return _head(each)
    if is_large_map(each.value):
        raise NotPlainError
    homes = [find(where, home) for _, home, view in each.aliases if not view]
    linked = {
        id(home) for home in homes if not is_a(home, (list, dict, set, np.ndarray)) and type(home) is not torch.Tensor
    }
    converter = Converter(linked, lost_as)
    is_written = each.key == WHOLE and is_a(each.value, torch.Tensor)
    value = converter.to_plain(each.value.detach() if is_written else each.value, each.key)
    aliases = [(keys, _plain_path(home), view) for keys, home, view in each.aliases]
    check = {"check": mark(each.key, each.value)} if converter.has_objects else {}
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
    """`assignments` are the present values of the ledger's places."""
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
            is_handle = not is_code and (is_writer(each.value) or _holds_a_handle(each.value))
            has_a_life = entry.repeats or (*each.path, each.key) in changed_within or is_a(each.value, nn.Module)
            if entry.by_callback and (is_code or not (entry.by_training or is_handle)):
                found[each.place] = _head(each) | {"fingerprint": mark(each.key, each.value)}
            elif has_a_life and not (is_code or is_handle or entry.by_callback) and may_be_lost(each):
                found[each.place] = with_value(each, where, device, str(each)) | {"lost": True}
            elif is_code or not entry.repeats or is_handle:
                set_ups.append(entry)
    values = {each.place: each.value for each in assignments}
    return {
        place: stored | ({} if ledger.entries[place].by_callback else {"by training": True})
        for place, stored in found.items()
        if not _goes_with(ledger.entries[place], values[place], set_ups, step)
    }


def _holds_a_handle(value: Any) -> bool:
    return not is_a(value, nn.Module) and shippable.holds_a_handle(value)


def _goes_with(entry: Entry, value: Any, set_ups: list[Entry], step: int) -> bool:
    """Whether it is a flag that says that one of these set-ups has been made."""
    root = entry.first.path[0]
    if entry.repeats or entry.by_callback or is_a(value, (float, torch.Tensor, np.ndarray, np.floating)):
        return False
    # Anything but a bool may yet turn out to be a counter, and a callback's may be its best result.
    if type(value) is not bool and (step <= entry.step + 1 or root.kind == "callback"):
        return False
    return any(
        other.look == entry.look
        and (root.kind != "module" or not root.owner or f"{other.first.path[0].owner}.".startswith(f"{root.owner}."))
        for other in set_ups
    )


class Unrestored(NamedTuple):
    stored: Stored
    assignment: Assignment | None  # if the checkpoint has the value, and only its place is missing


def assignment_of(stored: Stored, classes: Mapping[str, type], device: torch.device) -> Assignment:
    path, key = place_of(stored)
    home = torch.device("cpu") if path[0].kind in ("data", "stream", "kept") else device
    value = from_plain(placed(stored["value"], home), classes) if "value" in stored else Absent
    value = frames.from_plain(stored["frame"]) if "frame" in stored else value  # as release 0f07712 stored one
    return Assignment(
        path, key, value, tuple(Alias(keys, _path(at), view) for keys, at, view in stored.get("aliases", ()))
    )


def make(ledger: Ledger, each: Assignment, where: Mapping[Any, Any], *, by_callback: bool) -> bool:
    """Carry it out and enter it, if its place exists."""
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
    """Returns what is left for the script to bring."""
    left = []
    for stored in entries:
        if "fingerprint" in stored:
            left.append(Unrestored(stored, None))
        elif not ("state" in allow and stored.get("lost")):
            try:
                each = assignment_of(stored, classes, device)
            except NotPlainError:
                left.append(Unrestored(stored | {"fingerprint": stored["check"]}, None))
                continue
            if not make(ledger, each, where, by_callback="by training" not in stored):
                left.append(Unrestored(stored, each))
    return left
