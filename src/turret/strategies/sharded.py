"""Each parameter has an owner, which alone holds its optimizer state."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from turret import seeding
from turret.cluster.group import WorkerGroup
from turret.cluster.transport.collectives import wait
from turret.errors import TurretError
from turret.gradients.summation import Gradients, numbers
from turret.strategies import hooks
from turret.strategies.base import Agreed, Finish, Reducer, Strategy
from turret.strategies.fused import Fused, can_fuse
from turret.strategies.owners import Owners
from turret.strategies.placement import Placement, Rule, place
from turret.strategies.plan import Plan


@dataclass(frozen=True)
class ShardedOptimizer(Strategy):
    """Gradients are reduced to each parameter's owner, which steps it and sends back the weights.

    `placement` is "greedy" (by bytes), "round_robin", or a function (name, parameter, workers) -> worker.
    """

    placement: Rule = "greedy"

    def __post_init__(self) -> None:
        if self.placement not in ("greedy", "round_robin") and not callable(self.placement):
            raise TurretError(
                '`placement` must be "greedy", "round_robin", or a function (name, parameter, workers) -> '
                f"worker, but it is {self.placement!r}."
            )

    def _place(self, plans: list[Plan], workers: int) -> Placement:
        """Each objective's parameters are spread by themselves, since objectives step one at a time."""
        owners: dict[str, int] = {}
        sizes: dict[str, int] = {}
        for plan in plans:
            new = {name: p for name, p in zip(plan.names, plan.parameters, strict=True) if name not in owners}
            placed = place(new, workers, self.placement)
            owners |= placed.owners
            sizes |= placed.bytes
        return Placement(owners, sizes, workers)

    def _deploy(self, group: WorkerGroup, model: nn.Module, plans: list[Plan], undo: ExitStack) -> list[Reducer]:
        owners = group.exchange(None if group.index else self._place(plans, group.size).owners)[0]
        assert owners is not None
        return [ShardedReducer(group, plan, [owners[name] for name in plan.names]) for plan in plans]


class ShardedReducer(Reducer):
    def __init__(self, group: WorkerGroup, plan: Plan, owners: list[int]) -> None:
        self._owner = owners
        self._seeded_by_hooks = hooks.hook_count(plan.optimizer) > 0
        self._foreign = [p for p, owner in zip(plan.parameters, owners, strict=True) if owner != group.index]
        self.plan = plan
        self._drop_foreign_state()
        super().__init__(group, plan, Fused(plan) if can_fuse(plan) else None)
        self._owners = Owners(group, plan, owners)

    def _drop_foreign_state(self) -> None:
        for parameter in self._foreign:
            self.plan.optimizer.state.pop(parameter, None)

    def foreign_state(self) -> dict[int, Any]:
        state, me = self.plan.optimizer.state, self.group.index
        return {i: state[p] for i, p in enumerate(self.plan.parameters) if self._owner[i] == me != 0 and p in state}

    def update(self, agreed: Agreed, finish: Finish | None) -> None:
        optimizer, hooked = self.plan.optimizer, hooks.hook_count(self.plan.optimizer)
        self._owners.average(self.offered, agreed.factor)
        if finish or hooked:
            self._owners.share()
        self.group.clock.mark("exchange")
        gradients = self.finished({index: self._owners.views[index] for index in agreed.union()}, agreed, finish)
        self._drop_foreign_state()  # a checkpoint may have gathered it on the chief
        if not hooked:
            self._step_own(gradients, agreed)
            return
        # Hooks run on every worker, with all gradients before the step and all new weights after it.
        with hooks.taken_off(optimizer) as (before, after):
            gradients = self._call_hooks(before, {index: g.clone() for index, g in gradients.items()}, agreed.key)
            self._step_own(gradients, agreed)
            self._call_hooks(after, gradients, None)

    def _call_hooks(self, functions: hooks.Hooks, gradients: Gradients, key: int | None) -> Gradients:
        parameters = self.plan.parameters
        for index, gradient in gradients.items():
            parameters[index].grad = gradient
        if key is not None:
            seeding.seed_all(key, self.group.device)
        try:
            self.group.agree(lambda: hooks.call(self.plan.optimizer, functions))
            return {index: p.grad for index, p in enumerate(parameters) if p.grad is not None}
        finally:
            for parameter in parameters:
                parameter.grad = None

    def _step_own(self, gradients: Gradients, agreed: Agreed) -> None:
        """Step this worker's parameters, and trade the new weights."""
        me, views, parameters = self.group.index, self._owners.views, self.plan.parameters
        own = {index: gradient for index, gradient in gradients.items() if self._owner[index] == me}
        self.step(own, agreed._replace(key=None) if self._seeded_by_hooks else agreed)
        for index, view in views.items():
            if self._owner[index] == me:
                view.copy_(parameters[index].detach())
        self._owners.share()
        theirs = [index for index in views if self._owner[index] != me]
        if theirs:
            torch._foreach_copy_([parameters[index].detach() for index in theirs], [views[index] for index in theirs])
        for index in sorted(self.plan.loose):
            weights = parameters[index].detach()
            table = weights.contiguous()
            wait(self.group.collectives().start_broadcast(numbers(table), self._owner[index]))
            weights.copy_(table)
        self.group.clock.mark("exchange")
