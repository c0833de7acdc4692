"""Decide how each update is made: eagerly, eagerly under watch, or by a replay. All workers decide alike.

A batch's signature is all of it but its tensors' values: their shapes, dtypes and strides, and any numbers.
Batches of one signature get a plain update, which may fill caches, two under watch, and then a capture under watch.

A replay is stale if the tower has changed in a way that Turret cannot see. So a replayed step is unchecked until
the tower is traced again: in a watched update, or by `check`, as before a save.
"""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count
from typing import Any, NoReturn

import torch

from turret.cuda_graphs import hazards
from turret.cuda_graphs.guards import Guards
from turret.cuda_graphs.hazards import Hazard
from turret.cuda_graphs.recording import Control, Recording, hazard_now
from turret.cuda_graphs.trace import Trace
from turret.cuda_graphs.watch import Watch
from turret.data.source import Batch
from turret.distributed.group import WorkerGroup
from turret.errors import TowerError, warn_once
from turret.objects.fields import SCALARS
from turret.objects.trees import branches, moves_its_own_way
from turret.out_of_memory import is_out_of_memory, let_go
from turret.state.buffers import Buffers
from turret.state.job import Job
from turret.state.loss_scale import LossScale
from turret.state.train_state import TrainState
from turret.step.objective import ActiveObjective
from turret.step.stats import Stats
from turret.step.towers import StepContext
from turret.step.update import update
from turret.tensors import is_dense
from turret.tower.lines import Line, first_to_change

SIGNATURES = 8  # the most batch signatures per objective that get graphs
_FIRST_INTERVAL, _LONGEST_INTERVAL = 100, 3200  # updates between two watched updates. It doubles each time.
_FREQUENT = 500  # updates between two calls of a callback
_WATCHED = 2
_REMEMBERED = 64  # signatures
_WORTHWHILE = 20  # replays that it takes to repay the cost of a capture
_ODD, _UNLOADED = -1, -2  # in place of a signature's number

Probe = Callable[[], object]
Update = Callable[[StepContext, Control], Stats]


@dataclass
class _Signature:
    """What is known of the updates on batches of one signature."""

    watched: int = 0
    trace: Trace | None = None
    recording: Recording | None = None
    interval: int = _FIRST_INTERVAL
    unchecked: list[int] = field(default_factory=list)  # the steps that were replayed since the tower was last traced
    latest: tuple[ActiveObjective, Batch, StepContext] | None = None  # the inputs of the last such step


class GraphRunner:
    def __init__(self, job: Job, state: TrainState, group: WorkerGroup, buffers: Buffers, undo: ExitStack) -> None:
        undo.callback(self._forget_all)
        self._may_have_changed = False  # whether the user's code has run since the guards were compared
        self._state = state
        self._group = group
        self._look = partial(Guards, job, state, buffers)
        self._guards: Guards | None = None
        self._signatures: dict[str, dict[Hashable, _Signature]] = {objective.name: {} for objective in job.objectives}
        self._numbers: dict[Hashable, int] = {}  # a number for each of this worker's signatures
        self._new_numbers = count()
        self._scales: dict[str, tuple[float, float]] = {}
        self._eager: set[str] = set()  # objectives that are known not to be replayable
        self._unlocated: dict[str, tuple[Hazard, Probe | None]] = {}  # hazards whose line is still unknown
        self._replays = 0  # since the graphs were last dropped
        self._wasted = 0  # how often in a row they were dropped before they had repaid their capture
        self._rest = 0  # updates until the next try
        self._shown = 0  # updates in a row from which a callback wanted exposed tensors or gradients
        self._has_looked = True  # whether the guards were compared just before the latest replay
        self._missed: str | None = None  # a change made between replays, and noticed only afterwards
        self._harmless: set[int] = set()  # the callbacks that have run since the guards last changed
        self._stale: TowerError | None = None

    def choose(
        self, objective: ActiveObjective, batch: Batch, is_shown: bool, synchronous: bool, eager: Update
    ) -> Update:
        """Return the function that makes this update. `eager` is the one that uses no graphs. Collective."""
        if self._stale:
            raise self._group.together(self._stale)
        if objective.name not in self._eager and (hazard := hazards.of_options(objective)):
            self._give_up(objective, hazard)
        self._drop_graphs_of_eager()
        if objective.name in self._unlocated and not synchronous:
            self._may_have_changed = True
            return partial(self._locate, objective, eager)
        if len(self._eager) == len(self._signatures):
            return eager
        self._note_shown(is_shown)
        batch = batch._replace(micro_batches=list(map(objective.towers.trimmed, batch.micro_batches)))
        signature = (
            None if synchronous or is_shown or objective.name in self._eager else self._signature_of(objective, batch)
        )
        if signature and signature.recording and len(signature.unchecked) < signature.interval - 1:
            return partial(self._replay, objective, batch, signature)
        self._look_back()
        self._may_have_changed = True
        if signature and not signature.recording and signature.watched >= _WATCHED:
            return partial(self._capture, objective, batch, signature)
        first_try = partial(self._watch, objective, batch, signature) if signature else eager
        return partial(self._beside_graphs, objective, first_try, eager)

    def _note_shown(self, is_shown: bool) -> None:
        self._shown = self._shown + 1 if is_shown else 0
        if self._shown == _WORTHWHILE:
            self._warn(
                "shown",
                "Every step runs eagerly, because a callback wants exposed tensors or gradients from it. "
                "Make that callback due less often.",
            )

    def _signature_of(self, objective: ActiveObjective, batch: Batch) -> _Signature | None:
        """Return what is known of this batch's signature; None to run eagerly, without a watch. Collective."""
        around = self._guards
        self._has_looked = not around or self._may_have_changed or around.has_optimizer
        change = self._missed or (around.change() if around and self._has_looked else None)
        self._may_have_changed, self._missed = False, None
        told = self._group.exchange((self._number_of(batch), change))
        key = tuple(number for number, _ in told)
        scale = objective.loss_scale.scale, objective.loss_scale.unit
        if self._scales.setdefault(objective.name, scale) != scale:
            self.check()
            self._scales[objective.name] = scale
            self._forget(objective.name)
        if change := next((change for _, change in told if change), None):
            self._start_again(change)
        if _ODD in key:
            self._give_up(objective, hazards.ODD_BATCH)
        self._rest -= 1
        if self._rest >= 0 or min(key) < 0:
            return None
        signatures = self._signatures[objective.name]
        signature = signatures.get(key)
        if signature and (signature.watched or sum(bool(each.watched) for each in signatures.values()) < SIGNATURES):
            return signature
        if signature or len(signatures) >= _REMEMBERED:
            self._warn(
                f"forms {objective.name}",
                f"Some steps of `{objective.checked.title}` run eagerly, because its batches come in more than "
                f"{SIGNATURES} forms. Pad them to a few shapes, and leave out numbers and strings that differ from "
                "batch to batch.",
            )
        if len(signatures) >= _REMEMBERED:
            del signatures[next(key for key, each in signatures.items() if not each.watched)]
        signatures.setdefault(key, _Signature())
        return None

    def _number_of(self, batch: Batch) -> int:
        if any(micro_batch.failure is not None for micro_batch in batch.micro_batches):
            return _UNLOADED
        try:
            signature = (
                batch.size,
                batch.first,
                *((*micro_batch[:3], _signature(micro_batch.data)) for micro_batch in batch.micro_batches),
            )
        except TypeError:
            return _ODD
        number = self._numbers.pop(signature, None)
        self._numbers[signature] = number = next(self._new_numbers) if number is None else number
        if len(self._numbers) > _REMEMBERED * len(self._signatures):
            del self._numbers[next(iter(self._numbers))]
        return number

    def _start_again(self, change: str) -> None:
        self.check()
        self._harmless.clear()
        self._wasted = 0 if self._replays >= _WORTHWHILE else self._wasted + 1
        self._rest, self._replays, self._guards = min(2**self._wasted - 1, _FIRST_INTERVAL), 0, None
        self._forget_all()
        if self._wasted == 3:
            self._warn(
                "changes",
                f"Steps run eagerly for as long as {change} keeps changing between them, since each change needs a "
                "new capture. Keep such a number in a buffer of the model, and change that in place.",
            )

    def _replay(
        self, objective: ActiveObjective, batch: Batch, signature: _Signature, at: StepContext, control: Control
    ) -> Stats:
        assert signature.recording is not None
        signature.unchecked.append(at.step)
        signature.latest = objective, batch, at
        self._replays += 1
        self._may_have_changed = not objective.steps_on_device  # the user's optimizer, hooks or transforms
        stats = signature.recording.replay(batch, at, control)
        if stats.control.pause:  # compare now: what a scheduler's function changes later affects only the next step
            self._look_back()
        return stats

    def note_pause(self) -> None:
        """Note that the workers have stopped, for whatever reason, so the user's code may run."""
        self._look_back()
        self._may_have_changed = True

    def _look_back(self) -> None:
        """Compare the guards before user code runs: changes so far came during replays, so `check` must keep them."""
        if self._guards and not (self._has_looked or self._may_have_changed):
            self._has_looked = True
            if change := self._guards.change():
                self._guards, self._missed = self._look(), change

    @property
    def unchecked(self) -> int:
        """How many replayed updates may yet turn out to be stale."""
        return sum(len(signature.unchecked) for own in self._signatures.values() for signature in own.values())

    def wants_check_before(self, callbacks: set[int]) -> bool:
        """On the chief: whether to `check` before these callbacks run, since not all that they change can be put back.

        That costs captures, so frequent callbacks are trusted for as long as they have changed nothing.
        """
        are_trusted = callbacks <= self._harmless and self.unchecked < _FREQUENT
        self._harmless |= callbacks
        return bool(callbacks) and not are_trusted

    def check(self, *, alone: bool = False) -> None:
        """Raise if a step that has been replayed may be stale. The graphs have to be captured again afterwards.

        Call it only between updates, since it overwrites the copy of the buffers to which an update is rolled back.
        Collective, unless this worker is `alone`, and so can vouch only for its own towers.
        """
        if not self.unchecked:
            return
        self._look_back()
        signatures = [signature for own in self._signatures.values() for signature in own.values()]
        for signature in signatures:  # erase the graphs first, to free GPU memory
            _erase(signature)
        for signature in (signature for signature in signatures if signature.unchecked):
            hazard = self._hazard_now(signature)
            if hazard := hazard if alone else self._agreed(hazard):
                self._refuse(signature, hazard)
            signature.unchecked, signature.latest = [], None

    def _hazard_now(self, signature: _Signature) -> Hazard | None:
        """Trace the tower again as in the replays, with callbacks' later changes undone, and return any hazard."""
        assert signature.latest and signature.trace and self._guards
        objective, batch, at = signature.latest
        loss_scale = self._state.loss_scales[objective.name]
        self._state.loss_scales[objective.name] = LossScale(*self._scales[objective.name])
        try:
            with self._guards.as_they_were():
                if self._guards.change():  # this change cannot be undone, so a difference would prove nothing
                    return None
                return hazard_now(objective, batch, at, self._look(), signature.trace)
        finally:
            self._state.loss_scales[objective.name] = loss_scale

    def _refuse(self, signature: _Signature, hazard: Hazard) -> NoReturn:
        assert signature.latest
        objective = signature.latest[0]
        steps = [step for each in self._signatures[objective.name].values() for step in each.unchecked]
        self._state.stale = (
            f"Steps {min(steps)} to {max(steps)} may be wrong, so they are in no checkpoint, and the model is not to "
            f"be used. With cuda_graphs=True they replayed `{objective.checked.title}` as it was before, but now "
            f"{hazard} Then run the script again: with a `run_dir`, it goes on from the last checkpoint."
        )
        self._stale = TowerError(self._state.stale, step=min(steps))
        self._forget_all()
        raise self._group.together(self._stale)

    def _watch(
        self, objective: ActiveObjective, batch: Batch, signature: _Signature, at: StepContext, control: Control
    ) -> Stats:
        self._guards = self._look()
        seed = partial(objective.towers.seed, at=at)
        watch = Watch(objective, self._guards, seed, for_waits=not signature.recording)
        stats = update(objective, watch.staged(batch), at._replace(watcher=watch), control)
        hazard = self._agreed(watch.hazard(stats, signature.trace))
        if signature.unchecked:
            if hazard:
                self._refuse(signature, hazard)
            signature.interval, signature.unchecked, signature.latest = (
                min(2 * signature.interval, _LONGEST_INTERVAL),
                [],
                None,
            )
        if hazard and not (hazard.line or self._recordings(objective)):
            self._unlocated[objective.name] = hazard, watch.probe
            self._eager.add(objective.name)
        elif hazard:
            self._give_up(objective, hazard)
        signature.trace, signature.watched = signature.trace or watch.trace, signature.watched + 1
        return stats

    def _locate(self, objective: ActiveObjective, eager: Update, at: StepContext, control: Control) -> Stats:
        hazard, probe = self._unlocated[objective.name]
        search: AbstractContextManager[list[Line]] = first_to_change(probe) if probe else nullcontext([])
        with search as lines:
            stats = eager(at, control)
        del self._unlocated[objective.name]
        self._give_up(objective, self._agreed(hazard._replace(line=lines[0]) if lines else None) or hazard)
        return stats

    def _capture(
        self, objective: ActiveObjective, batch: Batch, signature: _Signature, at: StepContext, control: Control
    ) -> Stats:
        assert signature.trace is not None
        self._guards = self._look()
        pools = (each.graphs.pool for each in self._recordings())
        recording = Recording(objective, batch, next(pools, None) or torch.cuda.graph_pool_handle())
        if hazard := self._agreed(recording.capture(batch, at, self._guards, signature.trace)):
            recording.graphs.erase()
            del recording
            self._give_up(objective, hazard)
            self._drop_graphs_of_eager()  # to free GPU memory for the update
            return update(objective, batch, at, control)
        signature.recording = recording
        return self._replay(objective, batch, signature, at, control)

    def _beside_graphs(
        self, objective: ActiveObjective, first_try: Update, eager: Update, at: StepContext, control: Control
    ) -> Stats:
        """Make an eager update. It cannot use the graphs' memory, so if it runs out, drop them and try again."""
        try:
            return first_try(at, control)
        except TowerError as error:
            if error is not self._group.shared_error or not (is_out_of_memory(error) and self._recordings()):
                raise
            let_go(error)
        objective.roll_back()
        self._eager.update(self._signatures)
        self._drop_graphs_of_eager()
        torch.cuda.empty_cache()
        self._warn("memory", f"Steps run eagerly from now on, because {hazards.OUT_OF_MEMORY}")
        return eager(at, control)

    def _recordings(self, objective: ActiveObjective | None = None) -> list[Recording]:
        signatures = (self._signatures[name].values() for name in ([objective.name] if objective else self._signatures))
        return [signature.recording for signature in chain.from_iterable(signatures) if signature.recording]

    def _drop_graphs_of_eager(self) -> None:
        for name in sorted(name for name in self._eager if self._signatures[name]):
            self.check()
            self._forget(name)

    def _forget(self, name: str) -> None:
        while self._signatures[name]:
            _erase(self._signatures[name].popitem()[1])

    def _forget_all(self) -> None:
        for name in self._signatures:
            self._forget(name)

    def _agreed(self, hazard: Hazard | None) -> Hazard | None:
        """Return a hazard that any worker has found, preferring one with a source line. Collective."""
        found = [Hazard._make(each) for each in self._group.exchange(hazard and tuple(hazard)) if each]
        return max(found, key=lambda each: each.line is not None, default=None)

    def _give_up(self, objective: ActiveObjective, hazard: Hazard) -> None:
        self._eager.add(objective.name)
        self._warn(f"eager {objective.name}", f"`{objective.checked.title}` runs eagerly, because {hazard}")

    def _warn(self, about: str, message: str) -> None:
        if self._group.index == 0:
            warn_once(self._state.warned, f"cuda_graphs {about}", f"cuda_graphs: {message}")


def _erase(signature: _Signature) -> None:
    if signature.recording:
        signature.recording.graphs.erase()
    signature.recording = None


def _signature(data: Any) -> object:
    """Describe a tower's input, apart from its tensors' values. Raise TypeError if a graph cannot take it."""
    if type(data) is torch.Tensor and is_dense(data) and not data.requires_grad:
        return data.shape, data.stride(), data.dtype, data.is_cpu
    if type(data) in SCALARS:
        return repr(data)
    if not moves_its_own_way(data) and (found := branches(data)):
        return type(data), *found[0], *map(_signature, found[1])
    raise TypeError
