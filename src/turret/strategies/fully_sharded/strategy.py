"""The public face of the strategy."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from torch import nn

from turret.distributed.group import WorkerGroup
from turret.errors import TurretError, listed
from turret.strategies.base import Reducer, Strategy
from turret.strategies.fully_sharded.model import ShardedModel
from turret.strategies.fully_sharded.reducer import ShardReducer
from turret.strategies.plan import Plan
from turret.strategies.replicated import Replicated
from turret.strategies.separability import can_leave_out
from turret.strategies.sharded import ShardedOptimizer, why_not_sharded
from turret.strategies.weights import Weights
from turret.torch_internals import step_hook_count


@dataclass(frozen=True)
class FullySharded(Strategy):
    """Each worker holds a part of the weights, gradients and optimizer state. A unit is whole only while it computes.

    `units` lists module classes. By default they are the children of each ModuleList and Sequential. The rest of the
    model is one more.
    """

    units: Sequence[type[nn.Module]] | None = None
    shards_state = shards_weights = True
    leaner = (
        "Under FullySharded, more devices each hold less, and so do smaller `units`: all that is in no unit stays "
        "whole on every device."
    )

    def __post_init__(self) -> None:
        units = self.units
        if units is None:
            return
        is_list = isinstance(units, list | tuple | set) and units
        if not is_list or not all(isinstance(each, type) and issubclass(each, nn.Module) for each in units):
            raise TurretError(f"`units` must be None or a list of module classes, as in [Block], but it is {units!r}.")
        object.__setattr__(self, "units", tuple(units))

    def check_model(self, model: nn.Module) -> None:
        inner = list(model.modules())[1:]
        if absent := [kind.__name__ for kind in self.units or () if not any(isinstance(m, kind) for m in inner)]:
            known = sorted({type(module).__name__ for module in inner})
            raise TurretError(f"`units` names {listed(absent)}, but the model's parts are {listed(known, 30)}.")

    def in_use(self, plans: list[Plan], workers: int, warn: Callable[[str], None]) -> Strategy:
        if workers == 1:
            return Replicated()
        hooked = next((each for plan in plans for each in plan.optimizers if step_hook_count(each)), None)
        whole = why_not_sharded(plans)
        if whole or hooked:
            problem = whole or f"{type(hooked).__name__} has hooks on its step, which may use any weight"
            warn(
                f"{problem}, so sharding the weights would change the result. Every worker keeps them whole, as under "
                f"{'Replicated' if whole else 'ShardedOptimizer'}. To save that memory, use an optimizer that steps "
                "each parameter by itself, and do the rest in `grad_transforms` or a callback's `worker_edit`."
            )
            return Replicated() if whole else ShardedOptimizer()
        return self

    def deploy(self, group: WorkerGroup, model: nn.Module, plans: list[Plan], undo: ExitStack) -> list[Reducer]:
        leave_out = group.exchange([] if group.index else [list(map(can_leave_out, p.optimizers)) for p in plans])[0]
        sharded = ShardedModel(group, model, self.units, plans, undo)
        return [ShardReducer(sharded, plan, flags, undo) for plan, flags in zip(plans, leave_out, strict=True)]

    def deploy_weights(self, group: WorkerGroup, model: nn.Module, undo: ExitStack) -> Weights:
        return ShardedModel(group, model, self.units, [], undo)
