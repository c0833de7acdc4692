"""Follow the script's state on the chief: find what callbacks change in it, and what training does.

The two are told apart by a look before a callback and a look after it. Large data is read only in a thorough look.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from turret import torch_internals
from turret.data import handles
from turret.distributed.group import WorkerGroup
from turret.distributed.transport import shippable
from turret.errors import TurretError, listed, refusal
from turret.objects.assignments import ON_CHIEF, Assignment, Place, current, with_aliases
from turret.objects.contents import fingerprint
from turret.objects.fields import SCALARS, WHOLE, find, get, is_a, same
from turret.objects.opaque import is_generator
from turret.objects.record import Difference, Record
from turret.objects.walking import is_writer, walk
from turret.seeding import CPU
from turret.state import imports
from turret.state.callback_state import CallbackState
from turret.state.job import Job
from turret.state.ledger import Ledger
from turret.state.places import buffer_roots, data_roots, module_roots, roots
from turret.state.train_state import TrainState

DATA = ("data", "kept", "stream")  # the kinds of roots that loading writes to
_ALWAYS = -1
_RARE = 100  # steps between two calls of a callback, from which each call gets a thorough look


class Script:
    """Between `begin` and `end`, call `watch` before a callback that may change things, and `note` after it."""

    def __init__(self, job: Job, state: TrainState, *, needed: bool) -> None:
        """`needed` says whether there is a worker or a checkpoint to tell. If not, only the data is watched."""
        self._job, self._state, self.needed = job, state, needed
        self.ledger, self.callbacks = Ledger(), CallbackState(state)
        self.workers_fingerprints: Callable[[list[Place]], list[int] | None] = lambda places: None
        self.data_changed = self.has_new_generator = False  # until the caller has dealt with it
        self.changes_by_callbacks = 0  # how many have been found so far
        self.has_views = False  # whether a callback has stored a tensor that shares another's memory
        self.together: dict[Place, frozenset[Place]] = {}  # the places that loading sets along with each
        self.by_forward: set[Place] = set()  # unsent places that a callback has changed only by running the model
        self._record: Record | None = None
        self._between_fits: Record | None = None
        self._functions: list[Difference] | None = None  # the functions of libraries that the job uses
        self._unsent: dict[Place, None] = {}
        self._watched: dict[int, bool] = {}  # the running callbacks, by `id`: whether each gets a thorough look
        self._calls: dict[int, tuple[int, int]] = {}  # by callback: its thorough looks so far, and its latest step
        self._is_unchecked = False  # whether callbacks have run since the last thorough look
        self._while_watching = ExitStack()
        self._thread = threading.current_thread()

    def _roots(self) -> dict[Any, Any]:
        return roots(self._job, self._state) if self.needed else data_roots(self._job)

    def begin(self) -> None:
        """Record the current state as the baseline, after Turret's own work such as deploying a strategy."""
        if self._job.keeps_checkpoints:
            self._recorded()

    def _recorded(self) -> Record:
        if self._record is None:
            self._record = Record(self._roots(), is_writer)
            if self._job.keeps_checkpoints:
                self._record.take_digests(lambda path: path[0].kind not in DATA)
        return self._record

    @property
    def objects(self) -> list[Any]:
        """All that the job holds."""
        return [node.value for node in self._recorded().nodes]

    def end(self) -> None:
        self._while_watching.close()
        self._watched = {}
        if record := self._record:
            self._enter(record.differences(thorough=self._job.keeps_checkpoints))
            replaced = record.replaced(module_roots(self._state.model)) if self.needed else []
            self.ledger.add(replaced, self._state.step, by_callback=True)
        self._record = self._functions = None

    def leave_to_script(self) -> None:
        """Watch the modules after `fit`. A rerun script repeats its changes, but a module's numbers are saved too."""
        self.end()
        if self._job.keeps_checkpoints:
            self._between_fits = Record(module_roots(self._state.model), lambda _: True, contents=False)

    def take_from_script(self) -> None:
        record, self._between_fits = self._between_fits, None
        differences = record.differences() if record else []
        self._enter(
            [each for each in differences if type(each.new) in SCALARS or each.key in torch_internals.MODULE_HOOKS]
        )

    def _enter(self, differences: list[Difference], *, is_narrow: bool = False) -> list[Place]:
        return self.ledger.add(differences, self._state.step, by_callback=False, is_narrow=is_narrow)

    def look(self, *, thorough: bool = False, is_narrow: bool = False) -> None:
        """Enter in the ledger what training has written since the last look."""
        if not (record := self._record) or self._watched:
            return
        differences = record.differences(thorough=thorough)
        late = self._late(differences) if thorough and self._is_unchecked else []
        self._is_unchecked &= not thorough
        self._enter([each for each in differences if not any(each is other for other in late)], is_narrow=is_narrow)
        self._by_callback(late)
        record.accept(differences)

    def look_for_late_changes(self) -> None:
        if self._is_unchecked:
            self.look(thorough=True)

    def _late(self, differences: list[Difference]) -> list[Difference]:
        """Return callbacks' writes to large data that a quick look missed. Raise if another process lacks them."""
        entries = self.ledger.entries
        late = [
            each
            for each in differences
            if each.is_hidden and not (each.place in entries and entries[each.place].by_training)
            if each.path[0].kind not in ON_CHIEF and each.path[1:2] not in (("sampler",), ("batch_sampler",))
        ]
        theirs = self.workers_fingerprints([each.place for each in late]) if late else None
        if theirs is not None:  # all workers make a dataset's own writes, as in `set_epoch`
            missed = late = [
                e for e, mark in zip(late, theirs, strict=True) if mark != fingerprint(get(e.owner, WHOLE))
            ]
        else:
            sources = [each.source for each in self._job.objectives]
            ahead = any(each.loads_ahead and not hasattr(each.dataset, "set_epoch") for each in sources)
            missed = [each for each in late if ahead and each.path[0].kind == "data"]
        if missed and "change" not in self._job.allow:
            self._state.stale = refusal(
                "change",
                f"A callback has written to {listed(list(map(str, missed)))}, which is too large to compare at every "
                "step, so other processes have gone on with the old values, and this state is not saved. Make such a "
                "change in turret.at(...), or at an epoch's end.",
            )
            raise TurretError(self._state.stale)
        return late

    def watch(self, callback: int, *, is_rare: bool) -> None:
        """Watch the callback with this `id`. A frequent one gets thorough looks at first, and after it needs one."""
        looks, step = self._calls.get(callback, (0, self._state.step))
        thorough = is_rare or looks < 2 or self._state.step - step >= _RARE
        self._calls[callback] = looks + (looks != _ALWAYS), self._state.step
        self._watch({callback: thorough})

    def _watch(self, callbacks: dict[int, bool]) -> None:
        thorough = any(callbacks.values())
        if self._watched and (any(self._watched.values()) or not thorough):
            self._watched |= callbacks
            return
        self.note()
        record = self._recorded()
        self.look(thorough=thorough)
        if thorough:
            record.take_digests()
        self._watched, self._is_unchecked = callbacks, not thorough
        self._thread = threading.current_thread()
        if self.needed:
            if self._functions is None:
                self._functions = imports.Names(self._roots()).functions()
            self._while_watching.callback(torch_internals.around_module_calls(self._in_forward))

    def note(self) -> None:
        watched, record = self._watched, self._record
        self._while_watching.close()
        if not (watched and record):
            return
        self._watched = {}
        differences = record.differences(thorough=any(watched.values()))
        buffers = (
            {r: own for r, own in buffer_roots(self._state.model).items() if own is not record.roots.get(r)}
            if self.needed
            else {}
        )
        replaced = record.replaced(buffers)
        if any(each.is_hidden for each in differences):
            self._calls |= dict.fromkeys(watched, (_ALWAYS, self._state.step))
        try:
            self._by_callback(differences + replaced + self._swapped())
        finally:
            record.accept(differences, record.roots | buffers if replaced else None)
            if differences:
                record.take_digests()

    def _swapped(self) -> list[Difference]:
        moved = [each for each in self._functions or () if vars(each.owner).get(each.key) is not each.old]
        found = [each._replace(new=get(each.owner, each.key)) for each in moved]
        found = [each for each in found if imports.is_another(each.old, each.new)]
        self._functions = None if found else self._functions
        return found

    @contextmanager
    def _in_forward(self, module: nn.Module) -> Iterator[None]:
        """Don't attribute to a callback what the model does to itself when called, such as a set-up on first use."""
        record = self._record
        if not (record and record.holds(module) and threading.current_thread() is self._thread):
            yield
            return
        self._by_callback(differences := record.differences())
        record.accept(differences)
        try:
            yield
        finally:
            differences = record.differences()
            places = [place for place in self._enter(differences, is_narrow=True) if place not in self._unsent]
            self._unsent |= dict.fromkeys(places)
            self.by_forward.update(places)
            record.accept(differences)

    def _by_callback(self, differences: list[Difference]) -> None:
        if not differences:
            return
        assert self._record is not None
        # What `score` does to itself is saved as a tower's writes are: a set-up on first use is left out.
        self._enter([each for each in differences if each.path[0].kind == "score"], is_narrow=True)
        differences = [each for each in differences if each.path[0].kind != "score"]
        differences = self._without_reading(handles.remember_opened(self._record, differences))
        handles.spare(differences)
        places = self.ledger.add(differences, self._state.step, by_callback=True)
        self._unsent |= dict.fromkeys(places)
        self.changes_by_callbacks += len(places)
        self.by_forward.difference_update(places)
        in_data = {id(node.value) for node in walk(data_roots(self._job))} if differences else ()
        for each in differences:
            self.data_changed |= each.path[0].kind == "data" or id(each.owner) in in_data
            if type(each.new) not in SCALARS and not is_a(each.new, torch.Tensor):
                self.has_new_generator |= any(is_generator(node.value) for node in walk({0: each.new}))
            for objective in self._job.objectives:
                objective.source.pass_start.spare(each.owner, each.key)

    def _without_reading(self, differences: list[Difference]) -> list[Difference]:
        """Keep or drop together the changes that loading makes: reading an example may open or load another shard."""
        assert self._record is not None
        found, files = {each.place: each for each in differences}, dict[Place, Difference]()
        for first, *rest in handles.sets_of_loading(self._record, differences):
            own = {each.place: each for each in (first, *rest)}
            moved_on = any(type(each.new) in SCALARS and not same(each.old, each.new) for each in rest)
            if shippable.holds_a_handle(first.new):
                files |= own
                if not moved_on:
                    self._check_reopening(first)
            else:
                found |= own
                self.together |= dict.fromkeys(own, frozenset(own))
                self._enter(list(own.values()) if moved_on else [])
        found = {place: each for place, each in found.items() if place not in files}
        if files and any(path[0].kind in ("data", "kept") for path, _ in found):  # such as the path: all open anew
            unopened = self._unopened()
            found |= {at: e._replace(old=unopened.get((id(e.owner), e.key), e.old)) for at, e in files.items()}
        return list(found.values())

    def _unopened(self) -> dict[tuple[int, str], Any]:
        """Return the stand-in for each attribute that belongs to an open file, by its owner's `id` and its name."""
        data = [each.source.given for each in self._job.objectives if not each.source.on_chief] + self._job.kept_data
        return {(id(o), name): value for o in handles.open_parts(data) for name, value in handles.unopened(o).items()}

    def _check_reopening(self, opened: Difference) -> None:
        shard = self._job.shard(WorkerGroup(CPU), "reopened")
        sources = [each.source for each in self._job.objectives if each.name == opened.path[0].owner]
        is_checked = self.needed and opened.path[0].kind == "data" and "change" not in self._job.allow
        if is_checked and not sources[0].reopens_alike(shard):
            raise self.refused(
                f"A callback opened the file `{opened}` on other examples than the dataset itself opens, which neither "
                "the other workers nor a resume can repeat. Change the path that it opens."
            )

    def refused(self, problem: str) -> TurretError:
        return TurretError(refusal("change", problem))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop watching for Turret's own work in a callback. What towers and loading change is not the callback's."""
        watched = self._watched
        self.note()
        try:
            yield
        finally:
            if watched:
                self._watch(watched)

    def values(self, places: Iterable[Place], where: dict[Any, Any] | None = None) -> list[Assignment]:
        """What these places hold now, with any file that the data has opened still closed."""
        if not places:
            return []
        where = where or roots(self._job, self._state)
        found = current(places, where)
        if unopened := self._unopened() if any(each.root.kind in ("data", "kept") for each in found) else {}:
            found = [e._replace(value=unopened.get((id(find(where, e.path)), e.key), e.value)) for e in found]
        found = with_aliases(found, where)
        self.has_views |= any(alias.view for each in found for alias in each.aliases)
        return found

    def unsent(self) -> list[Place]:
        """Return the places that callbacks have changed since the last call, and clear that list."""
        places, self._unsent = self._unsent, {}
        return list(places)
