"""The `FullySharded` class that users pass as `strategy`, and its checks."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from turret.disk import scratch
from turret.distributed.group import WorkerGroup
from turret.errors import TurretError, listed, logger
from turret.quantised import is_quantised, move
from turret.strategies.base import Reducer, Strategy, Withheld
from turret.strategies.fully_sharded.model import HOST, ShardedModel
from turret.strategies.fully_sharded.reducer import ShardReducer, Stepping
from turret.strategies.fully_sharded.store import Store
from turret.strategies.optimizer_shards import OwnedPieces
from turret.strategies.plan import Plan
from turret.strategies.released import placeholder, point
from turret.strategies.replicated import Replicated
from turret.strategies.separability import can_leave_out, can_step_in_parts
from turret.strategies.sharded import ShardedOptimizer, ShardsState, why_not_sharded
from turret.strategies.weights import Weights
from turret.torch_internals import step_hook_count


@dataclass(frozen=True)
class FullySharded(ShardsState):
    """Each worker holds a part of the weights, gradients and optimizer state. A unit is unsharded only while in use.

    `units` lists module classes. By default they are the children of each ModuleList and Sequential. The rest of the
    model is one more. With `offload=True` the parts rest in host memory, and with a folder in files there.
    """

    units: Sequence[type[nn.Module]] | None = None
    offload: bool | str | os.PathLike[str] = False
    shards_weights, can_be_captured, home, shards = True, False, HOST, OwnedPieces
    leaner = (
        "Under FullySharded, more devices each hold less, and so do smaller `units`: all that is in no unit stays "
        "whole on every device. With `offload=True` a device holds only the units in use, and with a folder as "
        "`offload` so does the host."
    )

    def __post_init__(self) -> None:
        if not isinstance(self.offload, bool):
            object.__setattr__(self, "offload", scratch.as_folder("offload", self.offload))
        units = self.units
        if units is None:
            return
        is_list = isinstance(units, list | tuple | set) and units
        if not is_list or not all(isinstance(each, type) and issubclass(each, nn.Module) for each in units):
            raise TurretError(f"`units` must be None or a list of module classes, as in [Block], but it is {units!r}.")
        object.__setattr__(self, "units", tuple(units))

    @property
    def offloads(self) -> bool:
        return bool(self.offload)

    @property
    def _folder(self) -> Path | None:
        return self.offload if isinstance(self.offload, Path) else None

    def folder_for(self, model: nn.Module) -> Path | None:
        return super().folder_for(model) or self._folder

    def check(self, plans: list[Plan], workers: int) -> None:
        if self._folder:
            scratch.check(self._folder)
        if self.offloads:
            self.in_use(plans, workers, logger.warning)
        if plans[0].exact and plans[0].compiles:
            raise TurretError(
                "Under FullySharded, `exact` and `compile` rule each other out: on several workers each unit is "
                "compiled by itself, so the bits would depend on the devices. Turn one of them off, or use another "
                "strategy."
            )

    def check_views(self, names: list[str]) -> None:
        if names:
            raise TurretError(
                f"{listed(names)} shares a parameter's memory, which FullySharded gives up. "
                "Use the parameter itself there, or a clone()."
            )

    def check_model(self, model: nn.Module) -> None:
        inner = list(model.modules())[1:]
        if absent := [kind.__name__ for kind in self.units or () if not any(isinstance(m, kind) for m in inner)]:
            known = sorted({type(module).__name__ for module in inner})
            raise TurretError(f"`units` names {listed(absent)}, but the model's parts are {listed(known, 30)}.")

    def in_use(self, plans: list[Plan], workers: int, warn: Callable[[str], None]) -> Strategy:
        if workers == 1 and not self.offloads:
            return Replicated()
        hooked = next((each for plan in plans for each in plan.optimizers if step_hook_count(each)), None)
        whole = why_not_sharded(plans)
        if whole or hooked:
            problem = whole or f"{type(hooked).__name__} has hooks on its step, which may use any weight"
            if self.offloads:
                raise TurretError(
                    f"{problem}, so it cannot step a few weights at a time, as `offload` needs. Use an optimizer that "
                    "steps each parameter by itself, and do the rest in `grad_transforms` or a `worker_edit`."
                )
            warn(
                f"{problem}, so sharding the weights would change the result. Every worker keeps them whole, as under "
                f"{'Replicated' if whole else 'ShardedOptimizer'}. To save that memory, use an optimizer that steps "
                "each parameter by itself, and do the rest in `grad_transforms` or a callback's `worker_edit`."
            )
            return Replicated() if whole else ShardedOptimizer()
        return self

    def advise(self, plans: list[Plan], warn: Callable[[str], None]) -> None:
        if plan := next((plan for plan in plans if plan.needs_complete_gradient), None):
            where = "a device, as `exact` demands" if plan.exact else "the host, where it also draws any random numbers"
            warn(
                f"A transform of `{plan.title}` needs the whole gradient, so each update brings that together on "
                f"{where}. That is slow, and takes memory for all of it. The built-in `grad_transforms` work on shards."
            )
        elif self.offloads and (found := [o for plan in plans for o in plan.optimizers if not can_step_in_parts(o)]):
            warn(
                f"{type(found[0]).__name__} gives another result if its `step` is called for a few weights at a time, "
                "so each update brings all of a worker's weights, gradients and state to its device. The optimizers "
                "of torch need no such memory."
            )

    def place_model(self, model: nn.Module, device: torch.device, *, exact: bool, on_chief: bool) -> None:
        if on_chief:
            super().place_model(model, device, exact=exact, on_chief=True)
        else:  # its parameters may be placeholders, which must not be given memory
            move(model, HOST)

    def spare_copies(self, frozen: Mapping[str, nn.Parameter]) -> dict[str, torch.Tensor]:
        return {name: parameter.detach() for name, parameter in frozen.items()}

    @contextmanager
    def withholding(self, model: nn.Module, plans: list[Plan]) -> Iterator[Withheld]:
        with super().withholding(model, plans), ExitStack() as undo:
            sharded = {name: p for name, p in model.named_parameters() if not is_quantised(p)}
            for parameter in sharded.values():
                undo.callback(point, parameter, parameter.data)
                point(parameter, placeholder(parameter, HOST))
            yield Withheld(sharded, optimizer_state=True)

    def deploy(self, group: WorkerGroup, model: nn.Module, plans: list[Plan], undo: ExitStack) -> list[Reducer]:
        told = group.exchange([] if group.index else [tuple(self._stepping(plan)) for plan in plans])[0]
        sharded = self._shard(group, model, plans, undo)
        return [ShardReducer(sharded, plan, Stepping._make(each), undo) for plan, each in zip(plans, told, strict=True)]

    def _stepping(self, plan: Plan) -> Stepping:
        in_parts = self.offloads and all(map(can_step_in_parts, plan.optimizers))
        return Stepping(list(map(can_leave_out, plan.optimizers)), in_parts)

    def _shard(self, group: WorkerGroup, model: nn.Module, plans: list[Plan], undo: ExitStack) -> ShardedModel:
        return ShardedModel(group, model, self.units, Store(group.device, self._folder or self.offloads), plans, undo)

    def deploy_weights(self, group: WorkerGroup, model: nn.Module, undo: ExitStack) -> Weights:
        return self._shard(group, model, [], undo)
