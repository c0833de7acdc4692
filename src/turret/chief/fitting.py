"""All that surrounds the loop in one call of `fit`: modes, the lock, signals, the closing callbacks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from turret.chief.dispatch import Dispatcher
from turret.chief.limits import Limits
from turret.chief.recovery import train_with_recovery
from turret.chief.run import Run
from turret.distributed.processes import signals
from turret.errors import listed, logger
from turret.state import eval_weights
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


def fit(run: Run, trainer: object, limits: Limits) -> None:
    """Carry out `Trainer.fit` on the chief. `trainer` is the object that callbacks are given."""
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
        train_with_recovery(run, dispatcher, limits)
        workers.restore_placement()
        if eval_weights.switchable(state):
            eval_weights.to_eval(state)
        stopped = signals.exception_for(workers.group.signal) if workers.group.signal else None
        if stopped:
            dispatcher.announce(stopped)
        dispatcher.fire("train_end")
    if storage:
        storage.end_stage(limits)
        storage.directory.raise_failure()
    if workers.group.signal:  # it may have come during the closing callbacks or the last save
        raise stopped or signals.exception_for(workers.group.signal)
