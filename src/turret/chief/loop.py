"""The chief's loop in one call of `fit`: what happens in the pauses between the workers' steps."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from turret.callbacks.base import Callback
from turret.checkpoint.history import UnknownMetricError
from turret.chief.dispatch import Dispatcher
from turret.chief.progress import Progress
from turret.chief.run import Run
from turret.errors import TowerError, TurretError, WorkerError, listed, logger
from turret.out_of_memory import is_out_of_memory
from turret.state.train_state import PRIMARY
from turret.step.captured import CaptureRequest
from turret.step.objective import DataEndedError
from turret.worker.executor import ChiefHooks

_UNREACHED_STEP = 100


class _StoppedError(TurretError):
    """A callback that pauses nobody has called `stop` or `save`, so the step that the workers have begun is dropped."""


class Loop:
    """Workers run on by themselves until `_plan` says that the chief has something to do between steps."""

    def __init__(self, run: Run, dispatcher: Dispatcher, steps: int | None, epochs: int | None) -> None:
        self._run = run
        self._job, self._state, self._workers = run.job, run.state, run.workers
        self._dispatcher = dispatcher
        self._steps = steps
        self._epochs = epochs
        self._progress: Progress | None = None
        self._request: CaptureRequest | None = None
        # By step: whose `on_step_end` is due, and whether in the pause that follows rather than as soon as it can be.
        self._due: dict[int, tuple[list[Callback], bool]] = {}
        self._looks = 2  # after the first steps, which tell a set-up on first use from what changes in every step
        self._unsaved = False
        self._has_begun = self._has_had_last_pause = False
        self._pause_is_pending = False  # whether the latest step's pause has yet to be brought to its end

    def run(self) -> None:
        """Train until a limit, a stop, a signal or the end of the data, and save. After a loss, call it again."""
        run, state, workers, dispatcher = self._run, self._state, self._workers, self._dispatcher
        is_first, self._has_begun = not self._has_begun, True
        if run.storage and is_first:  # an earlier `fit` may have failed before it could save
            newest = run.storage.directory.newest_step()
            self._unsaved = (newest or 0) < state.step or (run.restarts > 0 and newest is None)
        self._unsaved |= any(state.pending.values())
        if not (behind := self._pause_is_pending or self._is_behind()):
            if self._finished():
                self._finish()
                return
            workers.script_saver.check()
            if run.restarts and is_first:
                self._end_pause(save=True)
        with self._training():
            if behind:
                self._end_step()
            while not self._finished():
                self._announce_mended()
                if not self._job.primary.source.foreseeable and not workers.peek():
                    if workers.worker.feeds[PRIMARY].dry:
                        raise DataEndedError("")
                    self._end_epochs()
                    continue
                step = state.step + 1
                dispatcher.start_step(step)
                self._unsaved |= bool(state.started)
                if run.stopping:
                    break
                workers.sync()
                if workers.is_due_to_change():
                    self._change_workers()
                if run.seeks_towers and step == run.first_step and not state.finished_updates:
                    self._choose_towers()
                dispatcher.update_edits()
                self._request = dispatcher.request(step)
                with self._stepping(step), workers.training(step, self._request) as executor:
                    executor.train(step, self._request, ChiefHooks(self._plan, self._record))
                captured = workers.captured(step, self._request)
                if state.step < step:  # Async found the stream's end instead of a step
                    continue
                dispatcher.show(captured)
                if state.step >= _UNREACHED_STEP:
                    self._warn_unreached()
                if state.step == _UNREACHED_STEP:
                    workers.compare()
                self._end_step()
            self._announce_mended()

    @contextmanager
    def _stepping(self, step: int) -> Iterator[None]:
        executor = self._workers.worker.executor
        try:
            yield
        except _StoppedError:
            self._request = None
        except WorkerError:
            fault = executor and executor.fault  # of a callback that pauses nobody, which the loss must not hide
            if fault and not isinstance(fault, _StoppedError | WorkerError):
                raise fault from None
            raise
        finally:
            self._pause_is_pending |= self._state.step >= step

    def _announce_mended(self) -> None:
        while self._run.unannounced:
            self._dispatcher.announce(self._run.unannounced.pop(0))
            self._dispatcher.fire("train_start")

    def _change_workers(self) -> None:
        self._workers.restart()
        logger.info("Step %d goes on with %d worker(s).", self._state.step + 1, self._workers.group.size)
        self._write_settings()

    def _write_settings(self) -> None:
        if storage := self._run.storage:
            storage.directory.write_settings(self._run.describe() | {"steps": self._steps, "epochs": self._epochs})

    def save_alone(self) -> None:
        """After a loss that ends the `fit`: save the last finished step, if the chief holds all of it."""
        run = self._run
        if not (run.storage and self._unsaved and self._job.recoverable):
            return
        if self._workers.interrupted:
            logger.warning(
                "A worker was lost in the middle of an update, or of a callback that is not `readonly` or has state. "
                "Step %d could therefore not be saved.",
                self._state.step,
            )
            return
        try:
            pending = [callback for due in self._state.pending.values() for callback in due]
            if any(each.wants or each.wants_gradients or each.wants_tower_gradients for each in pending):
                self._dispatcher.fire_pending()  # a resume could not show them this step
            run.storage.save(*run.retention)
            run.storage.directory.wait()
        except Exception as error:
            logger.warning("A worker was lost, and step %d could not be saved: %s", self._state.step, error)
        else:
            logger.warning("A worker was lost, and step %d has been saved.", self._state.step)

    def _choose_towers(self) -> None:
        """Double them until the first step fits in memory: with room to spare, or else without."""
        run, job, workers = self._run, self._job, self._workers
        fewest, spares = job.towers, True
        while True:
            try:
                workers.dry_run(spares)
                break
            except TowerError as error:
                is_finest = job.towers >= max(feed.examples_held for feed in workers.worker.feeds.values())
                if not is_out_of_memory(error):
                    raise
                if is_finest and not spares:
                    error.args = (f'towers="auto" has come to one example a tower, so more cannot help. {error}',)
                    raise
            workers.stop()
            self._state.carried = {}  # a branch may have had some, for fewer towers
            job.towers, spares = (fewest, False) if is_finest else (2 * job.towers, spares)
            workers.start()
        logger.info("The first step fits in %d tower(s), which this run keeps.", job.towers)
        if run.show_progress:
            print(f"towers: {job.towers}", file=sys.stderr, flush=True)
        self._write_settings()

    def _is_behind(self) -> bool:
        """Whether an error has kept some hooks of the latest step or epoch from being called."""
        state = self._state
        passes = state.positions[PRIMARY]["passes"] if state.positions else 0
        return any(state.pending.values()) or state.epochs < self._job.epoch_of(state.step + 1, passes) - 1

    def _end_step(self) -> None:
        self._dispatcher.fire_pending()
        if self._finished() and not self._job.primary.source.foreseeable and self._dispatcher.epoch_end_wants():
            self._workers.peek()  # if the epoch ends here, a resume could no longer show them this step
        self._end_epochs()
        self._pause_is_pending = False

    @contextmanager
    def _training(self) -> Iterator[None]:
        run, state, workers = self._run, self._state, self._workers
        first_step = state.step
        try:
            workers.script_saver.check()
            workers.start()
            if not any(parameter.requires_grad for parameter in state.model.parameters()):
                logger.warning("No parameter requires grad, so nothing is trained until a callback thaws one.")
            self._progress = Progress(state.step, self._last_step()) if run.show_progress else None
            try:
                yield
            except DataEndedError as ended:
                if state.step == 0:
                    raise TurretError(
                        f"The `data`{ended} is empty. If it is a generator, it has been used up."
                    ) from None
                logger.warning("The data%s ran dry after step %d, so training ends there.", ended, state.step)
            except TowerError as error:
                if not workers.group.signal or workers.interrupted:
                    raise
                logger.warning("While stopping: %s", error)  # the signal may have killed a stream's loader processes
            if state.step > first_step:
                self._warn_unreached()
            self._finish()
        except BaseException:
            with suppress(WorkerError):  # or a restart would pass over the first error
                workers.stop()
            raise
        finally:
            if self._progress:
                self._progress.close()
        workers.stop()

    def _finished(self) -> bool:
        state = self._state
        if self._steps is not None and state.step >= self._steps:
            return True
        return (
            self._run.is_stopping()
            or bool(self._workers.group.signal)
            or (self._epochs is not None and state.epochs >= self._epochs)
        )

    def _plan(self, step: int, ends_pass: bool) -> tuple[bool, list[int]]:
        """Whether the workers are to pause after this step, and which edits they make first."""
        run, dispatcher, per_epoch = self._run, self._dispatcher, self._job.steps_per_epoch
        executor = self._workers.worker.executor
        assert executor is not None
        due, edits = dispatcher.due("step_end", step), dispatcher.edits(step)
        waited_for = self._request or (due and (not executor.weights_current or any(c.pauses for c in due)))
        self._due[step] = due, bool(waited_for)
        pause = (
            waited_for
            or (step % per_epoch == 0 if per_epoch else ends_pass)
            or step in (self._steps, _UNREACHED_STEP)
            or self._workers.group.signal
            or run.is_stopping()
            or run.saving
            or self._workers.has_news
            or (run.storage and run.storage.directory.failed)
            or dispatcher.due("step_start", step + 1)
            or dispatcher.request(step + 1)
        )
        return bool(pause), edits

    def _record(self, step: int, metrics: dict[str, float], examples: int) -> None:
        run, state, storage = self._run, self._state, self._run.storage
        self._unsaved, run.logged = True, frozenset(metrics)
        if storage:
            storage.directory.close_step(state.history)
        state.history.append(step, metrics)
        if self._looks and storage and self._workers.worker.executor and self._workers.worker.executor.weights_current:
            self._looks -= 1
            self._workers.script.look(is_narrow=True)
        state.examples, state.started = state.examples + examples, []
        due, waited_for = self._due.pop(step)
        if due:
            state.pending["step_end"] = due
        if run.exposed or run.gradients or run.tower_gradients:
            self._dispatcher.show(None)
        if self._progress:
            self._progress.update(step, state.epochs + 1, metrics["loss"], examples)
        if due and not waited_for:
            self._workers.group.catch_up()
            asked = run.stopping, run.saving
            try:
                self._dispatcher.fire_pending()
            finally:
                self._workers.show_own_state()
            if (run.stopping, run.saving) != asked:
                raise _StoppedError
        if storage:
            storage.directory.keep_up(state.history)

    def _end_epochs(self) -> None:
        """Announce an epoch that has ended, and then end the pause."""
        state = self._state
        finished = self._job.epoch_of(state.step + 1, self._workers.worker.feeds[PRIMARY].passes) - 1
        while state.epochs < finished:
            state.epochs, self._unsaved = state.epochs + 1, True
            state.pending["epoch_end"] = self._dispatcher.due("epoch_end", state.epochs)
            self._dispatcher.fire_pending()
        self._end_pause(save=False)

    def _finish(self) -> None:
        if not (self._workers.group.signal or self._has_had_last_pause):  # a signal's sender may not wait long
            known = len(self._state.history.latest)
            self._dispatcher.fire("last_pause")
            self._has_had_last_pause = True
            self._unsaved |= len(self._state.history.latest) > known
        self._end_pause(save=True)

    def _end_pause(self, *, save: bool) -> None:
        """Save, if anyone asks to and there is something new."""
        run = self._run
        run.saving |= save and run.storage is not None
        try:
            self._dispatcher.fire("pause")
        except UnknownMetricError:  # what has been trained so far is sound
            self._save(asked=run.storage is not None, compares=False)
            raise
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
        if compares or (asked and self._unsaved):
            self._workers.compare()
        if asked and run.storage and self._unsaved:
            run.storage.save(*run.retention)
            self._unsaved = False

    def _last_step(self) -> int | None:
        """The step at which the run will end, if that can be known."""
        per_epoch = self._job.steps_per_epoch or self._job.primary.source.batches
        by_epochs = self._epochs * per_epoch if self._epochs is not None and per_epoch else None
        return min((limit for limit in (self._steps, by_epochs) if limit is not None), default=None)

    def _warn_unreached(self) -> None:
        state = self._state
        if state.unreached and not state.warned_unreached:
            state.warned_unreached = True
            logger.warning(
                "By step %d, no tower has given a gradient to %s. Unless that is meant, look for a detach() or an "
                "unused layer; if it is, set requires_grad=False.",
                state.step,
                listed(sorted(state.unreached)),
            )
