"""Make one update after another until the chief pauses, with the host one update ahead of a GPU.

An update's verdict is read once the next update's towers are queued, so the device never runs out of work. If
the device has dropped the update, the host drops the next one too, goes back, and takes the first again synchronously.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from turret import seeding
from turret.checks import agreement
from turret.checks.replay import check as replay
from turret.cuda_graphs.runner import GraphRunner, Update
from turret.data.feed import Feed
from turret.data.source import Batch, describe
from turret.distributed.group import WorkerGroup
from turret.distributed.transport.collectives import PeerLostError
from turret.errors import TowerError, TurretError, torn
from turret.objects.record import undo as undo_writes
from turret.out_of_memory import let_go
from turret.state.attributes import Writes
from turret.state.buffers import Buffers
from turret.state.job import Job
from turret.state.loss_scale import LossScale
from turret.state.snapshot import Aliased
from turret.state.train_state import PRIMARY, TrainState
from turret.step.captured import Captured, CaptureRequest
from turret.step.metrics import beside, mean_of_repeats
from turret.step.objective import ActiveObjective
from turret.step.reports import CalledOffError
from turret.step.schedulers import Schedulers
from turret.step.stats import Stats, StepControl, first_nonfinite_loss
from turret.step.towers import StepContext
from turret.step.update import update
from turret.strategies.base import Reducer
from turret.strategies.local import LocalReducer
from turret.strategies.weights import Weights
from turret.tensors import Edit
from turret.tower.carried import Carried
from turret.tower.side_effects import watching_data


class ChiefHooks(NamedTuple):
    """The functions through which the chief steers the executor's loop."""

    # Takes a step and whether it ends a pass. Returns whether to pause after it, and which edits follow it.
    plan: Callable[[int, bool], tuple[bool, list[int]]]
    record: Callable[[int, dict[str, float], int], None]  # a finished step, its metrics and its number of examples


class Executor:
    """What the synchronous and the asynchronous loop have in common."""

    weights_current = True  # whether the model holds a step's weights when it is recorded
    commits_attributes = True  # whether attributes that a tower changes along with buffers reach other workers
    graph_runner: GraphRunner | None = None  # with CUDA graphs

    def __init__(
        self, job: Job, state: TrainState, group: WorkerGroup, feeds: dict[str, Feed], undo: ExitStack
    ) -> None:
        self.job = job
        self.state = state
        self.group = group
        self.feeds = feeds
        self.aliased = Aliased(state)  # before a strategy makes aliases of its own
        self.reducers = self.deploy(undo)
        self.weights = next((reducer.weights for reducer in self.reducers.values()), Weights(group))
        self.buffers = Buffers(state.model, undo, with_attributes=self.commits_attributes)
        self.edits: list[Edit] = []
        self.captured: Captured | None = None  # what callbacks have asked to see
        self.fault: Exception | None = None
        self.is_consistent = True  # whether the chief's state is that between two updates
        if job.watches_parameters(group.size):
            undo.enter_context(watching_data())

    def deploy(self, undo: ExitStack) -> dict[str, Reducer]:
        """Deploy the strategy, and return each objective's reducer by name. Collective."""
        return {}

    def train(self, step: int, request: CaptureRequest | None, chief: ChiefHooks | None) -> None:
        """Run steps from `step` on until the chief pauses; with a `request`, that is after one step. Collective."""
        raise NotImplementedError

    def peek(self) -> bool:
        """Whether the primary's pass has another batch. Collective."""
        return self.feeds[PRIMARY].peek() is not None

    def reads(self, objective: str) -> bool:
        """Whether this worker has a position of its own in the objective's data."""
        return self.group.index == 0 or not self.feeds[objective].source.on_chief

    def compare(self) -> None:
        """Raise unless the workers hold the same state. Collective."""

    def resume(self, request: CaptureRequest | None) -> None:
        """Take over from the user's code, which may have left something in `.grad`."""
        self.fault, self.captured = None, request and Captured(request)
        for parameter in self.state.model.parameters():
            parameter.grad = None
        self.group.clock.mark("callbacks")

    def guarded(self, action: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call `action` on the chief. Keep an error as `fault` until the running workers can be told to stop."""
        try:
            return action(*arguments, **options)
        except Exception as error:
            self.fault = self.fault or error
            return None

    def edit(self, index: int, step: int, only_if: torch.Tensor | None = None) -> None:
        """Make a callback's edit of the model. The device skips it if `only_if` is false. Collective."""

        @torch.no_grad()
        def new_values() -> list[tuple[torch.Tensor, torch.Tensor]]:
            seeding.seed_all(seeding.base(self.job.seed, "edit", index) + step, self.group.device)
            try:
                with self.weights.computing(self):
                    pairs = [self.weights.own_part(*pair) for pair in self.edits[index](step)]
                targets = {tensor.untyped_storage().data_ptr() for tensor, _ in pairs}
                return [
                    (tensor, value.to(tensor, copy=value.untyped_storage().data_ptr() in targets).expand_as(tensor))
                    for tensor, value in pairs
                ]
            except Exception as error:
                problem = f"A callback's `worker_edit` raised at step {step}: {describe(error)}"
                raise torn(TurretError(problem)) from error
            finally:
                self.weights.end_computing()

        self.group.catch_up()
        self.weights.note_change()
        self.weights.write(self.group.agree(new_values), only_if)  # so nobody writes before all have read


class _Turn(NamedTuple):
    """One update's place in the run."""

    step: int
    update: int  # its index among the updates of that step
    synchronous: bool = False  # whether it is being taken again


class _Queued(NamedTuple):
    """An update that has been made, as far as the host is concerned."""

    turn: _Turn
    objective: ActiveObjective
    examples: int
    stats: Stats
    loss_scale: LossScale  # from before it
    carried: Carried  # the earlier state of the towers whose state it changed
    writes: Writes  # its towers' writes to attributes


class SynchronousExecutor(Executor):
    def __init__(
        self, job: Job, state: TrainState, group: WorkerGroup, feeds: dict[str, Feed], undo: ExitStack
    ) -> None:
        super().__init__(job, state, group, feeds, undo)
        self.objectives = []
        for checked in job.objectives:
            reducer, feed = self.reducers[checked.name], feeds[checked.name]
            self.objectives.append(ActiveObjective(job, state, checked, reducer, self.buffers, feed, undo))
            feed.attach(job.shard(group, checked.name))
        self._unread: _Queued | None = None  # the update whose verdict only the device knows
        self._current: ActiveObjective | None = None  # whose update has begun and not ended
        self._first_scale: tuple[str, LossScale] | None = None  # an objective's loss scale before any retries
        graph_runner = job.cuda_graphs and group.device.type == "cuda" and job.strategy_in_use.can_be_captured
        self.graph_runner = GraphRunner(job, state, group, self.buffers, undo) if graph_runner else None

    def deploy(self, undo: ExitStack) -> dict[str, Reducer]:
        job, group, plans = self.job, self.group, self.job.plans(self.state, self.group.size)
        if group.size == 1 and not job.strategy_in_use.offloads:
            reducers: list[Reducer] = [LocalReducer(group, plan) for plan in plans]
        else:
            reducers = job.strategy_in_use.deploy(group, self.state.model, plans, undo)
        return {checked.name: reducer for checked, reducer in zip(job.objectives, reducers, strict=True)}

    def compare(self) -> None:
        if self.job.refuses("buffer"):
            agreement.check_constant(self.buffers, self.state, self.group)
        if self.job.self_check and self.group.size > 1:
            self.group.catch_up()
            agreement.check(self.state, self.group, self.buffers.by_name(), self.weights)

    def train(self, step: int, request: CaptureRequest | None, chief: ChiefHooks | None) -> None:
        self.resume(request)
        self._chief = chief
        self._schedulers = Schedulers(self.job, self.state, on_chief=chief is not None)
        self._may_run_ahead = (
            self.group.device.type == "cuda"
            and all(objective.source.foreseeable for objective in self.job.objectives)
            and self._schedulers.can_go_back()
        )
        turn: _Turn | None = _Turn(step, len(self.state.finished_updates))
        postponed = None  # an error from beyond the update that is being taken again
        with self._ending_consistent(), torch.enable_grad():
            while turn:
                try:
                    turn = self._take(turn)
                    if postponed and turn:
                        raise self.group.together(postponed)  # a tower that has raised is not run again
                except TurretError as error:
                    if error is not self.group.shared_error:
                        raise
                    turn = self._go_back()
                    if turn is None and self.fault is None:
                        raise
                    if isinstance(error, CalledOffError):
                        let_go(error)  # the group keeps it, and its frames have the gradients
                    # It may have raised only for lack of what the dropped update wrote, as into a queue.
                    postponed = error if isinstance(error, TowerError) and self.buffers.only_statistics else None
            self.group.catch_up()
        if self.fault:
            raise self.group.together(self.fault)

    @contextmanager
    def _ending_consistent(self) -> Iterator[None]:
        """Leave the chief between two updates, if at all possible, and note whether it is."""
        self.is_consistent = False
        try:
            yield
            self.is_consistent = True
        except Exception as error:
            may_be_torn = self.group.finishing
            if error is self.group.shared_error:
                self.is_consistent = not may_be_torn
            elif not may_be_torn and self.objectives[0].keeps_everything and isinstance(error, PeerLostError):
                self._salvage()
            raise
        finally:
            self.group.finishing = False
            if self.graph_runner:
                self.graph_runner.note_pause()

    def _salvage(self) -> None:
        """After a worker is lost, return the chief alone to the end of the last update that counts."""
        self.group.go_alone()
        self.group.finishing = True
        if self._current:
            self._current.reset_model()
        if self._first_scale:
            self.state.loss_scales.update([self._first_scale])
        self._current = None
        self._go_back()
        self.is_consistent = True

    def _updates_of(self, step: int) -> list[tuple[ActiveObjective, int]]:
        """Each update of a step, in order: its objective, and which repeat it is."""
        if len(self.objectives) == 1:
            return [(self.objectives[0], 0)]
        due = (objective for objective in self.objectives if step % objective.checked.every == 0)
        return [(objective, repeat) for objective in due for repeat in range(objective.checked.repeat)]

    def _take(self, turn: _Turn) -> _Turn | None:
        """Make one update, and return the next one's turn, or None to pause."""
        job, step, self._first_scale = self.job, turn.step, None
        self._rejoin()
        objective, repeat = self._updates_of(step)[turn.update]
        epoch = job.epoch_of(step, self.feeds[PRIMARY].passes)
        batch = objective.next_batch()
        key = seeding.tower_key(job.seed, step, objective.name, repeat, job.towers)
        control = partial(self._control, objective, step, batch)
        checks = replay.is_due(objective, step, repeat)
        synchronous, loss_scale = turn.synchronous or objective.always_synchronous or checks, objective.loss_scale
        scale_before = loss_scale.scale
        if objective.keeps_everything:
            self._first_scale = objective.name, replace(loss_scale)
        while True:
            captured = self.captured and Captured(self.captured.request)
            make_update: Update = partial(update, objective, batch, synchronous=synchronous)
            if checks:
                make_update = replay.Replay(objective, batch, step).update
            if self.graph_runner:
                make_update = self.graph_runner.choose(objective, batch, bool(captured), synchronous, make_update)
            self._current = objective
            stats = make_update(StepContext(step, epoch, key, repeat, captured), control)
            self._current = None
            ahead = stats.readback is not None and stats.control.run_ahead
            if ahead or stats.read():
                break
            objective.roll_back()
            if not (stats.retry or self._lower_loss_scale(objective, stats)):
                loss_scale.scale = scale_before
                if not (stats.error and self.weights.stop_casting()):
                    if stats.error and job.nonfinite == "raise":
                        raise self.group.together(stats.error)
                    break
            synchronous = True
            self._rejoin()

        self._first_scale, self.group.finishing = None, objective.keeps_everything
        if self.captured and captured:
            self.captured.include(captured)
        carried = objective.accept_carried() if stats.ok is not False else {}
        loss_scale = replace(loss_scale) if ahead else loss_scale
        self._advance(_Queued(turn, objective, batch.size, stats, loss_scale, carried, objective.towers.writes), ahead)
        if step >= replay.FIRST_STEP and stats.ok is not False and objective.name in self.state.unchecked:
            if left := self.state.unchecked.pop(objective.name) - 1:
                self.state.unchecked[objective.name] = left
            self.compare()
        if objective.has_step_hooks:
            self.group.agree(objective.reducer.raise_hook_error)
        if objective.name != PRIMARY:
            return _Turn(step, turn.update + 1)
        return None if stats.control.pause else _Turn(step + 1, 0)

    def _rejoin(self) -> None:
        """Begin an update, for which the chief needs the other workers again. Raise if they are cut off."""
        self.group.finishing = False
        if self.group.is_cut_off:
            raise PeerLostError

    def _control(self, objective: ActiveObjective, step: int, batch: Batch) -> StepControl | None:
        """Read the previous verdict, now that the towers are queued. On the chief, return how to go on, if at all."""
        if not self._confirm() or self._chief is None or self.fault:
            return None
        pause, edits = False, []
        if objective.name == PRIMARY:
            pause, edits = self.guarded(self._chief.plan, step, batch.last) or (True, [])
            pause = pause or objective.feed.needs_pause
        if self.fault:
            return None
        run_ahead = self._may_run_ahead and not pause and not self.captured
        return StepControl(pause, run_ahead, self._schedulers.hyper_parameters(objective.name), edits)

    def _lower_loss_scale(self, objective: ActiveObjective, stats: Stats) -> bool:
        """Lower the loss scale after a float16 overflow with finite losses, which is routine. Return whether it did."""
        overflowed = stats.error and stats.error.tower is not None and not first_nonfinite_loss(stats.tower_metrics)
        return self.job.precision == "fp16" and bool(overflowed) and objective.loss_scale.lower()

    def _advance(self, queued: _Queued, ahead: bool) -> None:
        """Advance the data, loss scale and schedulers past an update. If `ahead`, `_go_back` may undo that."""
        objective, stats = queued.objective, queued.stats
        objective.feed.advance(for_now=ahead)
        if self.job.precision == "fp16" and stats.ok is not False:
            objective.loss_scale.succeed()
        self.guarded(self._schedulers.advance, objective.name, for_now=ahead)
        self._unread = queued
        for index in stats.control.edits:
            self.edit(index, queued.turn.step, stats.only_if)
        if not ahead:
            self._confirm()

    def _confirm(self) -> bool:
        """Record the unread update, if there is one. False if the device has dropped it."""
        queued = self._unread
        if queued and (queued.stats.read() or not queued.stats.retry):
            self._unread = None
            self._record(queued)
        return self._unread is None

    def _go_back(self) -> _Turn | None:
        """Roll back after an error that all workers share. If the previous update was dropped, return its turn."""
        if self._current:
            self._current.roll_back()
        current, self._current = self._current, None
        if self._confirm():
            self.group.catch_up()
            return None
        assert self._unread is not None
        (turn, objective, _, _, loss_scale, carried, writes), self._unread = self._unread, None
        if current:
            current.feed.distrust()
        objective.feed.go_back()
        objective.carried.update(carried)
        undo_writes(writes)
        self.state.loss_scales[objective.name] = loss_scale
        self._schedulers.go_back(objective.name, succeeded=self.fault is None)
        self.fault = None  # whatever failed on the chief will be tried again
        return turn._replace(synchronous=True)

    def _record(self, queued: _Queued) -> None:
        turn, objective, examples, stats, *_ = queued
        state = self.state
        if stats.ok and objective.not_yet_stepped:
            reached = {*stats.gradient.sparse, *stats.gradient.union()}
            state.unreached = (state.unreached or set()) - {objective.plan.names[index] for index in reached}
            objective.not_yet_stepped -= reached
        metrics = beside(stats.metrics(), stats.learning_rates) if self._chief else {}
        state.built_in_metrics = {}
        if not stats.ok:
            metrics["skipped"] = 1.0
        elif self._chief and stats.transform_logs:
            state.built_in_metrics = stats.transform_logs.add_to(metrics, state.users_metrics, f"{objective.name}/")
        if objective.name != PRIMARY:
            state.finished_updates.append(metrics)
            state.built_in_metrics = {}
            return
        if state.finished_updates:
            names = [earlier.name for earlier, _ in self._updates_of(turn.step)]
            metrics |= mean_of_repeats(zip(names, state.finished_updates, strict=False))
            state.finished_updates = []
        if self._chief:
            self.guarded(self._chief.record, turn.step, metrics, examples)
