"""What callbacks change in the objects that towers and data use: find it, repeat it, save it and restore it."""

import copy
import math
import sys
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

from turret import frames, reachable
from turret.aliases import Memory
from turret.cluster.group import WorkerGroup
from turret.cluster.transport import shippable
from turret.data import handles
from turret.errors import CheckpointError, listed, logger, warn_once
from turret.reachable import ORDER, QUICK, SCALARS, THOROUGH, WHOLE, Absent, Difference, Path, Record
from turret.runs import codec
from turret.seeding import CPU
from turret.state.job import Job
from turret.state.places import (
    Alias,
    Assignment,
    Root,
    buffer_roots,
    carry_out,
    data_roots,
    module_roots,
    roots,
    with_aliases,
)
from turret.state.train_state import TrainState
from turret.strategies.wrappers import note_scripted
from turret.tensors import checksum, placed, with_places
from turret.torch_internals import MODULE_HOOKS

_SAVED_BYTES, _SAVED_ITEMS = 64 << 20, 200_000  # of all values in a checkpoint, and of one
_PATIENCE = 20  # a thorough look takes at most a twentieth of the time
_DATA = ("data", "kept")  # the kinds of roots that every worker loads from
_Place = tuple[Path, Any]


class Assignments:
    """On the chief. Call `watch` before a callback, and `note` after it."""

    def __init__(self, job: Job, state: TrainState, *, needed: bool) -> None:
        """`needed` says whether there is a worker or a checkpoint to tell. If not, only the data is watched."""
        self._job, self._state, self.needed = job, state, needed
        self.data_changed = False  # until the caller has dealt with it
        self._record: Record | None = None
        self._first: dict[_Place, Difference] = {}  # of each place that has been changed
        self._latest: dict[_Place, Any] = {}  # the value that a callback last gave it
        self._scratch: set[_Place] = set()  # those that a forward pass writes too
        self._together: dict[_Place, frozenset[_Place]] = {}  # those that loading sets along with it
        self._views: dict[tuple[Path, Path], Any] = {}  # of parameters, by their own path and the parameter's
        self._unsent: dict[_Place, None] = {}
        self._owed: dict[_Place, int] = {}  # the fingerprints of what a checkpoint could not hold
        self._looks: dict[int, int] = {}  # by callback: its thorough ones since it last changed large data
        self._classes = self._module_classes()  # as the script has made them
        self._owed_classes: dict[str, str] = {}
        self._affordable = 0.0  # the `time.monotonic()` from which there is time for another thorough look
        for optimizer in state.optimizers.values():
            note_scripted(optimizer)

    def _module_classes(self) -> dict[str, str]:
        return {root.owner: type(module).__name__ for root, module in module_roots(self._state.model).items()}

    def replaced_modules(self) -> dict[str, str]:
        """By name, the class of each module that is not the script's own; empty for one that has been removed."""
        now = dict.fromkeys(self._classes, "") | self._module_classes()
        return {name: kind for name, kind in now.items() if self._classes.get(name) != kind}

    def watch(self, callback: int, *, is_rare: bool) -> None:
        """Large data is searched around a rare event, a callback's first calls, and one that has changed it.

        Otherwise it is searched when there is time. A callback goes by its `id`.
        """
        if self._record is None:
            began, self._watching = time.monotonic(), partial(self.watch, callback, is_rare=is_rare)
            self._callback = callback
            thorough = is_rare or self._looks.get(callback, 0) < 2 or began >= self._affordable
            where = roots(self._job, self._state) if self.needed else data_roots(self._job)
            self._record = Record(where, THOROUGH if thorough else QUICK)
            if thorough:
                self._looks[callback] = self._looks.get(callback, 0) + 1
                self._affordable = began + 2 * _PATIENCE * (time.monotonic() - began)

    def note(self) -> None:
        record, self._record = self._record, None
        if record and self.needed:  # the callback may have assigned another tensor to a buffer
            record.follow(buffer_roots(self._state.model))
        differences = handles.remember_opened(record, only_loading=False) if record else []
        differences = self._without_reading(record, differences) if record and differences else []
        if not differences:
            return
        handles.spare(differences)
        in_data = {id(node.value) for node in reachable.walk(data_roots(self._job))}
        for each in differences:
            place = each.path, each.key
            if each.key != WHOLE and not reachable.same(self._latest.get(place, each.old), each.old):
                self._scratch.add(place)
            if each.old is Absent and place in self._first and isinstance(each.owner, dict):  # it is now the last
                order = each.path, ORDER
                self._first.setdefault(order, each._replace(key=ORDER, old=list(each.owner)))
                self._unsent[order] = None
            self._first.setdefault(place, each)
            self._unsent[place], self._latest[place] = None, each.new
            self.data_changed |= each.path[0].kind == "data" or id(each.owner) in in_data
            if each.is_deep:
                self._looks[self._callback] = -sys.maxsize

    def _without_reading(self, record: Record, differences: list[Difference]) -> list[Difference]:
        """Reading an example may open or load another shard. What loading sets then goes together, or not at all."""
        found, files = {(each.path, each.key): each for each in differences}, dict[_Place, Difference]()
        for first, *rest in handles.sets_of_loading(record, differences):
            own = {(each.path, each.key): each for each in (first, *rest)}
            moved_on = any(type(each.new) in SCALARS and not reachable.same(each.old, each.new) for each in rest)
            if shippable.holds_a_handle(first.new):
                files |= own
                if not moved_on:
                    self._check_reopening(first)
            else:
                found |= own
                self._together |= dict.fromkeys(own, frozenset(own))
                self._scratch.update(own if moved_on else ())
        found = {place: each for place, each in found.items() if place not in files}
        if files and any(path[0].kind in _DATA for path, _ in found):  # such as the path: all workers open anew
            unopened = self._unopened()
            found |= {
                at: each._replace(old=unopened.get((id(each.owner), each.key), each.old)) for at, each in files.items()
            }
        return list(found.values())

    def _unopened(self) -> dict[tuple[int, str], Any]:
        """By its owner's `id` and its name: what stands in for an attribute that has to do with an open file."""
        data = [each.source.given for each in self._job.objectives if not each.source.on_chief] + self._job.kept_data
        return {(id(o), name): value for o in handles.open_parts(data) for name, value in handles.unopened(o).items()}

    def _check_reopening(self, opened: Difference) -> None:
        shard = self._job.shard(WorkerGroup(CPU), "reopened")
        sources = [each.source for each in self._job.objectives if each.name == opened.path[0].owner]
        if self.needed and opened.path[0].kind == "data" and not sources[0].reopens_alike(shard):
            warn_once(
                self._state.warned,
                "reopened",
                f"A callback opened `{reachable.spelled(opened.path, opened.key)}` on other examples than the dataset "
                "itself opens, which neither the other workers nor a resume can repeat. Change the path that it opens.",
            )

    def include(self, attributes: list[tuple[nn.Module, str, Any]]) -> None:
        """Save these attributes too, which all workers have changed alike. Each comes with its first value."""
        names = {id(module): root for root, module in module_roots(self._state.model).items()} if attributes else {}
        for module, name, old in attributes:
            if root := names.get(id(module)):
                self._first.setdefault(((root,), name), Difference((root,), name, module, old, getattr(module, name)))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Around Turret's own work within a callback, since what towers and loading change is not the callback's."""
        watching = self._record is not None
        self.note()
        try:
            yield
        finally:
            if watching:
                self._watching()

    def _current(self, places: Iterable[_Place]) -> list[Assignment]:
        where = roots(self._job, self._state) if places or self._views else {}
        self._warn_of_stale_views(where)
        in_order = sorted(places, key=lambda place: (len(place[0]), place[1] == ORDER))
        owners = [(path, key, reachable.find(where, path)) for path, key in in_order]
        unopened = self._unopened() if any(path[0].kind in _DATA for path, _ in in_order) else {}
        found = [
            Assignment(path, key, unopened.get((id(owner), key), reachable.get(owner, key)))
            for path, key, owner in owners
            if owner is not Absent
        ]
        self._note_views(found := with_aliases(found, where), where)
        return found

    def _note_views(self, assignments: list[Assignment], where: dict[Root, Any]) -> None:
        for each in assignments:
            for keys, home, view in each.aliases:
                if view and isinstance(reachable.find(where, home), nn.Parameter):
                    path = (*each.path, *(() if each.key == WHOLE else (each.key,)), *keys)
                    self._views[path, home] = reachable.find(where, path)

    def _warn_of_stale_views(self, where: dict[Root, Any]) -> None:
        """A strategy may move the weights whenever it starts or stops."""
        self._views = {paths: view for paths, view in self._views.items() if reachable.find(where, paths[0]) is view}
        for (path, home), view in self._views.items():
            if not Memory({home: reachable.find(where, home)}).around(view):
                warn_once(
                    self._state.warned,
                    "stale view",
                    f"A callback made `{reachable.spelled(path)}` a view of `{reachable.spelled(home)}`, whose memory "
                    "has since moved, so it no longer follows that parameter. Store the parameter itself, not its "
                    "`.data` or `.detach()`, or else a clone.",
                )

    def unsent(self) -> list[Assignment]:
        """Those since the last such question."""
        places, self._unsent = self._unsent, {}
        return self._current(places)

    def all(self) -> list[Assignment]:
        return self._current(self._first)

    def saved(self, device: torch.device) -> list[dict[str, Any]]:
        entries, room, unsaved = dict[_Place, Any](), _SAVED_BYTES, set[_Place]()
        for each in self.all():
            entry: dict[str, Any] = {"path": (tuple(each.root), *each.path[1:]), "key": each.key}
            place = each.path, each.key
            frame = frames.to_plain(each.value) if isinstance(each.value, frames.kinds()) else None
            if each.value is Absent:
                entries[place] = entry
            elif (size := _bytes_to_save(each._replace(value=frame) if frame else each)) <= room:
                entry["aliases"] = [(keys, (tuple(home[0]), *home[1:]), view) for keys, home, view in each.aliases]
                entries[place] = entry | ({"frame": frame} if frame else {"value": with_places(each.value, device)})
                room -= int(size)
            else:
                overwritten = each.key != WHOLE and not reachable.same(self._latest.get(place, each.value), each.value)
                # Neither what a forward pass leaves on a module nor a logger's open file is a setting.
                if not (overwritten or place in self._scratch or shippable.holds_a_handle(each.value)):
                    entries[place] = entry | {"fingerprint": _fingerprint(each.key, each.value)}
                unsaved |= self._together.get(place, frozenset())
        return [entry for place, entry in entries.items() if place not in unsaved or "fingerprint" in entry]

    def undo(self) -> None:
        """Go back to the script's objects."""
        if lost := reachable.undo(list(self._first.values())):
            names = [reachable.spelled(each.path) for each in lost]
            logger.warning(
                "A callback wrote to %s in place, which going back to a checkpoint cannot undo.", listed(names)
            )
        self._first, self._latest, self._unsent, self._owed = {}, {}, {}, {}

    def restore(self, entries: list[dict[str, Any]], replaced_modules: dict[str, str], device: torch.device) -> None:
        """Make the changes that `saved` gave."""
        self._owed_classes = replaced_modules
        where = roots(self._job, self._state)
        for entry in entries:
            path, key = (Root(*entry["path"][0]), *entry["path"][1:]), entry["key"]
            if "fingerprint" in entry:
                self._owed[path, key] = entry["fingerprint"]
                continue
            home = device if path[0].kind in ("module", "parameter", "optimizer") else CPU
            value = placed(entry["value"], home) if "value" in entry else Absent
            value = frames.from_plain(entry["frame"]) if "frame" in entry else value
            aliases = [Alias(keys, (Root(*at[0]), *at[1:]), view) for keys, at, view in entry.get("aliases", ())]
            owner = reachable.find(where, path)
            old = Absent if owner is Absent else reachable.get(owner, key)
            if old is owner and hasattr(owner, "shape"):  # a tensor, an array or a frame, which is about to be written
                old = owner.clone() if isinstance(owner, torch.Tensor) else copy.deepcopy(owner)
            if carry_out(made := [Assignment(path, key, value, tuple(aliases))], where):
                self._owed[path, key] = _fingerprint(key, value)
            else:
                self._first[path, key] = Difference(path, key, owner, old, value)
                self._note_views(made, where)

    def warn_of_lost(self) -> None:
        """After a resume, once the script has had its chance to repeat what the checkpoint could not hold."""
        owed, self._owed = self._owed, {}
        now = {(each.path, each.key): each.value for each in self._current(owed)}
        lost = [place for place, mark in owed.items() if _fingerprint(place[1], now.get(place, Absent)) != mark]
        where = roots(self._job, self._state) if now else {}
        for (path, key), value in now.items():  # so that the next checkpoint tells of it too
            if (path, key) not in lost:
                self._first.setdefault((path, key), Difference(path, key, reachable.find(where, path), value, value))
        classes, self._owed_classes = self._owed_classes, {}
        have = self._module_classes() if classes else {}
        names = [f"model.{name}" for name, kind in classes.items() if have.get(name, "") != kind]
        if names := names + [reachable.spelled(*place) for place in lost]:
            logger.warning(
                "Before the checkpoint, a callback had changed %s, which this run does not have. A checkpoint holds "
                "only plain values and tensors. Make the change again in a `train_start` callback, if trainer.step "
                "says that it is due.",
                listed(names),
            )


def _bytes_to_save(assignment: Assignment) -> float:
    """Of its tensors and arrays; infinite if a checkpoint is not to hold it."""
    if assignment.root.kind == "code" and assignment.key == WHOLE and isinstance(assignment.value, list):
        return math.inf  # the script's own list, which it may be collecting results in
    nodes = list(islice(reachable.walk({0: assignment.value}, THOROUGH, code=False), _SAVED_ITEMS))
    arrays = [n.value for n in nodes if isinstance(n.value, torch.Tensor | np.ndarray) and not _is_sparse(n.value)]
    keys = [key for node in nodes if isinstance(node.value, dict) for key in node.value]
    size = sum(array.nbytes for array in arrays)
    if sum(len(node.fields or ()) for node in nodes) >= _SAVED_ITEMS or size > _SAVED_BYTES:
        return math.inf
    linked = {id(reachable.find({0: assignment.value}, (0, *alias.keys))) for alias in assignment.aliases}
    new = [array for array in arrays if isinstance(array, torch.Tensor) and id(array) not in linked]
    is_new = any(isinstance(array, nn.Parameter) for array in new)
    if (is_new and assignment.key != WHOLE) or any(isinstance(key, torch.Tensor) for key in keys):
        return math.inf  # it would come back as a copy
    is_written = assignment.key == WHOLE and isinstance(assignment.value, torch.Tensor)
    if not is_written and any(not name.startswith("_") for tensor in new for name in vars(tensor)):
        return math.inf  # it would come back without its attributes
    try:
        codec.encode(assignment.value, "", {})
    except CheckpointError:
        return math.inf
    return size


def _is_sparse(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout != torch.strided


def _fingerprint(key: Any, value: Any) -> int:
    """A number that a value has again if the script makes it again."""
    if key in MODULE_HOOKS and value is not Absent:
        value = [hook for _, hook in value]  # their numbers depend on what else has been hooked
    marks = []
    for node in reachable.walk({0: [value]}, THOROUGH, code=False):
        own = node.fields.values() if isinstance(node.fields, dict) else node.fields or ()
        marks.append([v if type(v) in SCALARS else getattr(v, "__qualname__", type(v).__qualname__) for v in own])
        if isinstance(node.value, frames.kinds()):
            marks.append([frames.fingerprint(node.value)])
        elif isinstance(node.value, torch.Tensor | np.ndarray) and not getattr(node.value, "requires_grad", False):
            marks.append([checksum(node.value.cpu() if isinstance(node.value, torch.Tensor) else node.value)])
    return zlib.crc32(ascii(marks).encode())
