"""Save and restore the changes to the script's state, and refuse a resume that lacks some of them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from turret.chief.script import DATA, Script
from turret.data import memory, pass_start
from turret.distributed.group import WorkerGroup
from turret.errors import CheckpointError, listed, refusal
from turret.objects.assignments import Assignment, Place, Root
from turret.objects.fields import WHOLE, Absent, find, is_a, is_library, spelled
from turret.objects.opaque import is_opaque
from turret.objects.walking import is_writer, walk
from turret.seeding import CPU
from turret.state import callback_state, generators, score_state, stored
from turret.state.job import Job
from turret.state.optimizers import export
from turret.state.places import Roots, data_root, iterators_in, module_roots, roots, tower_roots
from turret.state.plain_data import NotPlainError, SecretError, class_name
from turret.state.stored import Stored, Unrestored
from turret.state.train_state import TrainState
from turret.strategies.wrappers import note_scripted


def _seen(each: Assignment, where: Roots) -> Any:
    """Return what code finds at a place. A library that swaps a method for a while may leave it on the instance."""
    return (
        getattr(find(where, each.path), each.key, Absent)
        if each.value is Absent and type(each.key) is str
        else each.value
    )


class ScriptSaver:
    def __init__(self, job: Job, state: TrainState, script: Script) -> None:
        """Create the saver before anything is loaded or trained, since it records the script's objects."""
        self._job, self._state, self._script = job, state, script
        self._classes = self._module_classes()
        self._pending: list[Unrestored] = []  # what the script has yet to bring, after a resume
        self._pending_classes: dict[str, str] = {}
        self._pending_optimizers: dict[str, Any] = {}  # the saved state of callbacks' own optimizers
        self._is_unchecked = False  # whether a resume has yet to be checked
        self._unstorable: dict[tuple[Place, int], Assignment] = {}  # by fingerprint too; for a restart in this process
        for optimizer in state.optimizers.values():
            note_scripted(optimizer)

    def _module_classes(self) -> dict[str, str]:
        return {root.owner: type(module).__name__ for root, module in module_roots(self._state.model).items()}

    def _optimizers_of_score(self) -> dict[str, Optimizer]:
        return score_state.optimizers(self._job, self._state)

    def _all_roots(self) -> Roots:
        return Roots(roots(self._job, self._state) | callback_state.roots(self._state))

    def _places(self, stateful: list[Any]) -> list[Place]:
        """Return the ledger's places that nothing else saves. `stateful` objects save themselves, by `state_dict`."""
        job, state, entries = self._job, self._state, self._script.ledger.entries
        where, own = roots(job, state), set(map(id, stateful))
        own |= {id(each) for each in state.optimizers.values() if type(each).state_dict is not Optimizer.state_dict}
        attributes = [
            name for each in state.optimizers.values() for part in export(each) for name in part["attributes"]
        ]
        exported = {name if isinstance(name, str) else name[1] for name in attributes}
        in_data = any(path[0].kind in DATA and not entry.by_callback for (path, _), entry in entries.items())
        of_towers = {id(node.value) for node in walk(tower_roots(job, state), is_writer)} if in_data else set()

        def is_kept(path: Any, key: Any) -> bool:
            if path[0].kind in DATA:  # loading fills caches, but a tower may write there too
                return id(find(where, path)) in of_towers
            if path[0].kind in ("optimizer", "parameter") and not exported.isdisjoint((*path[1:], key)):
                return False
            return own.isdisjoint(id(find(where, path[:end])) for end in range(1, len(path) + 1))

        return [place for place, entry in entries.items() if entry.by_callback or is_kept(*place)]

    def for_ranks(self) -> list[Assignment]:
        """Return the assignments that make another launched rank's objects equal to the chief's."""
        entries, where = self._script.ledger.entries, roots(self._job, self._state)
        own = {place for place, entry in entries.items() if entry.by_callback or entry.look < 0}
        return self._script.values(own, where) + list(self._pass_starts())

    def _pass_starts(self) -> Iterator[Assignment]:
        for objective in self._job.objectives:
            for each in objective.source.pass_start.values():
                yield each._replace(path=(data_root(objective), *each.path[1:]))

    def save(self, stateful: list[Any], device: torch.device) -> dict[str, Any]:
        """Return the entries of a checkpoint's state that describe the script's and the callbacks' objects."""
        script, state, where = self._script, self._state, self._all_roots()
        script.look(thorough=True)
        script.callbacks.look(thorough=True)
        values = script.values(self._places(stateful))
        of_job = stored.store(
            script.ledger, values, where, device, state.step, may_be_lost=lambda each: each.root.kind not in DATA
        )
        unstored = {
            each.place for each in values if "value" not in of_job.get(each.place, {}) and each.value is not Absent
        }
        dropped = {other for place in unstored for other in script.together.get(place, ())}
        self._unstorable |= {
            (each.place, mark): each
            for each in values
            if (mark := of_job.get(each.place, {}).get("fingerprint")) is not None
        }
        own, steering = script.callbacks.ledger, callback_state.may_steer(state)
        of_callbacks = stored.store(
            own,
            script.values(own.entries, where),
            where,
            device,
            state.step,
            may_be_lost=lambda e: id(where.get(e.root)) in steering or is_a(e.value, (nn.Module, list, dict)),
        )
        starts = []
        for each in self._pass_starts():
            try:
                starts.append(stored.with_value(each, where, CPU))
            except (NotPlainError, SecretError):  # the check of a stream's items shows whether it matters
                continue
        now = dict.fromkeys(self._classes, "") | self._module_classes()
        return {
            "assignments": [each for place, each in of_job.items() if place not in dropped or "fingerprint" in each]
            + [each.stored for each in self._pending],
            "replaced modules": {name: kind for name, kind in now.items() if self._classes.get(name) != kind},
            "callbacks": list(of_callbacks.values()),
            "callbacks' optimizers": {name: each.state_dict() for name, each in script.callbacks.optimizers().items()},
            "score's optimizers": {name: each.state_dict() for name, each in self._optimizers_of_score().items()},
            "pass starts": starts,
            "generators": [((tuple(path[0]), *path[1:]), salt) for path, salt in state.generators.items()],
        }

    def go_back_to_script(self, rest: dict[str, Any]) -> None:
        """Undo the run's changes to the script's objects, before `restore` is called with the same `rest`."""
        script, entries = self._script, self._script.ledger.entries
        script.end()
        script.callbacks.end()
        held = {stored.place_of(each) for each in (*rest.get("assignments", ()), *rest.get("callbacks", ()))}
        script.ledger.entries = {p: e for p, e in entries.items() if e.by_callback or p[0][0].kind not in DATA}
        firsts = [
            entry.first for ledger in (script.ledger, script.callbacks.ledger) for entry in ledger.entries.values()
        ]
        lost = [str(each) for each in firsts if not each.can_be_undone and each.place not in held]
        if lost and "change" not in self._job.allow:
            problem = f"The run has to go back to its checkpoint, but {listed(lost)} has since been written in place"
            raise CheckpointError(
                refusal("change", f"{problem}, and is too large to keep a copy of. Start the script again.")
            )
        script.ledger.undo()
        script.callbacks.ledger.undo()
        script.unsent()

    def restore(self, rest: dict[str, Any], device: torch.device) -> None:
        job, state, script, where = self._job, self._state, self._script, self._all_roots()
        self._restore_generators(rest)
        kinds = (each if is_a(each, type) else type(each) for _, each, *_ in walk(where, is_writer))
        classes: dict[str, Any] = {class_name(kind): kind for kind in kinds if not is_library(kind.__module__)}
        classes |= stored.modules_in(where)
        left = stored.restore(script.ledger, rest.get("assignments", []), where, classes, device, job.allow)
        self._pending = [each for each in left if not self._take_from_memory(each.stored, where)]
        own = [each for each in rest.get("callbacks", []) if stored.place_of(each) not in script.callbacks.lasting]
        stored.restore(script.callbacks.ledger, own, where, classes, device, job.allow)
        for objective in job.objectives:
            starts = [
                each for each in rest.get("pass starts", ()) if stored.place_of(each)[0][0] == data_root(objective)
            ]
            values = [stored.assignment_of(each, where, classes, CPU) for each in starts]
            drawer = objective.source.drawer(job.shard(WorkerGroup(CPU), objective.name))
            objective.source.pass_start.restore(
                drawer, [v._replace(path=(pass_start.ROOT, *v.path[1:])) for v in values]
            )
        generators.note(job, state, is_resumed=True)
        self._pending_classes, self._is_unchecked = rest.get("replaced modules", {}), True
        self._pending_optimizers = rest.get("callbacks' optimizers", {}) | rest.get("score's optimizers", {})

    def _restore_generators(self, rest: dict[str, Any]) -> None:
        state = self._state
        if "generators" in rest:
            state.generators |= {(Root(*path[0]), *path[1:]): salt for path, salt in rest["generators"]}
        else:  # release 0f07712 did not seed a stream's, and the stream has to give the same items again
            state.generators |= {path: None for path in state.generators if path[0].kind == "stream"}
        generators.install(self._job, state)

    def _take_from_memory(self, entry: Stored, where: Roots) -> bool:
        each = self._unstorable.get((stored.place_of(entry), entry.get("fingerprint", -1)))
        is_same = each is not None and stored.matches(entry, each.value)
        return bool(each and is_same and stored.make(self._script.ledger, each, where, by_callback=True))

    def restore_optimizers(self) -> None:
        """Load the state of callbacks' optimizers. Call it before `on_train_start`, and after it for any new ones."""
        for name, optimizer in (self._script.callbacks.optimizers() | self._optimizers_of_score()).items():
            if name in self._pending_optimizers:
                optimizer.load_state_dict(self._pending_optimizers.pop(name))

    def check(self) -> None:
        """Refuse a resume that lacks state. Call it before the first step, once the script could repeat its changes."""
        if not self._is_unchecked:
            return
        job, allow = self._job, self._job.allow
        if (names := self._lacking()) and "change" not in allow:
            raise CheckpointError(
                refusal(
                    "change",
                    f"Before the checkpoint, a callback had changed {listed(names)}, which this run does not have. A "
                    "checkpoint holds plain data, but no module or function. Make the change again in a `train_start` "
                    "callback, if trainer.step says that it is due.",
                )
            )
        if (names := self._iterators()) and "state" not in allow:
            problem = f"The run reads from an iterator in {listed(names)}, whose position no checkpoint holds."
            raise CheckpointError(
                refusal(
                    "state",
                    f"{problem} Draw by the step or the epoch instead, or give its data to an Objective. "
                    "A callback that only looks on can be `readonly`.",
                )
            )
        for objective in () if "dataset" in allow else job.objectives:
            last = self._state.positions.get(objective.name, {}).get("last")
            shard = job.shard(WorkerGroup(CPU), objective.name)
            if last and (cause := memory.lost_in_resume(objective.source, shard, *last)):
                raise CheckpointError(refusal("dataset", f"The run cannot go on as it would have. {cause}"))
        self._pending, self._pending_classes, self._is_unchecked = [], {}, False

    def _iterators(self) -> list[str]:
        job, state, steering = self._job, self._state, callback_state.may_steer(self._state)
        callbacks = {root: each for root, each in callback_state.roots(state).items() if id(each) in steering}
        samplers = [
            o for o in job.objectives if o.source.foreseeable and state.positions.get(o.name, {}).get("from start")
        ]
        return iterators_in(job, tower_roots(job, state) | callbacks) + ["the sampler"] * bool(samplers)

    def _lacking(self) -> list[str]:
        script, where, have = self._script, roots(self._job, self._state), self._module_classes()
        names = [f"model.{name}" for name, kind in self._pending_classes.items() if have.get(name, "") != kind]
        for entry, assignment in self._pending:
            path, key = place = stored.place_of(entry)
            by_callback = "by training" not in entry
            if assignment:  # its place may have come with the script's change. A mended tower may have dropped it.
                is_made = stored.make(script.ledger, assignment, where, by_callback=by_callback)
                is_needed = (by_callback and path[0].kind != "code") or (key == WHOLE and is_opaque(find(where, path)))
                names += [str(assignment)] if is_needed and not is_made else []
            elif (now := script.values([place], where)) and stored.matches(entry, _seen(now[0], where)):
                script.ledger.add_restored(place, find(where, path), now[0].value, by_callback=True)
            else:
                names.append(spelled(path, key))
        return names
