"""All that surrounds the loop in one call of `fit`: modes, the lock, restarts, signals, the closing callbacks."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from turret.checks import lints
from turret.chief.checkpointing.branching import branch
from turret.chief.checkpointing.saving import Saver, prepare_for
from turret.chief.dispatch import Dispatcher
from turret.chief.loop import Loop
from turret.chief.run import Run
from turret.distributed.processes import signals
from turret.errors import TowerError, WorkerError, listed, logger
from turret.state import eval_weights
from turret.text import printable
from turret.tower import modes


@contextmanager
def _training_mode(model: nn.Module) -> Iterator[None]:
    """Train a model that is in eval mode, and afterwards put back each flag that no callback has changed."""
    before = modes.flags(model)
    if not model.training:
        model.train()
    elif frozen := [name for name, module in model.named_modules() if not module.training]:
        logger.info("These modules stay in eval mode: %s.", listed(frozen, 20))
    during = modes.flags(model)
    try:
        yield
    finally:
        for (module, training), (_, trained_in) in zip(before, during, strict=True):
            if module.training == trained_in:
                module.training = training


def fit(run: Run, trainer: object, steps: int | None, epochs: int | None) -> None:
    """Callbacks are given `trainer`."""
    workers, state, storage, dispatcher = run.workers, run.state, run.storage, Dispatcher(run, trainer)
    with ExitStack() as stack:
        stack.enter_context(_training_mode(state.model))
        stack.enter_context(state.given.training(state.optimizers, state.settings))
        if storage:
            stack.enter_context(storage.directory.held())
            stack.callback(storage.let_go)
        workers.script.take_from_script()
        stack.callback(workers.script.leave_to_script)
        stack.callback(workers.script.callbacks.end)
        run.stopping = run.saving = False
        eval_weights.to_training(state)
        attempts = _Attempts(run, dispatcher, steps, epochs)
        while not attempts.have_ended:
            with attempts.next() as loop:
                attempts.begin()
                loop.run()
                if storage:
                    storage.directory.wait()
        workers.restore_placement()
        if eval_weights.switchable(state):
            eval_weights.to_eval(state)
        stopped = signals.exception_for(workers.group.signal) if workers.group.signal else None
        if stopped:
            dispatcher.announce(stopped)
        dispatcher.fire("train_end")
    if storage:
        storage.directory.raise_failure()
    if workers.group.signal:  # it may have come during the closing callbacks or the last save
        raise stopped or signals.exception_for(workers.group.signal)


class _Attempts:
    """Runs the loop again after each loss of a worker, as often as `restarts` allows."""

    def __init__(self, run: Run, dispatcher: Dispatcher, steps: int | None, epochs: int | None) -> None:
        run.restarts_left, run.unannounced = run.restarts, []
        self.have_ended = False
        self._run, self._dispatcher, self._limits = run, dispatcher, (steps, epochs)
        self._loop: Loop | None = None
        self._is_fresh = True  # whether the current attempt starts from what is saved

    @contextmanager
    def next(self) -> Iterator[Loop]:
        run = self._run
        self._is_fresh = self._loop is None or run.workers.interrupted
        if self._loop is None or self._is_fresh:
            reached = run.state.step
            _resume(run, *self._limits)
            run.stopping &= run.state.step == reached  # a restart that loses no step keeps a callback's `stop`
            self._loop = Loop(run, self._dispatcher, *self._limits)
        try:
            yield self._loop
            self.have_ended = True
        except Exception as error:
            # At step 0, `on_train_start` may set the model up again, and so undo what that step has done so far.
            has_begun = run.state.step == 0 and bool(run.state.finished_updates or run.state.started)
            run.workers.interrupted |= has_begun and run.job.survives and isinstance(error, WorkerError)
            goes_on = isinstance(error, WorkerError) and run.take_restart(error)
            if isinstance(error, WorkerError) and not goes_on:
                run.workers.close()
                self._loop.save_alone()
            self._dispatcher.announce(error)
            if not goes_on:
                raise

    def begin(self) -> None:
        _begin(self._run, self._dispatcher, *self._limits) if self._is_fresh else self._dispatcher.fire("train_start")


def _resume(run: Run, steps: int | None, epochs: int | None) -> None:
    workers, storage, before, has_branched = run.workers, run.storage, run.state.step, False
    if storage:
        run.retention = run.retention._replace(best=None)  # the directory knows its own
        has_branched = storage.resume(run.towers_given, run.parent_run)
    elif run.parent_run and not before:
        saved, has_branched = run.parent_run.find(), True
        prepare_for(saved, workers, run.towers_given)
        branch(saved, workers, Saver(workers))
    elif run.state.stale:
        raise TowerError(run.state.stale)
    elif workers.interrupted:
        workers.interrupted = False
        lost = ", and the optimizer state of the other workers is lost" if run.job.strategy.shards_state else ""
        logger.warning(
            "The last fit was cut off, perhaps within an update%s. With a `run_dir` it would be redone.", lost
        )
    if has_branched:
        run.first_step = run.state.step + 1
        if (steps and steps <= run.state.step) or (epochs and epochs <= run.state.epochs):
            logger.warning(
                "The branch begins after step %d and epoch %d, so it trains nothing: the limits of `fit` count those.",
                *(run.state.step, run.state.epochs),
            )
    if run.show_progress and run.state.step != before:
        what = f"branching from {printable(run.parent_run.path)}" if run.parent_run and has_branched else ""
        what = what or f"resuming {printable(storage.directory.place if storage else '')}"
        print(f"{what} after step {run.state.step}", file=sys.stderr, flush=True)
    prepare_for(None, workers, run.towers_given)


def _begin(run: Run, dispatcher: Dispatcher, steps: int | None, epochs: int | None) -> None:
    description = run.describe() | {"steps": steps, "epochs": epochs}
    logger.info("Training with %s.", ", ".join(f"{name}={value}" for name, value in description.items()))
    has_plateau = any(isinstance(each, ReduceLROnPlateau) for own in run.state.schedulers.values() for each in own)
    if has_plateau and not any(callback.steps_plateau for callback in run.state.callbacks):
        logger.warning("ReduceLROnPlateau is stepped by callbacks.Evaluate, and there is none.")
    script, saver = run.workers.script, run.workers.script_saver
    script.begin()
    if run.storage:
        script.callbacks.end()
        script.callbacks.begin(script.objects)
        saver.restore_optimizers()
    dispatcher.fire("train_start")
    saver.restore_optimizers()
    if run.job.self_check:
        lints.warn_of_eval_mode(run.state)
    if run.storage:
        run.storage.directory.write_settings(description)
        run.storage.dry_run()
