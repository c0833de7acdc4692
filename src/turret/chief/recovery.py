"""Run the loop until it ends: resume from a checkpoint first, and go on after each loss of a worker."""

import sys

from turret.checks import lints
from turret.chief import requests
from turret.chief.checkpointing.branching import branch
from turret.chief.checkpointing.saving import Saver, prepare_for
from turret.chief.dispatch import Dispatcher
from turret.chief.last_save import save_alone
from turret.chief.limits import Limits
from turret.chief.loop import Loop
from turret.chief.run import Run
from turret.errors import WorkerError, logger
from turret.text import printable


def train_with_recovery(run: Run, dispatcher: Dispatcher, limits: Limits) -> None:
    """Under most strategies the chief has every finished step, so a lost worker costs nothing but a new group.

    The loop forms that group when it starts the workers again. If the chief lacks something, `Run.take_restart` marks
    the workers as `interrupted`, and the run goes back to its checkpoint, as a new script would.
    """
    run.restarts_left, run.unannounced = run.restarts, []
    loop = None
    while True:
        starts_afresh = False
        if loop is None or run.workers.interrupted:
            starts_afresh, reached = True, run.state.step
            _resume(run, limits)
            run.stopping &= run.state.step == reached  # a restart that loses no step keeps a callback's `stop`
            loop = Loop(run, dispatcher, limits)
        try:
            _start_training(run, dispatcher, limits) if starts_afresh else dispatcher.fire("train_start")
            loop.run()
            if run.storage:
                run.storage.directory.wait()
            return
        except Exception as error:
            goes_on = isinstance(error, WorkerError) and _recover(run, dispatcher, error)
            dispatcher.announce(error)  # on_exception
            if not goes_on:
                raise


def _recover(run: Run, dispatcher: Dispatcher, error: WorkerError) -> bool:
    """Return whether the run goes on after losing a worker. If no restart is left, save what the chief has."""
    # At step 0, `on_train_start` may set the model up again, and so undo what that step has done so far.
    has_begun = run.state.step == 0 and bool(run.state.finished_updates or run.state.started)
    run.workers.interrupted |= has_begun and run.job.survives
    if run.take_restart(error):
        return True
    run.workers.close()
    save_alone(run, dispatcher)
    return False


def _resume(run: Run, limits: Limits) -> None:
    """Load the newest checkpoint, or that of the parent run, if there is one that the trainer is not at already.

    That restores the chief's `TrainState`: weights, optimizers, schedulers, callbacks and the positions in the data.
    The loop then sends it to the workers, as it does for a new run, so their number does not matter.
    """
    workers, storage, before, has_branched = run.workers, run.storage, run.state.step, False
    if storage:
        run.retention = run.retention._replace(best=None)  # the directory knows its own
        has_branched = storage.resume(run.towers_given, run.parent_run, limits)
    elif run.parent_run and not before:
        saved, has_branched = run.parent_run.find(), True
        prepare_for(saved, workers, run.towers_given)
        branch(saved, workers, Saver(workers))
    else:
        workers.check_whole()
    if has_branched:
        run.first_step = run.state.step + 1
    if run.state.step != before and not limits.only_load and limits.are_reached(run.state.step, run.state.epochs):
        logger.warning(
            "The %s is at step %d and epoch %d already, so this `fit` trains nothing: its limits count from the start.",
            *("branch" if has_branched else "run", run.state.step, run.state.epochs),
        )
    if run.show_progress and run.state.step != before:
        what = f"branching from {printable(run.parent_run.path)}" if run.parent_run and has_branched else ""
        what = what or f"resuming {printable(storage.directory.place if storage else '')}"
        print(f"{what} after step {run.state.step}", file=sys.stderr, flush=True)
    prepare_for(None, workers, run.towers_given)


def _start_training(run: Run, dispatcher: Dispatcher, limits: Limits) -> None:
    """Call `on_train_start`, and refuse now whatever the first save would refuse."""
    description = run.describe() | limits._asdict()
    logger.info("Training with %s.", ", ".join(f"{name}={value}" for name, value in description.items()))
    requests.check_at_start(run.job, run.state, limits)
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
        lints.warn_of_lengths(run.job, run.state)
    if run.storage:
        run.storage.directory.write_settings(description)
        run.storage.dry_run()
