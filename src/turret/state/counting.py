"""Schedulers that are not simply stepped after each update: those given to `per_epoch`, and timm's."""

from dataclasses import dataclass
from typing import Any

from turret.errors import TurretError
from turret.state.schedules import Wrapper, load_state, state_of


@dataclass(frozen=True, eq=False)
class PerEpoch:
    scheduler: Any


def per_epoch(scheduler: Any) -> PerEpoch:
    """Pass this as `scheduler=` to have a torch scheduler stepped at the end of each epoch, not after each update."""
    if isinstance(scheduler, list | tuple):
        raise TurretError("per_epoch takes one scheduler. For several, pass [per_epoch(one), per_epoch(other)].")
    if getattr(scheduler, "t_in_epochs", True) is False:
        raise TurretError(f"This {type(scheduler).__name__} counts updates. Leave per_epoch out, or set t_in_epochs.")
    return PerEpoch(unwrapped(scheduler))


def unwrapped(given: Any) -> Any:
    return given.scheduler if isinstance(given, PerEpoch) else given


def takes_counts(scheduler: Any) -> bool:
    """Whether it is told the number of finished updates and epochs, as timm's are."""
    return callable(getattr(scheduler, "step_update", None))


def adapted(given: Any) -> Any:
    """Return a scheduler whose `step` is called after each update."""
    return Counting(unwrapped(given)) if isinstance(given, PerEpoch) or takes_counts(given) else given


class Counting(Wrapper):
    """Counts a run's updates and epochs, and steps its scheduler at those that concern it."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler, self.updates, self.epochs = scheduler, 0, 0

    @property
    def optimizer(self) -> Any:
        return self.scheduler.optimizer

    def step(self) -> None:
        if takes_counts(self.scheduler):
            self.scheduler.step_update(self.updates + 1)
        self.updates += 1

    def end_epochs(self, finished: int) -> None:
        """Step the scheduler for each of the `finished` epochs that it has not had yet."""
        for epoch in range(self.epochs + 1, finished + 1):
            self.scheduler.step(epoch) if takes_counts(self.scheduler) else self.scheduler.step()
            self.epochs = epoch

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "epochs": self.epochs, "own": state_of(self.scheduler)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates, self.epochs = state["updates"], state["epochs"]
        load_state(self.scheduler, state["own"])
