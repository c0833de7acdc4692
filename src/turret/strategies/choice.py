"""Turn the `strategy` argument into a strategy."""

from contextlib import ExitStack

from torch import nn

from turret.distributed.group import WorkerGroup
from turret.errors import TurretError, logger
from turret.strategies import shared
from turret.strategies.asynchronous.strategy import Async
from turret.strategies.base import Reducer, Strategy
from turret.strategies.fully_sharded.strategy import FullySharded
from turret.strategies.plan import Plan
from turret.strategies.replicated import Replicated
from turret.strategies.sharded import ShardedOptimizer


class Auto(Strategy):
    """Shared memory for CPU workers on one host, otherwise `Replicated`."""

    def __init__(self) -> None:
        self._warned = False

    def __repr__(self) -> str:
        return "auto"

    def deploy(self, group: WorkerGroup, model: nn.Module, plans: list[Plan], undo: ExitStack) -> list[Reducer]:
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
        return Replicated().deploy(group, model, plans, undo)


def resolve(strategy: object) -> Strategy:
    """The strategy that the argument names."""
    named = {
        "auto": Auto,
        "replicated": Replicated,
        "sharded_optimizer": ShardedOptimizer,
        "fully_sharded": FullySharded,
        "async": Async,
    }
    if isinstance(strategy, str) and strategy in named:
        return named[strategy]()
    if isinstance(strategy, Strategy):
        return strategy
    raise TurretError(
        f"`strategy` must be one of {', '.join(map(repr, named))}, or an object such as "
        f"turret.ShardedOptimizer(), but it is {strategy!r}."
    )
