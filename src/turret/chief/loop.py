"""One call of `fit`, on the chief: from the resume to the last checkpoint."""

from typing import Any

from turret.callbacks.checkpoint import Checkpoint
from turret.chief.dispatch import Dispatcher
from turret.chief.progress import Progress
from turret.chief.state import RunState
from turret.chief.storage import Storage
from turret.chief.workers import Workers
from turret.errors import TowerError, TurretError, listed, logger
from turret.state.job import NOTHING
from turret.step.executor import Command, DataEndedError
from turret.step.update import Outcome

_UNREACHED_STEP = 100


class Loop:
    """Workers run on by themselves until `_pause` says that the chief has something to do between steps."""

    def __init__(
        self,
        workers: Workers,
        state: RunState,
        dispatcher: Dispatcher,
        storage: Storage | None,
        checkpoint: Checkpoint | None,
        steps: int | None,
        epochs: int | None,
    ) -> None:
        self._workers = workers
        self._job = workers.job
        self._state = state
        self._dispatcher = dispatcher
        self._storage = storage
        self._checkpoint = checkpoint
        self._steps = steps
        self._epochs = epochs
        self._progress: Progress | None = None
        self._wants = NOTHING
        self._outcome: Outcome | None = None
        self._from_towers: frozenset[str] = frozenset()
        self._unsaved = False

    def run(self, schedulers: dict[str, Any], show_progress: bool, save_first: bool) -> None:
        """Train until a limit, a stop, a signal or the end of the data, and save."""
        workers, state = self._workers, self._state
        if self._storage:  # an earlier `fit` may have failed before it could save
            newest = self._storage.directory.newest_step()
            self._unsaved = (newest or 0) < state.step or (save_first and newest is None)
        if save_first or self._finished():
            self._save(anyway=True)
        if self._finished():
            return
        workers.worker.command = Command(self._pause, self._record, schedulers)
        first_step = state.step
        try:
            workers.start()
            if not any(parameter.requires_grad for parameter in self._job.model.parameters()):
                logger.warning("No parameter requires grad, so nothing is trained until a callback thaws one.")
            self._progress = Progress(state.step, self._last_step()) if show_progress else None
            try:
                self._train()
            except DataEndedError as ended:
                if state.step == 0:
                    raise TurretError(
                        f"The `data`{ended} is empty. If it is a generator, it has been used up."
                    ) from None
                logger.warning("The data%s ran dry after step %d, so training ends there.", ended, state.step)
            except TowerError as error:
                # The signal may have killed a stream's loader processes. With one objective, nothing is half done.
                if not workers.group.signal or len(self._job.tasks) > 1 or workers.torn:
                    raise
                logger.warning("While stopping: %s", error)
            if state.step > first_step:
                self._warn_unreached()
            self._save(anyway=True)
        finally:
            workers.worker.command = None
            if self._progress:
                self._progress.close()
            workers.stop()

    def _train(self) -> None:
        workers, state, dispatcher = self._workers, self._state, self._dispatcher
        while not self._finished():
            if not self._job.primary.source.foreseeable and not workers.peek():
                if workers.worker.feeds[""].dry:
                    raise DataEndedError("")
                self._end_epochs()
                continue
            step = state.step + 1
            dispatcher.fire("step_start", step)
            if state.stopping:
                return
            self._wants, self._outcome = dispatcher.wants(step), None
            workers.train(step, self._wants)
            if self._outcome is None:  # Async found the stream's end instead of a step
                continue
            self._from_towers = frozenset(state.metrics)
            dispatcher.show(self._wants, self._outcome)
            if state.step >= _UNREACHED_STEP:
                self._warn_unreached()
            dispatcher.fire("step_end", state.step)
            self._end_epochs()

    def _finished(self) -> bool:
        state = self._state
        if self._steps is not None and state.step >= self._steps:
            return True
        return (
            state.stopping
            or bool(self._workers.group.signal)
            or (self._epochs is not None and state.epochs >= self._epochs)
        )

    def _pause(self, step: int, ends_pass: bool) -> bool:
        per_epoch = self._job.steps_per_epoch
        return bool(
            (step % per_epoch == 0 if per_epoch else ends_pass)
            or step in (self._steps, _UNREACHED_STEP)
            or self._workers.group.signal
            or self._state.stopping
            or self._wants is not NOTHING
            or (self._checkpoint and self._checkpoint._scheduled(step))
            or self._dispatcher.needs_pause(step)
        )

    def _record(self, step: int, outcome: Outcome) -> None:
        state, storage = self._state, self._storage
        self._outcome, self._unsaved = outcome, True
        if storage:
            storage.directory.close_step(state.history)
        state.history._append(step, outcome.metrics)
        state.examples += outcome.examples
        if self._progress:
            self._progress.update(step, state.epochs + 1, outcome.metrics["loss"], outcome.examples)
        if storage:
            storage.directory.keep_up(state.history)

    def _end_epochs(self) -> None:
        """Announce an epoch that has ended, and then save if that is due."""
        state = self._state
        finished = self._job.epoch_of(state.step + 1, self._workers.worker.feeds[""].passes) - 1
        while state.epochs < finished:
            state.epochs, self._unsaved = state.epochs + 1, True
            self._dispatcher.fire("epoch_end", state.epochs)
        self._save(anyway=False)

    def _save(self, *, anyway: bool) -> None:
        storage, checkpoint, state = self._storage, self._checkpoint, self._state
        if (
            storage
            and checkpoint
            and self._unsaved
            and checkpoint._saves(state.step, state.metrics, self._from_towers, anyway)
        ):
            storage.save(checkpoint._keep, checkpoint._best_step)
            self._unsaved = False

    def _last_step(self) -> int | None:
        """The step at which the run will end, if that can be known."""
        per_epoch = self._job.steps_per_epoch or self._job.primary.source.batches
        by_epochs = self._epochs * per_epoch if self._epochs is not None and per_epoch else None
        return min((limit for limit in (self._steps, by_epochs) if limit is not None), default=None)

    def _warn_unreached(self) -> None:
        state = self._state
        if not state.warned_unreached and (names := self._workers.find_unreached()):
            state.warned_unreached = True
            logger.warning(
                "By step %d, no tower has given a gradient to %s. Unless that is meant, look for a detach() or an "
                "unused layer; if it is, set requires_grad=False.",
                state.step,
                listed(sorted(names)),
            )
