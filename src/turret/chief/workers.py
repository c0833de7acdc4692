"""The chief's commands for training and evaluation, which keep the workers in step with the callbacks."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from turret import seeding
from turret.checkpoint import shard_writing
from turret.chief.averaging import ScatteredAverages
from turret.chief.connection import Connection
from turret.data.rollouts import Round
from turret.data.source import MicroBatch
from turret.distributed.launchers import Launch
from turret.errors import TurretError, WorkerError, refusal, warn_once
from turret.objects.aliases import storage_of
from turret.objects.assignments import Place
from turret.state import eval_weights, generators, plain_attributes, touched
from turret.state.averages import Averages
from turret.state.changes import Changes
from turret.state.job import Job
from turret.state.placing import buffers_on_host, restore_placement
from turret.state.snapshot import Snapshot
from turret.state.train_state import PRIMARY, TrainState
from turret.step.captured import Captured, CaptureRequest
from turret.step.evaluation import Request
from turret.step.generation import Generated
from turret.step.scoring import Scoring
from turret.step.towers import StepContext
from turret.strategies.optimizer_shards import OptimizerShards
from turret.strategies.weights import Weights
from turret.tensors import Edit, buffers_of, keeping_attributes, set_tensors
from turret.torch_internals import as_plain_tensors, noticing_aliases, version
from turret.worker.commands import Command, Worker
from turret.worker.executor import ChiefHooks, Executor

_LOST = (
    "The weights were sharded among workers that have ended, so the model now holds NaN. With a `run_dir`, fit goes "
    "on from the last checkpoint; otherwise load weights into the model, and build a new Trainer."
)


class Workers(Connection):
    """A connection, and what the chief needs to know of the workers between `start` and `stop`."""

    def __init__(self, job: Job, state: TrainState, devices: list[torch.device], launch: Launch | None) -> None:
        super().__init__(job, state, devices, launch)
        self.interrupted = False  # whether an update may have been cut off halfway
        self.edits_stale = True  # whether the callbacks' edits may differ from those that the workers have
        self.seconds: list[dict[str, float]] = []  # each worker's time by phase, from `stop_clock`
        self._snapshot: Snapshot | None = None
        self._clock_running: tuple[str | None] | None = None
        self._optimizer_shards = OptimizerShards()
        self._while_whole = ExitStack()
        self._lost_weights = False
        self._captured: Captured | None = None  # from the updates of a step that a lost worker has cut short
        workers = weakref.proxy(self)  # a cycle would keep the processes alive
        self.script.workers_fingerprints = lambda places: workers.fingerprints(places)
        self._averages = ScatteredAverages(self.worker, lambda *command: workers.call_in_pause(*command))

    @property
    def is_training(self) -> bool:
        """Whether the strategy is deployed, as it is from `start` until `stop` or the loss of a worker."""
        return self.worker.executor is not None

    @property
    def passes(self) -> int:
        """How many passes over the primary's data have been finished. Valid while training."""
        return self.worker.feeds[PRIMARY].passes

    @property
    def _weights(self) -> Weights:
        return self.worker.executor.weights if self.worker.executor else Weights(self.group)

    def _refuse_lost_weights(self) -> None:
        if self._are_weights_lost():
            raise TurretError(_LOST)

    def _are_weights_lost(self) -> bool:
        self._lost_weights = self._lost_weights and any(p.isnan().any() for p in self.state.model.parameters())
        return self._lost_weights

    def check_whole(self) -> None:
        """Refuse to train on from a state that is not that of a finished step, where no checkpoint can replace it."""
        self.state.check_sound()
        if self.interrupted and "state" not in self.job.allow:
            self._refuse_lost_weights()
            raise TurretError(
                refusal(
                    "state",
                    "The last `fit` was cut off, perhaps within an update or with state that only another worker had, "
                    "and there is no checkpoint to go back to. Start the script again, with a `run_dir`. A new Trainer "
                    "would begin a new run from the weights as they are.",
                )
            )
        self.interrupted = False

    def restore_placement(self) -> None:
        """Leave model and optimizers where the user expects them."""
        restore_placement(self.job, self.state)
        if self._are_weights_lost():
            warn_once(self.state.warned, f"lost at {self.state.step}", _LOST)

    def _broken(self) -> None:
        if executor := self.worker.executor:
            try:
                self._keep_progress(executor)
            except Exception:  # such as a stream's `state_dict`, which has then to be made up for by a checkpoint
                self.interrupted, self.state.positions = True, self.worker.own_positions()
        self._wind_down()

    def _keep_progress(self, executor: Executor) -> None:
        if self.job.recoverable and executor.is_consistent:
            if executor.graph_runner and self._can_check_graphs():
                executor.graph_runner.check(alone=True)
            self.state.positions = self.worker.positions_alone()
            self._captured = executor.captured if self.state.finished_updates else None
        else:
            self.interrupted, self.state.positions = True, self.worker.own_positions()

    def restart(self) -> None:
        """Deploy the job anew on the current workers, during a pause."""
        clock = self._clock_running
        self.stop()
        self.start()
        if clock:
            self._call(Worker.start_clock, clock[0] is not None)
            self._clock_running = clock

    def start_within_callback(self) -> None:
        """Start the workers after one was lost, so that the current callback can go on as if nothing had happened."""
        with self.script.paused(), seeding.preserved(self.devices[0]):
            self.start()
        self.watch()

    def start(self) -> None:
        """Get every worker ready to train."""
        self._refuse_lost_weights()
        self.script.note()
        self.script.end()
        self._load(trains=True)
        touched.note(self.state.model, {id(p) for plan in self.job.plans(self.state, 1) for p in plan.parameters})
        self.script.unsent()  # they have gone with the job
        self.script.data_changed = False
        self.edits_stale = True
        try:
            self._call(Worker.start)
            self._note_imports()
        except BaseException:
            self._wind_down()
            raise
        warn = partial(warn_once, self.state.warned, "state on host")
        strategy, optimizers = self.job.strategy_in_use, self.state.optimizers
        self._optimizer_shards = strategy.optimizer_shards(optimizers, self._gather_on_demand, warn)
        self.script.begin()

    def stop(self) -> None:
        """Gather the complete `TrainState` on the chief, and make its model and optimizers ordinary again."""
        if not self.is_training:
            return
        try:
            self.script.end()
            if self.script.has_views:
                self._call(Worker.follow_views)
            self.stop_clock()
            self._gather_optimizer_state(for_good=True)
            if not self._weights.is_complete:
                self._call(Worker.gather_weights)
            self._averages.gather()
            self._gather_progress()
            self.check_graphs()
            if self.group.size > 1 and self.group.device.type == "cuda":
                self._call(Worker.synchronize)
        finally:
            if self.is_training:
                self._call(Worker.stop)
            self._wind_down()

    def _wind_down(self) -> None:
        self.script.end()
        self._drop_snapshot()
        self._clock_running = None
        self._optimizer_shards.close()
        self._optimizer_shards = OptimizerShards()
        self._while_whole.close()
        self._averages.close()
        weights = self._weights
        self.worker.stop()
        self._lost_weights |= weights.is_lost

    def _drop_snapshot(self) -> None:
        if self._snapshot:
            self._snapshot.close()
        self._snapshot = None

    def guard_state(self) -> None:
        """Prepare for user code that may look at `optimizer.state`, which then gathers any missing shards."""
        self._optimizer_shards.guard(may_write=self._snapshot is not None)

    def show_own_state(self) -> None:
        """Undo `guard_state`."""
        self._optimizer_shards.unguard()

    def _not_to_gather(self) -> list[str]:
        """The keys of the optimizers whose state a callback has dropped or replaced altogether."""
        return [*self._optimizer_shards.replaced, *(self._snapshot.optimizers_cleared() if self._snapshot else ())]

    def _refuse_partial_change(self) -> None:
        snapshot = self._snapshot
        if self._optimizer_shards.is_partial and snapshot and snapshot.optimizers_changed() - {*self._not_to_gather()}:
            raise TurretError(
                "A callback changed `optimizer.state`, of which this process holds only its own part under "
                "ShardedOptimizer. Call optimizer.state_dict() first, which gathers the rest."
            )

    def _gather_on_demand(self) -> None:
        """Gather the optimizer state that other workers may hold, because a callback has asked for it."""
        is_partial = self._optimizer_shards.is_partial
        if is_partial and self.group.busy:
            raise TurretError(
                "The optimizer's state is sharded, so only a callback that pauses the workers can use it."
            )
        self.show_own_state()
        if is_partial and self._snapshot:
            self._snapshot.look()
        self._refuse_partial_change()
        self._gather_optimizer_state(for_callback=True)

    def _gather_optimizer_state(self, *, for_callback: bool = False, for_good: bool = False) -> None:
        self.show_own_state()
        if self._optimizer_shards.is_partial:
            snapshot = self._snapshot
            unchanged = snapshot and not snapshot.optimizers_changed()
            self._call(Worker.gather_optimizer_state, self._not_to_gather(), for_good)
            self._optimizer_shards.note_gathered(for_callback=for_callback)
            if snapshot and unchanged:
                snapshot.note_optimizer_states()

    @contextmanager
    def saving(self, *, in_place: bool) -> Iterator[None]:
        """Give the chief, for a save, all weights and optimizer state. What it lacked is on the host.

        With `in_place`, what a strategy has in pieces stays there, as released tensors, which `write_shards` takes.
        """
        self.sync()
        executor, shards = self.worker.executor, self._optimizer_shards
        lacks_state, lacks_weights = shards.is_partial, not (self._weights.is_complete or in_place)
        if lacks_state and in_place:
            self._call(Worker.outline_optimizer_state)
            shards.is_partial = False
        self._gather_optimizer_state()
        if lacks_weights:
            self._call(Worker.gather_weights)
        try:
            with self._averages.staying(in_place):
                yield
        finally:
            if executor and executor is self.worker.executor:
                for reducer in executor.reducers.values() if lacks_state else ():
                    reducer.drop_gathered_state()
                shards.is_partial = lacks_state
                if lacks_weights:
                    executor.weights.hide()

    def write_shards(self, folder: Path, places: list[tuple[torch.Tensor, str, int]]) -> list[shard_writing.Receipt]:
        """Have the workers write each released tensor into a file in `folder`, at an offset."""
        targets = [shard_writing.Target(self._weights.address_of(tensor), file, at) for tensor, file, at in places]
        with shard_writing.ordering(folder, targets) as order:
            return self._call(Worker.write_shards, order)

    @contextmanager
    def whole_model(self) -> Iterator[None]:
        """Gather sharded weights on the chief's host for the block."""
        if self._weights.is_complete:
            yield
            return
        with self._in_callback():
            self.sync()
            self._show_weights()
        try:
            yield
        finally:
            if self._weights.is_gathered:
                with self._in_callback():
                    self._hide_weights()

    def average_weights(self, averages: Averages, share: float) -> None:
        if not self._weights.is_complete:
            with self._in_callback():
                self.sync()  # which may deploy the job anew
        if self._weights.is_complete:
            averages.move(self.state.model, share)
        else:
            self._averages.move(averages, self.state.model, share)

    def call_in_pause(self, method: Callable[..., Any], *arguments: Any) -> Any:
        if self.group.busy:
            raise TurretError("The EMA is sharded, so only a callback that pauses the workers can use its averages.")
        return self._call(method, *arguments)

    @contextmanager
    def eval_weights(self) -> Iterator[None]:
        """Put the optimizers that have an eval mode into it for the block."""
        if eval_weights.is_in_eval(self.state) or not eval_weights.switchable(self.state):
            yield
            return
        with self.whole_model():
            try:
                self._switch(eval_weights.to_eval)
                yield
            finally:
                self._switch(eval_weights.undo)

    def _switch(self, change: Callable[[TrainState], None]) -> None:
        self.watch()
        self._gather_on_demand()
        change(self.state)

    def _show_weights(self) -> None:
        self._call(Worker.gather_weights)
        self._while_whole.enter_context(buffers_on_host(self.state.model))

    def _hide_weights(self, *, for_now: bool = False) -> None:
        if self._weights.was_written():
            self.watch()
        self.sync()
        self._weights.hide(for_now=for_now)

    def watch(self) -> None:
        """Take a snapshot before user code that may change the state, so that `sync` can find the changes."""
        executor, self.edits_stale = self.worker.executor, True
        if self._snapshot is None and executor:
            self.show_own_state()
            self._snapshot = Snapshot(
                self.state,
                executor.buffers,
                executor.weights,
                alone=self.group.size == 1 and not self.job.strategy_in_use.offloads,
                aliased=executor.aliased,
            )
            self.guard_state()

    @contextmanager
    def noticing_changes(self) -> Iterator[Callable[[], bool]]:
        """After `watch`: give a function that says whether the block may have changed anything that training uses."""
        model, aliased, count = self.state.model, set[int | None](), self.script.changes_by_callbacks

        def marks() -> Any:
            with as_plain_tensors():
                tensors = [t for t in (*model.parameters(), *model.buffers()) if not t.is_inference()]
                own = [(id(tensor), version(tensor), tensor.requires_grad) for tensor in tensors]
            return own, plain_attributes.without_members(self.state)

        def has_changed() -> bool:
            self.script.note()
            if self.script.changes_by_callbacks != count or marks() != before:
                return True
            if self._snapshot and self._snapshot.restructured():
                return True
            return not (aliased - {None}).isdisjoint(map(storage_of, [*model.parameters(), *model.buffers()]))

        before = marks()
        with noticing_aliases(lambda tensor, _: aliased.add(storage_of(tensor)), assignments=True):
            yield has_changed

    def sync(self) -> None:
        """Repeat on every worker what has changed since `watch`."""
        snapshot, model, device = self._snapshot, self.state.model, self.devices[0]
        self.show_own_state()
        self._while_whole.close()
        if not self._weights.is_complete and self._weights.was_written():
            self._weights.note_versions()
            raise TurretError(
                "A callback wrote to a tensor that it had taken inside `with trainer.whole_model():` after that block "
                "had ended, so the write does not reach the sharded weights. Move it into the block."
            )
        if snapshot is None:
            return
        self.script.note()
        if strays := {name: b for name, b in buffers_of(model).items() if b is not None and b.device != device}:
            with keeping_attributes(model):
                set_tensors(model, dict.fromkeys(strays), device)
                set_tensors(model, dict(strays), device)
        snapshot.look()
        self._refuse_partial_change()
        if self._optimizer_shards.replaced or snapshot.restructured():
            self.restart()
        else:
            changes = replace(snapshot.changes(), scatters_weights=self._weights.is_gathered)
            self._publish(self._with_script(changes))
            if changes.tensors and not changes.scatters_weights:
                self._weights.note_change()
        self._drop_snapshot()

    def _with_script(self, changes: Changes) -> Changes:
        """Add what callbacks have done to the user's objects since the workers were last told."""
        script = self.script
        changes = replace(changes, assignments=script.values(script.unsent()), reopens_data=script.data_changed)
        if script.has_new_generator:
            generators.note(self.job, self.state, by_callback=True)
            changes.generators = self.state.generators
        script.has_new_generator = script.data_changed = False
        return changes

    def fingerprints(self, places: list[Place]) -> list[int] | None:
        """Return the fingerprints of another worker's values at these places, or None if no other is training."""
        return self._call(Worker.fingerprints, places) if self.group.size > 1 and self.is_training else None

    @contextmanager
    def changing_attributes(self) -> Iterator[None]:
        """Have the workers repeat the block's changes to plain values. No tensor is copied or compared."""
        if self.group.size == 1 or self._snapshot is not None or not self.is_training:
            yield
            return
        before = plain_attributes.read(self.state)
        yield
        changed = plain_attributes.changed(before, plain_attributes.read(self.state))
        if changed and not self.group.lost:  # which the next command will find, outside the callback
            self._publish(Changes(changed))

    def peek(self) -> bool:
        self.sync()
        return self._call(Worker.peek)

    def set_edits(self, edits: list[Edit]) -> None:
        assert self.worker.executor is not None
        if (edits or self.worker.executor.edits) and self.group.size > 1:
            self._ship(Worker.set_edits, edits, what="worker_edit")
        self.worker.set_edits(edits)
        self.edits_stale = False

    def train(self, step: int, request: CaptureRequest | None, hooks: ChiefHooks) -> None:
        """Have all workers run `step` and those after it, until the chief's `hooks` say to pause."""
        assert self.worker.executor is not None
        if self._weights.is_gathered:  # a callback has left `whole_model` open
            self._hide_weights()
        self.show_own_state()
        self._optimizer_shards.note_update()
        with self._commanding(Command(Worker.train, (step, request), {})):
            try:
                self.worker.executor.train(step, request, hooks)
            finally:
                self._weights.note_versions()

    def generate(self, at: StepContext) -> Generated:
        """Have all workers generate a round of `Rollouts`."""
        if self._weights.is_gathered:
            self._hide_weights()
        return self._call(Worker.generate, at)

    def begin_round(self, new: Round, examples: bytes | None) -> None:
        """Send a scored round, and what `score` has changed. The chief has it first, so a lost worker loses neither."""
        self.worker.rollouts.begin(new)
        self.sync()
        if examples:
            self._call(Worker.begin_round, new._replace(examples=[]), examples)

    def captured(self, step: int, request: CaptureRequest | None) -> Captured | None:
        """Return what callbacks have asked to see of the step that `train` has just run."""
        earlier, self._captured = self._captured, None
        if not request:
            return None
        assert self.worker.executor is not None
        captured = self.worker.executor.captured if self.job.recoverable else self._call(Worker.gather_captured)
        if earlier and captured and self.state.step == step:
            earlier.include(captured)
            return earlier
        return captured

    def checksums(self, names: list[str]) -> dict[str, int]:
        """The `weighted_bits` of these parameters, wherever their shards are."""
        self.sync()
        found = (
            self._call(Worker.checksums, names)
            if self.is_training
            else self._weights.checksums(self.state.model, names)
        )
        return dict(zip(names, found, strict=True))

    def dry_run(self, spares: bool) -> None:
        try:
            self._call(Worker.dry_run, spares)
        except WorkerError:
            self.interrupted = True
            raise

    def check_intact(self) -> None:
        """Raise if what has been copied from the GPU may have come out of an aborted collective."""
        with self._in_step():
            self.group.check_intact()

    def gather_progress(self) -> None:
        """Bring the chief's `TrainState` up to date, for a checkpoint."""
        self.sync()
        self._gather_progress()

    def _gather_progress(self) -> None:
        if self.is_training:
            self._call(Worker.gather_progress)

    def compare(self) -> None:
        """Raise unless all workers hold the same state."""
        if self.is_training:
            self.sync()
            self.script.look_for_late_changes()
            self._publish(self._with_script(Changes()))
            self._call(Worker.compare)

    def check_graphs(self) -> None:
        """Raise if a step that CUDA graphs have replayed may be stale."""
        if self._can_check_graphs():
            self._call(Worker.check_graphs)

    def check_graphs_before(self, callbacks: set[int]) -> None:
        """Check the CUDA graphs if need be, before these callbacks, given by `id`, run and perhaps change things."""
        executor = self.worker.executor
        if (
            executor
            and executor.graph_runner
            and not self.group.busy
            and executor.graph_runner.wants_check_before(callbacks)
        ):
            self.check_graphs()

    def _can_check_graphs(self) -> bool:
        """Whether unchecked replays can be checked. They cannot once a callback has changed the model's structure."""
        graph_runner = self.worker.executor and self.worker.executor.graph_runner
        return bool(graph_runner and graph_runner.unchecked) and not (self._snapshot and self._snapshot.restructured())

    @contextmanager
    def _in_callback(self) -> Iterator[None]:
        """Suspend the watch for a callback's changes while Turret does its own work for that callback."""
        watching = self._snapshot is not None
        with self.script.paused():
            try:
                yield
            finally:
                if watching:
                    self.watch()
                self.guard_state()

    @contextmanager
    def _up_to_date(self) -> Iterator[None]:
        """Bring the workers up to date for a block that runs towers at the request of a script or a callback."""
        with self._in_callback():
            was_gathered = self._weights.is_gathered
            if was_gathered:
                self._hide_weights(for_now=True)
            self._refuse_lost_weights()
            self.sync() if self.is_training else self._load(trains=False)
            try:
                yield
            finally:
                if was_gathered and not self._weights.is_complete:
                    self._show_weights()

    def losses(self, micro_batches: dict[str, MicroBatch]) -> list[dict[str, float]]:
        with self._up_to_date():
            if self.group.size > 1:
                self._ship(Worker.losses, micro_batches, what="data")
            with self._in_step():
                return self.worker.losses(micro_batches)

    def evaluate(self, request: Request, scoring: Scoring | None = None) -> Any:
        with self.eval_weights(), self._up_to_date():
            facts, source = None, request.source
            if self._reopens(source):
                self._ship(Worker.compare_data, source, what="data")
                with self._in_step():
                    self.worker.compare_data(source)
            if self.group.size > 1:
                facts = self.worker.facts_of(source) if self.launch else None
                self._ship(Worker.evaluate, request, facts, what="data or tower" if request.tower else "data")
            with self._in_step():
                result = self.worker.evaluate(request, facts, scoring)
                self.group.check_intact()
            return result

    def start_clock(self, trace_folder: str | None) -> None:
        """Time each worker's phases until `stop_clock`, or the end of training."""
        self._call(Worker.start_clock, trace_folder is not None)
        self._clock_running, self.seconds = (trace_folder,), []

    def stop_clock(self) -> None:
        running, self._clock_running = self._clock_running, None
        if running:
            earlier, self.seconds = self.seconds, self._call(Worker.stop_clock, *running)
            for before, phases in zip(earlier, self.seconds, strict=False):  # the workers started afresh in between
                phases.update({phase: phases[phase] + seconds for phase, seconds in before.items()})
