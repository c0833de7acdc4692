"""Refuse a `fit` that could not do what it has been asked to."""

from types import GeneratorType

from torch.optim.lr_scheduler import ReduceLROnPlateau

from turret.chief.limits import Limits
from turret.errors import TurretError
from turret.state.job import Job
from turret.state.train_state import TrainState

_UNSTEPPED = (
    "Nothing steps the ReduceLROnPlateau, so the rate would never change. Add a callbacks.Evaluate, which steps it "
    "with its metric. If a callback of your own is going to, give that `steps_plateau = True`."
)


def _has_unstepped_plateau(state: TrainState) -> bool:
    schedulers = (each for own in state.schedulers.values() for each in own)
    is_unstepped = any(isinstance(each, ReduceLROnPlateau) and not each.last_epoch for each in schedulers)
    return is_unstepped and not any(callback.steps_plateau for callback in state.callbacks)


def check_at_start(job: Job, state: TrainState, limits: Limits) -> None:
    """A script may step a ReduceLROnPlateau itself, if it calls `fit` for one epoch at a time."""
    per_epoch = job.steps_per_epoch or job.primary.examples.batches or 0
    is_short = limits.are_reached(state.step + per_epoch, state.epochs + 1)
    if not is_short and _has_unstepped_plateau(state) and all(callback.readonly for callback in state.callbacks):
        raise TurretError(_UNSTEPPED)
    has_one_pass = isinstance(job.primary.source.given, GeneratorType) and not job.steps_per_epoch
    if has_one_pass and limits.steps is None and (limits.epochs or 0) > state.epochs + 1:
        raise TurretError(
            f"`fit` is asked for {limits.epochs} epochs, but `data` is a generator, which has only one pass. Pass a "
            "list, or an object whose `__iter__` begins anew, such as an IterableDataset."
        )


def check_after_epoch(state: TrainState, epochs: int) -> None:
    """`epochs` is how many the current `fit` has finished."""
    if epochs > 1 and _has_unstepped_plateau(state):
        raise TurretError(_UNSTEPPED)
