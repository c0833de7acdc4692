"""The chief's commands for training and evaluation, which keep the workers in step with the callbacks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from turret.chief.connection import Connection
from turret.cluster.launchers import Launch
from turret.data.feed import Position
from turret.data.source import Source
from turret.errors import TurretError
from turret.state import plain_attributes
from turret.state.changes import Changes, Snapshot
from turret.state.job import CaptureRequest, Job
from turret.state.loss_scale import LossScale
from turret.strategies.sharded import ShardedOptimizer


class Workers(Connection):
    """A connection, and what the chief keeps of the workers' state between one `start` and the next."""

    def __init__(self, job: Job, devices: list[torch.device], launch: Launch | None) -> None:
        super().__init__(job, devices, launch)
        self.positions: dict[str, Position] = {}  # as of the last `stop` or resume
        self.scalings = {task.name: LossScale.initial(job.precision) for task in job.tasks}
        self.unreached: set[str] | None = None  # parameters without a gradient, as of the last `stop`
        self.torn = False  # whether an update may have been cut off halfway
        self.seconds: list[dict[str, float]] = []  # each worker's time by phase, from `stop_clock`
        self._snapshot: Snapshot | None = None
        self._while_training = ExitStack()
        self._clock_running: tuple[str | None] | None = None
        self._in_shards = False  # whether other workers hold optimizer state that the chief lacks

    @property
    def _sharded(self) -> bool:
        return isinstance(self.job.strategy, ShardedOptimizer) and self.group.size > 1

    def _broken(self) -> None:
        if self.worker.training:
            self.torn = True
            self.positions = self.worker.own_positions()
        self._wind_down()

    def start(self) -> None:
        """Get every worker ready to train."""
        self._load()
        try:
            self._call("start", self.positions, self.scalings)
        except BaseException:
            self._wind_down()
            raise
        if self._sharded:
            for task in self.job.tasks:  # so that a callback which saves the optimizer saves all of it
                hook = task.optimizer.register_state_dict_pre_hook(lambda _: self._collect_state())
                self._while_training.callback(hook.remove)
                hook = task.optimizer.register_load_state_dict_post_hook(lambda _: setattr(self, "_in_shards", False))
                self._while_training.callback(hook.remove)

    def stop(self) -> None:
        """Make the chief's model and optimizers whole and ordinary."""
        if self.worker.training is None:
            return
        try:
            self.stop_clock()
            self._collect_state()
            self.positions = self._call("collect_positions")
        finally:
            if self.worker.training:
                self.unreached = self.find_unreached()
                self._call("stop")
            self._wind_down()

    def _wind_down(self) -> None:
        self._snapshot = self._clock_running = None
        self._while_training.close()
        self.worker.stop()

    def find_unreached(self) -> set[str]:
        """The trained parameters that have had no gradient yet."""
        now = self.worker.training.unreached() if self.worker.training else self.unreached or set()
        return now if self.unreached is None else now & self.unreached

    def _collect_state(self) -> None:
        if self._sharded:
            snapshot = self._snapshot
            unchanged = snapshot and not snapshot.states_changed()
            self._call("collect_state", snapshot.states_cleared() if snapshot else [])
            self._in_shards = False
            if snapshot and unchanged:
                snapshot.note_states()

    def watch(self) -> None:
        """A callback that may change things is about to run."""
        if self._snapshot is None and self.worker.training:
            self._snapshot = Snapshot(
                self.job, alone=self.group.size == 1, weights_shared=self.worker.training.weights_shared
            )

    def sync(self) -> None:
        """Repeat on every worker what callbacks have changed since `watch`."""
        snapshot = self._snapshot
        if snapshot is None:
            return
        if self._in_shards and snapshot.states_changed() and not snapshot.states_cleared():
            raise TurretError(
                "A callback changed `optimizer.state`, of which this process holds only its own part under "
                "ShardedOptimizer. Call optimizer.state_dict() first, which gathers the rest."
            )
        if snapshot.restructured():
            clock = self._clock_running
            self.stop()
            self.start()
            if clock:
                self._call("start_clock", clock[0] is not None)
                self._clock_running = clock
        elif changes := snapshot.changes():
            self._call("change", changes)
        self._snapshot = None

    @contextmanager
    def changing_controls(self) -> Iterator[None]:
        """Around a change to plain values only: the workers repeat it, and no tensor is copied or compared."""
        if self.group.size == 1 or self._snapshot is not None:
            yield
            return
        before = plain_attributes.read(self.job)
        yield
        if changed := plain_attributes.changed(before, plain_attributes.read(self.job)):
            self._call("change", Changes(changed, {}))

    def peek(self) -> bool:
        self.sync()
        return self._call("peek")

    def train(self, step: int, wants: CaptureRequest) -> None:
        self.sync()
        self._in_shards = self._sharded
        self._call("train", step, wants)

    def current_positions(self) -> dict[str, Position]:
        """Where the data stands, for a checkpoint."""
        self.sync()
        return self._call("collect_positions") if self.worker.training else self.positions

    def evaluate(self, source: Source, step: int, epoch: int, outputs: list[str] | None) -> dict[str, Any]:
        watching = self._snapshot is not None
        if self.worker.training:
            self.sync()
        else:
            self._load()
        try:
            facts = None
            if self.group.size > 1:
                facts = self.worker.facts_of(source) if self.launch else None
                self._ship("evaluate", source, step, epoch, outputs, facts, known=True)
            with self._in_step():
                return self.worker.evaluate(source, step, epoch, outputs, facts)
        finally:
            if watching:
                self.watch()

    def start_clock(self, trace_folder: str | None) -> None:
        """Time each worker's phases until `stop_clock`, or the end of training."""
        self._call("start_clock", trace_folder is not None)
        self._clock_running, self.seconds = (trace_folder,), []

    def stop_clock(self) -> None:
        running, self._clock_running = self._clock_running, None
        if running:
            earlier, self.seconds = self.seconds, self._call("stop_clock", *running)
            for before, phases in zip(earlier, self.seconds, strict=False):  # the workers started afresh in between
                phases.update({phase: phases[phase] + seconds for phase, seconds in before.items()})
