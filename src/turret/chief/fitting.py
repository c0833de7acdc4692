"""All that surrounds the loop in one call of `fit`: modes, the lock, restarts, signals, the closing callbacks."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from turret.callbacks.checkpoint import Checkpoint
from turret.callbacks.evaluate import Evaluate
from turret.chief.dispatch import Dispatcher
from turret.chief.loop import Loop
from turret.chief.preparation import prepare
from turret.cluster.processes import signals
from turret.errors import WorkerError, listed, logger
from turret.strategies.sharded import ShardedOptimizer
from turret.text import printable
from turret.tower import modes

if TYPE_CHECKING:
    from turret.trainer import Trainer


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
        for module, training in before.items():
            if module.training == during[module]:
                module.training = training


def fit(trainer: "Trainer", steps: int | None, epochs: int | None) -> None:
    workers, state, storage = trainer._workers, trainer._state, trainer._storage
    dispatcher = Dispatcher(trainer, workers, state, trainer._callbacks)
    if storage and not any(isinstance(callback, Checkpoint) for callback in trainer._callbacks):
        trainer._callbacks.append(trainer._default_checkpoint)
    with ExitStack() as stack:
        stack.enter_context(_training_mode(trainer.model))
        if storage:
            stack.enter_context(storage.directory.held())
            stack.callback(storage.let_go)
        state.stopping = False
        for restarts_left in range(trainer._restarts, -1, -1):
            reached = state.step
            _resume(trainer)
            state.stopping &= state.step == reached  # a restart that loses no step keeps a callback's `stop`
            try:
                _attempt(trainer, dispatcher, steps, epochs)
                break
            except Exception as error:
                _announce(dispatcher, error)
                if not (isinstance(error, WorkerError) and restarts_left) or workers.group.signal:
                    raise
                workers.torn = True
                logger.warning(
                    "%s\nGoing on from the last checkpoint; %d more restart(s) allowed.", error, restarts_left - 1
                )
        stopped = signals.exception_for(workers.group.signal) if workers.group.signal else None
        if stopped:
            _announce(dispatcher, stopped)
        dispatcher.fire("train_end")
    if storage:
        storage.directory.raise_failure()
    if workers.group.signal:  # it may have come during the closing callbacks or the last save
        raise stopped or signals.exception_for(workers.group.signal)


def _resume(trainer: "Trainer") -> None:
    workers, storage = trainer._workers, trainer._storage
    if storage:
        before = trainer.step
        storage.resume(trainer._towers_given)
        if trainer._progress and trainer.step != before:
            print(
                f"resuming {printable(storage.directory.path)} after step {trainer.step}", file=sys.stderr, flush=True
            )
    elif workers.torn:
        workers.torn = False
        lost = (
            ", and the optimizer state of the other workers is lost"
            if isinstance(workers.job.strategy, ShardedOptimizer)
            else ""
        )
        logger.warning(
            "The last fit was cut off, perhaps within an update%s. With a `run_dir` it would be redone.", lost
        )
    workers.summon()
    prepare(workers.job, workers.devices[0])


def _attempt(trainer: "Trainer", dispatcher: Dispatcher, steps: int | None, epochs: int | None) -> None:
    workers, state, storage, callbacks = (trainer._workers, trainer._state, trainer._storage, trainer._callbacks)
    description = trainer._describe() | {"steps": steps, "epochs": epochs}
    logger.info("Training with %s.", ", ".join(f"{name}={value}" for name, value in description.items()))
    schedulers = {name: s for name, s in trainer._schedulers.items() if not isinstance(s, ReduceLROnPlateau)}
    if schedulers != trainer._schedulers and not any(isinstance(callback, Evaluate) for callback in callbacks):
        logger.warning("ReduceLROnPlateau is stepped by callbacks.Evaluate, and there is none.")
    dispatcher.fire("train_start")
    if storage:
        storage.directory.write_settings(description)
        storage.rehearse()
    checkpoint = next((callback for callback in callbacks if isinstance(callback, Checkpoint)), None)
    loop = Loop(workers, state, dispatcher, storage, checkpoint, steps, epochs)
    loop.run(schedulers, trainer._progress, save_first=trainer._restarts > 0)
    if storage:
        storage.directory.wait()


def _announce(dispatcher: Dispatcher, error: BaseException) -> None:
    """Run `on_exception`, without letting a second error hide the first."""
    try:
        dispatcher.fire("exception", None, error)
    except Exception:
        logger.exception("A callback's on_exception raised in its turn.")
