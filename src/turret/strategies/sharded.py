"""Each parameter has an owner, which alone holds its optimizer state."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from turret import seeding
from turret.cluster.group import WorkerGroup
from turret.cluster.transport.collectives import wait
from turret.errors import TurretError, logger
from turret.gradients.summation import Gradients, merge, numbers
from turret.strategies.base import Reduced, Reducer, Strategy
from turret.strategies.fused import Fused, can_fuse
from turret.strategies.owners import Owners
from turret.strategies.placement import Placement, Rule, place
from turret.strategies.plan import Plan
from turret.strategies.replicated import Replicated
from turret.strategies.wrappers import why_not_separable
from turret.torch_internals import foreach_copy_, step_hook_count, step_hooks_taken_off

_warned: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


@dataclass(frozen=True)
class ShardedOptimizer(Strategy):
    """Gradients are reduced to each parameter's owner, which steps it and sends back the weights.

    `placement` is "greedy" (by bytes), "round_robin", or a function (name, parameter, workers) -> worker.
    """

    placement: Rule = "greedy"
    shards_state = True

    def __post_init__(self) -> None:
        if self.placement not in ("greedy", "round_robin") and not callable(self.placement):
            raise TurretError(
                '`placement` must be "greedy", "round_robin", or a function (name, parameter, workers) -> '
                f"worker, but it is {self.placement!r}."
            )

    def check(self, plans: list[Plan], workers: int) -> None:
        if not any(nn.parameter.is_lazy(parameter) for plan in plans for parameter in plan.parameters):
            self.place(plans, workers)

    def place(self, plans: list[Plan], workers: int) -> Placement:
        """Each objective's parameters are spread by themselves, since objectives step one at a time."""
        owners: dict[str, int] = {}
        sizes: dict[str, int] = {}
        for plan in plans:
            new = {name: p for name, p in zip(plan.names, plan.parameters, strict=True) if name not in owners}
            placed = place(new, workers, self.placement)
            owners |= placed.owners
            sizes |= placed.bytes
        return Placement(owners, sizes, workers)

    def deploy(self, group: WorkerGroup, model: nn.Module, plans: list[Plan], undo: ExitStack) -> list[Reducer]:
        for plan in plans:
            if reason := group.exchange(None if group.index else why_not_separable(plan.optimizer))[0]:
                if group.index == 0 and plan.optimizer not in _warned:
                    _warned.add(plan.optimizer)
                    logger.warning(
                        "%s %s, so sharding it would change the result. Every worker keeps all optimizer state "
                        "instead, as under Replicated. To save that memory, use an optimizer that steps each parameter "
                        "by itself, and do the rest in `grad_transforms`.",
                        *(type(plan.optimizer).__name__, reason),
                    )
                return Replicated().deploy(group, model, plans, undo)
        owners = group.exchange(None if group.index else self.place(plans, group.size).owners)[0]
        assert owners is not None
        return [ShardedReducer(group, plan, [owners[name] for name in plan.names]) for plan in plans]


class ShardedReducer(Reducer):
    shards_state = True

    def __init__(self, group: WorkerGroup, plan: Plan, owners: list[int]) -> None:
        self._owner = owners
        self._hooked = step_hook_count(plan.optimizer) > 0
        self._foreign = [p for p, owner in zip(plan.parameters, owners, strict=True) if owner != group.index]
        self.plan = plan
        self._drop_foreign_state()
        super().__init__(group, plan, Fused(plan) if can_fuse(plan) else None)
        self._owners = Owners(group, plan, owners)

    def _drop_foreign_state(self) -> None:
        for parameter in self._foreign:
            self.plan.optimizer.state.pop(parameter, None)

    def gather_state(self) -> None:
        state = self.plan.optimizer.state
        members = {parameter for group in self.plan.optimizer.param_groups for parameter in group["params"]}
        for parameter, owner in zip(self.plan.parameters, self._owner, strict=True):
            if owner and self.group.index == owner:
                self.group.send(0, state.get(parameter))
            elif owner and self.group.index == 0:
                theirs = self.group.receive(owner)
                if theirs and parameter in members and not state.get(parameter):
                    state[parameter] = theirs

    def average(self, reduced: Reduced, whole: bool) -> Gradients:
        self._owners.average(self.offered, self.factor_now(reduced, whole))
        if whole or self._hooked:
            self._owners.share()
        self.group.clock.mark("exchange")
        return merge({index: self._owners.views[index] for index in reduced.union()}, reduced.sparse)

    def step(self, gradients: Gradients | None, seed: int | None, only_if: torch.Tensor | None = None) -> None:
        assert gradients is not None
        self._drop_foreign_state()  # a checkpoint may have gathered it on the chief
        if not self._hooked:
            self._step_own(gradients, seed, only_if)
            return
        # Hooks run on every worker, with all gradients before the step and all new weights after it.
        with step_hooks_taken_off(self.plan.optimizer) as (before, after):
            if seed is not None:
                seeding.seed_all(seed, self.group.device)
            gradients = self.group.agree(
                partial(self._call_hooks, before, {i: g.clone() for i, g in gradients.items()})
            )
            self._step_own(gradients, None, None)
            self.group.agree(partial(self._call_hooks, after, gradients))

    def _call_hooks(self, hooks: list[Callable[..., Any]], gradients: Gradients) -> Gradients:
        optimizer, parameters = self.plan.optimizer, self.plan.parameters
        for index, gradient in gradients.items():
            parameters[index].grad = gradient
        try:
            for hook in hooks:
                hook(optimizer, (optimizer,), {})
            return {index: p.grad for index, p in enumerate(parameters) if p.grad is not None}
        except Exception as error:
            raise TurretError(f"A hook on the optimizer's step raised {type(error).__name__}: {error}") from error
        finally:
            for parameter in parameters:
                parameter.grad = None

    def _step_own(self, gradients: Gradients, seed: int | None, only_if: torch.Tensor | None) -> None:
        """Step this worker's parameters, and trade the new weights."""
        me, views, parameters = self.group.index, self._owners.views, self.plan.parameters
        super().step({index: g for index, g in gradients.items() if self._owner[index] == me}, seed, only_if)
        for index, view in views.items():
            if self._owner[index] == me:
                view.copy_(parameters[index].detach())
        self._owners.share()
        theirs = [index for index in views if self._owner[index] != me]
        if theirs:
            foreach_copy_([parameters[index].detach() for index in theirs], [views[index] for index in theirs])
        for index in sorted(self.plan.sparse):
            weights = parameters[index].detach()
            table = weights.contiguous()
            wait(self.group.collectives().start_broadcast(numbers(table), self._owner[index]))
            weights.copy_(table)
        self.group.clock.mark("exchange")
