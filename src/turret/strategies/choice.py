"""Turn the `strategy` argument into the reducers that do the work."""

from contextlib import ExitStack
from dataclasses import dataclass

from torch import nn

from turret.cluster.group import WorkerGroup
from turret.errors import TurretError, logger, whole_number
from turret.strategies import shared
from turret.strategies.base import Reducer, Strategy
from turret.strategies.local import LocalReducer
from turret.strategies.plan import Plan
from turret.strategies.replicated import Replicated
from turret.strategies.sharded import ShardedOptimizer


@dataclass(frozen=True)
class Async:
    """A free worker takes the next tower, and its gradient is applied at once, scaled by its share.

    At most `max_staleness` other updates come between a tower's reading the weights and its own update.
    Results depend on timing.
    """

    max_staleness: int = 4

    def __post_init__(self) -> None:
        whole_number("max_staleness", self.max_staleness, least=0)


class Auto(Strategy):
    """Shared memory for CPU workers on one host, otherwise `Replicated`."""

    def __init__(self) -> None:
        self._warned = False

    def __repr__(self) -> str:
        return "auto"

    def _deploy(self, group: WorkerGroup, model: nn.Module, plans: list[Plan], undo: ExitStack) -> list[Reducer]:
        if group.device.type == "cpu" and group.one_host:
            reducers = shared.deploy(group, model, plans, undo)
            if reducers is not None:
                return reducers
            if group.index == 0 and not self._warned:
                self._warned = True
                logger.warning(
                    "There is not enough shared memory for this model, so Turret falls back to the slower "
                    "`Replicated` strategy. Check the limits on file size (ulimit -f) and on memory."
                )
        return Replicated()._deploy(group, model, plans, undo)


def resolve(strategy: object) -> Strategy | Async:
    """The strategy that the argument names."""
    named = {"auto": Auto, "replicated": Replicated, "sharded_optimizer": ShardedOptimizer, "async": Async}
    if isinstance(strategy, str) and strategy in named:
        return named[strategy]()
    if isinstance(strategy, Strategy | Async):
        return strategy
    raise TurretError(
        f"`strategy` must be one of {', '.join(map(repr, named))}, or an object such as "
        f"turret.ShardedOptimizer(), but it is {strategy!r}."
    )


def deploy(
    strategy: Strategy, group: WorkerGroup, model: nn.Module, plans: list[Plan], undo: ExitStack
) -> list[Reducer]:
    """A reducer for each plan. Collective. With one worker, every strategy is the local one."""
    if group.size == 1:
        return [LocalReducer(group, plan) for plan in plans]
    return strategy._deploy(group, model, plans, undo)
