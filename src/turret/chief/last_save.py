"""Save the finished steps when an error ends a `fit`, if a resume from there can give the right result."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from turret.callbacks.base import wants_tensors
from turret.chief.dispatch import Dispatcher
from turret.chief.run import Run
from turret.errors import CheckpointError, TurretError, WorkerError, logger


def save_after_error(run: Run, dispatcher: Dispatcher, error: BaseException) -> None:
    """Call it while the workers are still running. It raises nothing that would hide `error`."""
    workers, state, failed = run.workers, run.state, dispatcher.failed
    workers.interrupted |= isinstance(error, TurretError) and error.is_torn
    is_urgent = isinstance(error, KeyboardInterrupt) or (isinstance(error, SystemExit) and workers.group.signal)
    if is_urgent or isinstance(error, WorkerError) or not (run.storage and workers.is_training):
        return
    if not (run.is_unsaved and state.step) or state.stale or (isinstance(error, CheckpointError) and not failed):
        return
    try:
        if workers.interrupted:
            raise TurretError("the error has cut an update short.")
        if failed and failed.has_changed_things:
            raise TurretError("the callback had changed the model, the optimizer or the data before it raised.")
        with _hooks_for_resume(run, dispatcher):
            workers.compare()
            run.storage.save(*run.retention)
        run.storage.directory.wait()
    except Exception as problem:
        logger.warning("Step %d could not be saved after the error: %s", state.step, problem)
    else:
        run.is_unsaved = False
        logger.warning("Step %d has been saved. Once the error is mended, the script goes on from there.", state.step)


@contextmanager
def _hooks_for_resume(run: Run, dispatcher: Dispatcher) -> Iterator[None]:
    """For a while, a hook that has raised is pending again, with the attributes that its callback had before."""
    state, failed = run.state, dispatcher.failed
    pending = {event: list(due) for event, due in state.pending.items()}
    with ExitStack() as undo:
        if failed:
            own = vars(failed.callback)
            undo.callback(_replace, own, dict(own))
            _replace(own, failed.attributes)
            if failed.event in pending and failed.callback not in pending[failed.event]:
                pending[failed.event].insert(0, failed.callback)
        # No checkpoint holds the step's exposed tensors and gradients. A callback that only looks on can do without.
        curious = [each for due in pending.values() for each in due if wants_tensors(each)]
        has_epoch_ended = state.epochs < run.job.epoch_of(state.step + 1, run.workers.passes) - 1
        if not all(each.readonly for each in curious) or (has_epoch_ended and dispatcher.epoch_end_wants()):
            raise TurretError("a callback that is still due wants tensors of that step.")
        undo.callback(setattr, state, "pending", state.pending)
        state.pending = {event: [each for each in due if each not in curious] for event, due in pending.items()}
        yield


def _replace(attributes: dict[str, object], values: dict[str, object]) -> None:
    attributes.clear()
    attributes.update(values)


def save_alone(run: Run, dispatcher: Dispatcher) -> None:
    """Save the last finished step, if the chief holds all of it, after a lost worker has ended the `fit`."""
    if not (run.storage and run.is_unsaved and run.job.recoverable):
        return
    if run.workers.interrupted:
        logger.warning(
            "A worker was lost in the middle of an update, or of a callback that is not `readonly` or has state. "
            "Step %d could therefore not be saved.",
            run.state.step,
        )
        return
    try:
        pending = [callback for due in run.state.pending.values() for callback in due]
        if any(map(wants_tensors, pending)):
            dispatcher.fire_pending()  # a resume could not show them this step
        run.storage.save(*run.retention)
        run.storage.directory.wait()
    except Exception as error:
        logger.warning("A worker was lost, and step %d could not be saved: %s", run.state.step, error)
    else:
        logger.warning("A worker was lost, and step %d has been saved.", run.state.step)
