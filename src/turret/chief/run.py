"""A run as the calling process holds it: all that a `Trainer` is made of."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from turret.chief.checkpointing.parent_run import ParentRun
from turret.chief.checkpointing.storage import Storage
from turret.chief.description import describe
from turret.chief.limits import Limits
from turret.chief.ranks import follow, lead
from turret.chief.workers import Workers
from turret.data.source import Source
from turret.disk import building
from turret.distributed.processes import signals
from turret.errors import TowerError, TurretError, WorkerError, logger
from turret.out_of_memory import OutOfMemoryError, is_out_of_memory, let_go
from turret.state.job import Job
from turret.state.train_state import TrainState

T = TypeVar("T")


class Retention(NamedTuple):
    """Which checkpoints stay after a save."""

    keep: int | None = None  # the latest so many; None for all
    best: int | None = None  # the step of one more checkpoint to keep


@dataclass
class Run:
    job: Job
    state: TrainState
    workers: Workers
    storage: Storage | None
    restarts: int
    show_progress: bool
    towers_given: bool
    seeks_towers: bool  # whether the towers are doubled at the first step, until it fits in memory

    parent_run: ParentRun | None = None  # of a branch
    first_step: int = 1  # the first step that this run makes itself, which is later in a branch
    method: str | None = None  # the public method that is running
    event: str | None = None  # whose callbacks are running
    restarts_left: int = 0  # in the current `fit`
    unannounced: list[WorkerError] = field(default_factory=list)  # workers lost and replaced within a callback
    cut_off: object = None  # a generator whose evaluation a lost worker has ended
    stopping: bool = False
    is_unsaved: bool = False  # whether the run has come further than its newest checkpoint
    deadline: float | None = None  # of the current `fit`, by `time.monotonic`
    saving: bool = False  # whether a checkpoint has been asked for
    retention: Retention = field(default_factory=Retention)
    logged: frozenset[str] = frozenset()  # the latest step's metrics that no callback has added

    # What due callbacks wanted of the latest step.
    exposed: dict[str, list[Any]] = field(default_factory=dict)
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)
    tower_gradients: list[dict[str, torch.Tensor]] = field(default_factory=list)

    @property
    def current_step(self) -> int:
        return self.state.step + (self.event == "step_start")

    @property
    def current_epoch(self) -> int:
        return self.state.epochs + (self.event in ("step_start", "step_end"))

    def is_stopping(self) -> bool:
        """Whether `stop` has been called, or the time is up, which counts as the same."""
        self.stopping |= self.deadline is not None and time.monotonic() >= self.deadline
        return self.stopping

    def describe(self) -> dict[str, Any]:
        """The settings of the run, as plain values."""
        return describe(self.workers, self.parent_run)

    def write_settings(self, limits: Limits) -> None:
        if self.storage:
            self.storage.directory.write_settings(self.describe() | limits._asdict())

    def watch(self, callback: object) -> None:
        """Start watching for changes, before user code that may make some."""
        self.workers.watch()
        if self.event not in (None, "train_end", "exception"):  # after those, the whole job is sent again
            is_rare = self.event in ("train_start", "epoch_end", "last_pause") or getattr(callback, "is_rare", False)
            self.workers.script.watch(id(callback), is_rare=is_rare)

    def check_paused(self, name: str) -> None:
        if self.workers.group.busy:
            raise TurretError(
                f"{name} cannot be called from a tower, a transform or a hook, nor while the workers run on. "
                "Use a callback that pauses them."
            )

    def _on_chief(self, action: Callable[[], T]) -> T:
        """Run `action`, add advice if memory runs out, and leave the model where the user expects it."""
        try:
            return action()
        except Exception as error:
            if not is_out_of_memory(error) or isinstance(error, TowerError):
                raise
            let_go(error)
            kind = WorkerError if isinstance(error, WorkerError) else OutOfMemoryError
            raise kind(f"{error}\n{self.job.advice_on_memory(in_tower=False)}") from error
        finally:
            self.workers.restore_placement()

    def take_restart(self, error: WorkerError) -> bool:
        """Use up one of the `restarts` for this error, if there is one left, and say how the run goes on."""
        workers = self.workers
        if not self.restarts_left or workers.group.signal:
            return False
        self.restarts_left -= 1
        workers.interrupted |= not self.job.recoverable
        workers.waits_for_all = not self.job.recoverable
        where = (
            "from the last checkpoint" if workers.interrupted else f"after step {self.state.step}, with nothing lost"
        )
        logger.warning("%s\nGoing on %s; %d more restart(s) allowed.", error, where, self.restarts_left)
        return True

    def _through_losses(self, action: Callable[[], T]) -> T:
        """Run a callback's evaluation, and retry if a worker dies in it, since the callback itself cannot be rerun."""
        workers = self.workers
        was_training = workers.is_training
        while True:
            try:
                if was_training and not workers.is_training:
                    workers.start_within_callback()
                return action()
            except WorkerError as error:
                if workers.interrupted or not (self.job.recoverable and self.take_restart(error)):
                    raise
                self.unannounced.append(WorkerError(str(error)))

    def _once(self, action: Callable[[], T], iterator: object) -> T:
        """Run a callback's evaluation on data that cannot be read again."""
        if iterator is self.cut_off:
            raise TurretError(
                "A worker was lost while this generator was being evaluated, so a part of it is used up. Pass a list, "
                "or make the generator inside the callback."
            )
        try:
            return action()
        except WorkerError:
            self.cut_off = iterator
            raise

    def call(self, name: str, action: Callable[[], T], source: Source | None = None) -> T:
        """Carry out a public method: within the one that is running, if a callback called it."""
        if self.method:
            self.check_paused(name)
            if self.method != "fit" or source is None:
                return action()
            return self._through_losses(action) if source.can_be_read_again else self._once(action, source.given)
        workers, fits = self.workers, name == "fit"
        if torch.is_autocast_enabled(workers.devices[0].type) or (fits and torch.is_inference_mode_enabled()):
            raise TurretError(
                f"{name} was called under autocast or inference mode, which would hold for this process alone. "
                "Call it outside; for autocast, pass `precision`."
            )
        if name in ("evaluate", "predict") and self.storage and workers.is_chief:
            self.storage.warn_if_not_resumed(name)
        self.method = name
        try:
            with building.suspended(), workers.entered(name, source):
                workers.group.signal = 0
                with (
                    signals.deferred(lambda number: setattr(workers.group, "signal", number)) if fits else nullcontext()
                ):
                    on_chief = partial(self._on_chief, action)
                    result: T = lead(workers, on_chief, trains=fits) if workers.is_chief else follow(workers)
                    if workers.group.signal:  # it may have reached some rank after the last step
                        raise signals.exception_for(workers.group.signal)
                    return result
        finally:
            self.method = None
