"""Each parameter has an owner, which alone holds its optimizer state."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim import Optimizer

from turret import seeding
from turret.cuda_graphs import graph_capture
from turret.distributed.group import WorkerGroup
from turret.distributed.transport.collectives import wait, wait_for_all
from turret.errors import TurretError
from turret.gradients.summation import Gradients
from turret.strategies.base import Reduced, Reducer, Strategy, Withheld
from turret.strategies.buckets import BucketReducer
from turret.strategies.moving import beside, move_state, to_host
from turret.strategies.optimizer_shards import OptimizerShards, OwnedParameters
from turret.strategies.placement import Placement, Rule, place
from turret.strategies.plan import Plan
from turret.strategies.replicated import Replicated
from turret.strategies.separability import needs_every_gradient, why_not_separable
from turret.torch_internals import foreach_copy_, step_hook_count, step_hooks_taken_off


def why_not_sharded(plans: list[Plan]) -> str | None:
    """Say which optimizer cannot be sharded, and why. Return None if all can."""
    for plan in plans:
        for optimizer in plan.optimizers:
            is_hooked = len(plan.optimizers) > 1 and step_hook_count(optimizer)
            reason = "has hooks that run between the optimizers' steps" if is_hooked else why_not_separable(optimizer)
            if reason:
                return f"{type(optimizer).__name__} {reason}"
    return None


class ShardsState(Strategy):
    """A strategy that divides the optimizers' state. All of it may not fit on one device, so it rests on the host."""

    chief_has_all = False
    shards: ClassVar[type[OwnedParameters]] = OwnedParameters

    def place_state(self, optimizers: Iterable[Optimizer]) -> None:
        """Do nothing, since `deploy` scatters the state from wherever it is."""

    def return_state(self, optimizers: Iterable[Optimizer], warn: Callable[[str], None]) -> None:
        move_state(optimizers, warn)

    def device_for_loading(self, device: torch.device) -> torch.device:
        return seeding.CPU

    @contextmanager
    def withholding(self, model: nn.Module, plans: list[Plan]) -> Iterator[Withheld]:
        with ExitStack() as undo:
            for plan in plans:
                trained = set(map(id, plan.parameters))
                for optimizer in plan.optimizers:
                    undo.callback(setattr, optimizer, "state", state := optimizer.state)
                    optimizer.state = defaultdict(dict, {p: own for p, own in state.items() if id(p) not in trained})
            yield Withheld(optimizer_state=True)

    def optimizer_shards(
        self, optimizers: Mapping[str, Optimizer], gather: Callable[[], None], warn: Callable[[str], None]
    ) -> OptimizerShards:
        return self.shards(optimizers, gather, warn)


@dataclass(frozen=True)
class ShardedOptimizer(ShardsState):
    """Gradients are reduced to each parameter's owner, which steps it and sends back the weights.

    `placement` is "greedy" (by bytes), "round_robin", or a function (name, parameter, workers) -> worker.
    """

    placement: Rule = "greedy"
    leaner = "On several devices, strategy=turret.FullySharded() divides the weights and gradients among them too."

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
        """Give each parameter an owner. Objectives step one at a time, so each one's are spread separately."""
        owners: dict[str, int] = {}
        sizes: dict[str, int] = {}
        for plan in plans:
            new = {name: p for name, p in zip(plan.names, plan.parameters, strict=True) if name not in owners}
            placed = place(new, workers, self.placement)
            owners |= placed.owners
            sizes |= placed.bytes
        return Placement(owners, sizes, workers)

    def in_use(self, plans: list[Plan], workers: int, warn: Callable[[str], None]) -> Strategy:
        optimizers = (optimizer for plan in plans for optimizer in plan.optimizers if needs_every_gradient(optimizer))
        strict = (f"{type(optimizer).__name__} does not skip parameters without a gradient" for optimizer in optimizers)
        if workers > 1 and (problem := why_not_sharded(plans) or next(strict, None)):
            warn(
                f"{problem}, so sharding it would change the result. Every worker keeps all optimizer state instead, "
                "as under Replicated. To save that memory, use an optimizer that steps each parameter by itself, and "
                "do the rest in `grad_transforms`."
            )
            return Replicated()
        return self if workers > 1 else Replicated()

    def deploy(self, group: WorkerGroup, model: nn.Module, plans: list[Plan], undo: ExitStack) -> list[Reducer]:
        owners = group.exchange(None if group.index else self.place(plans, group.size).owners)[0]
        assert owners is not None
        return [ShardedReducer(group, plan, [owners[name] for name in plan.names], undo) for plan in plans]


class ShardedReducer(BucketReducer):
    def __init__(self, group: WorkerGroup, plan: Plan, owners: list[int], undo: ExitStack) -> None:
        self._owner = owners
        self._hooked = plan.has_step_hooks  # there is then only one optimizer
        self._members = list(zip(plan.parameters, plan.optimizer_of, owners, strict=True))
        self._foreign = [(p, optimizer) for p, optimizer, owner in self._members if owner != group.index]
        self.group, self.plan = group, plan
        self._scatter_state()
        super().__init__(group, plan, undo, dict(enumerate(owners)))

    def _scatter_state(self) -> None:
        group, groups = self.group, self.plan.groups_by_parameter()
        for parameter, optimizer, owner in self._members:
            state = optimizer.state
            if owner and group.index == 0:
                group.send(owner, to_host(state.get(parameter)))
            elif owner == group.index and (own := group.receive(0) if owner else state.get(parameter)):
                state[parameter] = beside(parameter, own, groups[id(parameter)])
        self.drop_gathered_state()

    def stepped_bytes(self) -> list[int]:
        owned = (owner == self.group.index for owner in self._owner)
        return [size * is_own for size, is_own in zip(super().stepped_bytes(), owned, strict=True)]

    def drop_gathered_state(self) -> None:
        for parameter, optimizer in self._foreign:
            optimizer.state.pop(parameter, None)

    def gather_state(self, but: Collection[Optimizer], *, for_good: bool = False) -> None:
        members = self.plan.groups_by_parameter()
        for parameter, optimizer, owner in self._members:
            state = optimizer.state
            if optimizer in but:
                continue
            if owner and self.group.index == owner:
                self.group.send(0, to_host(state.get(parameter)))
            elif owner and self.group.index == 0:
                theirs = self.group.receive(owner)
                if theirs and id(parameter) in members and not state.get(parameter):
                    state[parameter] = theirs

    def average(self, reduced: Reduced, whole: bool) -> Gradients:
        return super().average(reduced, whole or self._hooked)

    def step(self, gradients: Gradients | None, seed: int | None, only_if: torch.Tensor | None = None) -> None:
        assert gradients is not None
        graph_capture.run(self.drop_gathered_state)
        if not self._hooked:
            self._step_own(gradients, seed, only_if)
            return
        # Hooks run on every worker, with all gradients before the step and all new weights after it.
        with step_hooks_taken_off(self.plan.optimizers[0]) as (before, after):
            if seed is not None:
                seeding.seed_all(seed, self.group.device)
            gradients = self.group.agree(
                partial(self._call_hooks, before, {i: g.clone() for i, g in gradients.items()})
            )
            self._step_own(dict(gradients), None, None)
            try:
                self._call_hooks(after, gradients)
            except TurretError as error:
                self.note_hook_error(error.__cause__)  # type: ignore[arg-type]

    def _call_hooks(self, hooks: list[Callable[..., Any]], gradients: Gradients) -> Gradients:
        optimizer, parameters = self.plan.optimizers[0], self.plan.parameters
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
        """Step this worker's parameters, and exchange the new weights."""
        me = self.group.index
        super().step({index: g for index, g in gradients.items() if self._owner[index] == me}, seed, only_if)
        gradients.clear()  # the weights' buckets take their place
        weights = [parameter.detach() for parameter in self.plan.parameters]
        collectives, started = self.group.collectives(), []
        for bucket in self.buckets:
            own = {i: weights[i] for i in bucket.places if self._owner[i] == me or len(bucket.places) == 1}
            flat = bucket.pack(own)
            started.append((bucket, flat, collectives.start_sharing(flat, bucket.sizes)))
        for bucket, flat, works in started:
            wait_for_all(works)
            views = {i: view for i, view in bucket.views(flat).items() if self._owner[i] != me}
            if theirs := [index for index, view in views.items() if view.data_ptr() != weights[index].data_ptr()]:
                foreach_copy_([weights[index] for index in theirs], [views[index] for index in theirs])
        for index in sorted(self.plan.sparse):
            table = weights[index].contiguous()
            wait(collectives.start_broadcast(table, self._owner[index]))
            weights[index].copy_(table)
        self.group.clock.mark("exchange")
