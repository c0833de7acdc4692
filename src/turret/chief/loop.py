"""The chief's loop over steps. Workers run on by themselves, and pause only when the chief has something to do."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from turret.checks import lints
from turret.chief import requests
from turret.chief.auto_towers import choose_towers
from turret.chief.between_pauses import CHECKED_STEP, StepRunner
from turret.chief.dispatch import Dispatcher
from turret.chief.last_save import save_after_error
from turret.chief.limits import Limits
from turret.chief.progress import Progress
from turret.chief.rounds import Rounds
from turret.chief.run import Run
from turret.errors import TowerError, TurretError, WorkerError, logger
from turret.state.train_state import PRIMARY
from turret.step.objective import DataEndedError
from turret.step.schedulers import Schedulers, end_epochs


class Loop:
    def __init__(self, run: Run, dispatcher: Dispatcher, limits: Limits) -> None:
        self._run, self._dispatcher, self._limits = run, dispatcher, limits
        self._job, self._state, self._workers = run.job, run.state, run.workers
        self._steps = StepRunner(run, dispatcher, limits)
        self._rounds = Rounds(run)
        self._has_begun = self._has_had_last_pause = False
        self._pause_is_pending = False  # whether an error has cut short the pause after the latest step
        self._epochs_before = run.state.epochs
        run.is_unsaved = False

    def run(self) -> None:
        """Train until a limit, a stop, a signal or the end of the data, and save.

        If a worker is lost, this raises. Called again, it goes on where it was: see `recovery.py`.
        """
        run, dispatcher = self._run, self._dispatcher
        if not self._begin():
            return
        with self._workers_started():
            if self._pause_is_pending:
                self._end_step()
            while not self._finished():
                self._announce_recoveries()
                if self._stream_has_ended():
                    self._end_epochs_and_pause()
                    continue
                step = self._state.step + 1
                dispatcher.start_step(step)  # on_step_start
                run.is_unsaved |= bool(self._state.started)
                if run.stopping:
                    break
                self._update_workers(step)  # with what callbacks have changed
                self._rounds.make_if_due(step)  # with `Rollouts`: generate and score
                self._dispatcher.update_edits()
                if self._run_until_pause(step):  # one step or many, each of which calls `step/update.py`
                    self._end_step()  # on_step_end, on_epoch_end, and a checkpoint if one is due
            self._announce_recoveries()

    def _begin(self) -> bool:
        """Find out what an earlier `fit` or a lost worker has left undone. False if no worker needs to be started."""
        run, state = self._run, self._state
        is_first, self._has_begun = not self._has_begun, True
        if run.storage and is_first:  # an earlier `fit` may have failed before it could save
            newest = run.storage.directory.newest_step()
            run.is_unsaved = (newest or 0) < state.step or (run.restarts > 0 and newest is None)
        run.is_unsaved |= any(state.pending.values())
        self._pause_is_pending |= self._has_pending_hooks()
        if self._pause_is_pending:
            return True
        if self._finished():
            self._finish()
            return False
        self._workers.script_saver.check()
        if run.restarts and is_first:  # so that there is a checkpoint to go back to
            self._end_pause(save=True)
        return True

    def _stream_has_ended(self) -> bool:
        """Whether the pass over a stream is over, which shows only when the chief reads on."""
        if self._job.primary.source.foreseeable or self._workers.peek():
            return False
        if self._workers.worker.feeds[PRIMARY].dry:
            raise DataEndedError("")
        return True

    def _update_workers(self, step: int) -> None:
        run, workers = self._run, self._workers
        workers.sync()
        if workers.is_due_to_change():  # a resize, or a replacement for a lost worker
            workers.restart()
            logger.info("Step %d goes on with %d worker(s).", step, workers.group.size)
            run.write_settings(self._limits)
        if run.seeks_towers and step == run.first_step and not self._state.finished_updates:
            choose_towers(run)
            run.write_settings(self._limits)

    def _run_until_pause(self, step: int) -> bool:
        """Run steps until a pause, and return whether any was made. `Async` may find the end of a stream instead."""
        state = self._state
        try:
            captured = self._steps.run_until_pause(step)
        finally:
            self._pause_is_pending |= state.step >= step
        if state.step < step:
            return False
        self._dispatcher.show(captured)
        if state.step >= CHECKED_STEP:
            lints.warn_of_unreached(state)
        if state.step == CHECKED_STEP:
            self._workers.compare()
        return True

    def _announce_recoveries(self) -> None:
        """Tell the callbacks of the workers that were lost, and replaced, in the middle of another callback."""
        while self._run.unannounced:
            self._dispatcher.announce(self._run.unannounced.pop(0))
            self._dispatcher.fire("train_start")

    def _has_pending_hooks(self) -> bool:
        """Whether an error has kept some hooks of the latest step or epoch from being called."""
        state = self._state
        passes = state.positions[PRIMARY]["passes"] if state.positions else 0
        return any(state.pending.values()) or state.epochs < self._job.epoch_of(state.step + 1, passes) - 1

    def _end_step(self) -> None:
        self._dispatcher.fire_pending()
        if self._finished() and not self._job.primary.source.foreseeable and self._dispatcher.epoch_end_wants():
            # Find out now whether the stream has ended: `on_epoch_end` needs this step's exposed tensors, which no
            # checkpoint holds.
            self._workers.peek()
        self._end_epochs_and_pause()
        self._pause_is_pending = False

    @contextmanager
    def _workers_started(self) -> Iterator[None]:
        """Start the workers for the block, and afterwards save and stop them."""
        run, state, workers = self._run, self._state, self._workers
        first_step = state.step
        try:
            workers.script_saver.check()
            Schedulers(self._job, state, on_chief=True).catch_up()
            workers.start()
            if not any(parameter.requires_grad for parameter in state.model.parameters()):
                logger.warning("No parameter requires grad, so nothing is trained until a callback thaws one.")
            self._steps.progress = Progress(state.step, self._last_step()) if run.show_progress else None
            try:
                yield
            except DataEndedError as ended:
                if state.step == 0:
                    raise TurretError(
                        f"The `data`{ended} is empty. If it is a generator, it has been used up."
                    ) from None
                if self._limits != Limits(None, None):
                    raise TurretError(
                        f"The data{ended} ran dry after step {state.step}, before `fit` had reached its limit. A "
                        "generator has only one pass: give it more items, or ask for fewer steps or epochs."
                    ) from None
                logger.info("The data%s ran dry after step %d, so training ends there.", ended, state.step)
            except TowerError as error:
                if not workers.group.signal or workers.interrupted:
                    raise
                logger.warning("While stopping: %s", error)  # the signal may have killed a stream's loader processes
            if state.step > first_step:
                lints.warn_of_unreached(state)
            self._finish()
        except BaseException as error:
            try:
                with self._rounds.as_before_failure():
                    save_after_error(run, self._dispatcher, error)
            finally:
                with suppress(WorkerError):  # or a restart would pass over the first error
                    workers.stop()
            raise
        finally:
            if self._steps.progress:
                self._steps.progress.close()
        workers.stop()

    def _finished(self) -> bool:
        has_reached_limit = self._limits.are_reached(self._state.step, self._state.epochs)
        return has_reached_limit or self._run.is_stopping() or bool(self._workers.group.signal)

    def _end_epochs_and_pause(self) -> None:
        """Announce an epoch that has ended, and then end the pause."""
        state = self._state
        finished = self._job.epoch_of(state.step + 1, self._workers.passes) - 1
        while state.epochs < finished:
            state.epochs, self._run.is_unsaved = state.epochs + 1, True
            state.pending["epoch_end"] = self._dispatcher.due("epoch_end", state.epochs)
            end_epochs(state)
            self._dispatcher.fire_pending()
            requests.check_after_epoch(state, state.epochs - self._epochs_before)
        self._end_pause(save=False)

    def _finish(self) -> None:
        if not (self._workers.group.signal or self._has_had_last_pause):  # a signal's sender may not wait long
            known = len(self._state.history.latest)
            self._dispatcher.fire("last_pause")
            self._has_had_last_pause = True
            self._run.is_unsaved |= len(self._state.history.latest) > known
        self._end_pause(save=True)

    def _end_pause(self, *, save: bool) -> None:
        """Save, if anyone asks to and there is something new."""
        run = self._run
        run.saving |= save and run.storage is not None
        self._dispatcher.fire("pause")
        asked, run.saving = run.saving, False
        try:
            self._save(asked=asked, compares=save)
        except WorkerError:
            run.saving = asked
            raise

    def _save(self, *, asked: bool, compares: bool) -> None:
        run = self._run
        if run.storage:
            run.storage.directory.raise_failure()
        if compares or (asked and self._run.is_unsaved):
            self._workers.compare()
        if asked and run.storage and self._run.is_unsaved:
            run.storage.save(*run.retention)
            self._run.is_unsaved = False

    def _last_step(self) -> int | None:
        """The step at which the run will end, if that can be known."""
        per_epoch = self._job.steps_per_epoch or self._job.primary.examples.batches
        by_epochs = self._limits.epochs * per_epoch if self._limits.epochs is not None and per_epoch else None
        return min((limit for limit in (self._limits.steps, by_epochs) if limit is not None), default=None)
