"""Step Adam, AdamW and SGD through torch's fused kernels, on whole parameters or on pieces of them.

The state stays in `optimizer.state`, in the form that the optimizer itself would give it. Only Adam's step counts
move, to their parameters' device, until `release_counts`.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from turret.cuda_graphs import graph_capture
from turret.gradients.summation import Gradients
from turret.strategies.flat import laid_out_as
from turret.strategies.plan import Plan
from turret.torch_internals import (
    foreach_add_,
    fused_adam_,
    fused_adamw_,
    fused_sgd_,
    has_patched_step,
)

MOMENTS = 3  # the most state tensors that a parameter has
_WIDE = (torch.float32, torch.float64)

Allocate = Callable[[int, int, torch.Tensor | None], torch.Tensor]
Fetch = Callable[[torch.Tensor], torch.Tensor]  # brings a tensor that rests elsewhere to the device, to be changed
# Takes gradients, and what to pass as `grad_scale` and `found_inf`.
Kernel = Callable[[list[torch.Tensor], torch.Tensor | None, torch.Tensor | None], None]


class Piece(NamedTuple):
    """Elements `start` to `stop`, in memory order, of parameter `parameter`. No `stop` means all of it."""

    parameter: int
    start: int = 0
    stop: int | None = None

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.stop is None:
            return tensor
        return tensor.as_strided((self.stop - self.start,), (1,), tensor.storage_offset() + self.start)


class Sharded(NamedTuple):
    """What is stepped in place of a plan's parameters, and its state in place of the optimizer's."""

    pieces: Sequence[torch.Tensor]
    state: dict[torch.Tensor, Any]
    device: torch.device  # on which they are stepped


def fusable(plan: Plan, device: torch.device | None = None) -> list[Optimizer]:
    """Return the optimizers whose `step()` the kernels can replace, on `device` or else where the parameters are."""

    def fits(index: int) -> bool:
        p = plan.parameters[index]
        on_gpu = (device or p.device).type == "cuda"
        return index not in plan.sparse and (p.dtype in _WIDE or (on_gpu and p.is_floating_point()))

    if plan.has_step_hooks:  # which may use any gradient
        return []
    misfits = [optimizer for index, optimizer in enumerate(plan.optimizer_of) if not fits(index)]
    return [optimizer for optimizer in plan.optimizers if _has_kernel(optimizer) and optimizer not in misfits]


def _has_kernel(optimizer: Optimizer) -> bool:
    if type(optimizer) not in (Adam, AdamW, SGD) or has_patched_step(optimizer):
        return False
    for group in optimizer.param_groups:
        if group["fused"] is False or group["differentiable"] or group.get("dampening"):
            return False
        if any(isinstance(value, torch.Tensor) for value in (group["lr"], *group.get("betas", ()))):
            return False
    return True


def release_counts(optimizer: torch.optim.Optimizer) -> None:
    """Put Adam's step counts where the optimizer itself keeps them."""
    for group in optimizer.param_groups if type(optimizer) in (Adam, AdamW) else ():
        for state in (optimizer.state.get(parameter, {}) for parameter in group["params"]):
            if torch.is_tensor(state.get("step")) and not (group["fused"] or group["capturable"]):
                state["step"] = state["step"].cpu()


def _moments(group: dict[str, Any]) -> tuple[str, ...]:
    if "betas" not in group:
        return ("momentum_buffer",) if group["momentum"] else ()
    return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if group["amsgrad"] else ("exp_avg", "exp_avg_sq")


def state_to_come(plan: Plan, stepped_bytes: Sequence[int]) -> int:
    """The bytes of state that the optimizer has yet to make. An unknown kind is taken to need as much as Adam."""
    trained = dict(zip(map(id, plan.parameters), stepped_bytes, strict=True))
    return sum(
        trained[id(parameter)] * (len(_moments(group)) if type(optimizer) in (Adam, AdamW, SGD) else 2)
        for optimizer in plan.optimizers
        for group in optimizer.param_groups
        for parameter in group["params"]
        if id(parameter) in trained and not optimizer.state.get(parameter)
    )


class Fused:
    """An update is one `count`, then a call of a `kernel` for each piece that this worker steps."""

    def __init__(
        self, plan: Plan, optimizers: list[Optimizer], allocate: Allocate | None = None, shards: Sharded | None = None
    ) -> None:
        """`allocate(parameter, moment, old)` gives the memory for a moment, holding `old` or zeros."""
        self.optimizers = optimizers
        self.indices = frozenset(index for index, each in enumerate(plan.optimizer_of) if each in optimizers)
        self.steps_all = len(optimizers) == len(plan.optimizers)
        self._holders = [shards or optimizer for optimizer in plan.optimizer_of]  # of each parameter's `state`
        self._parameters: Sequence[torch.Tensor] = shards.pieces if shards else plan.parameters
        self._device = shards.device if shards else None
        self._allocate = allocate or self._own_memory
        groups = plan.groups_by_parameter()
        self._groups = [groups[id(parameter)] for parameter in plan.parameters]
        self._own_groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._counters = lru_cache(64)(self._find_counters)
        self._whole = lru_cache(64)(lambda reached: self.kernel([Piece(index) for index in reached]))
        self.divisor = lru_cache(16)(self._find_divisor)
        self._one = torch.ones((), device="cpu")
        for index in sorted(self.indices):
            state = self._holders[index].state.get(self._parameters[index], {})
            for moment, name in enumerate(_moments({**self._groups[index], "momentum": 1, "amsgrad": True})):
                if state.get(name) is not None:
                    state[name] = self._allocate(index, moment, state[name])

    @classmethod
    def of(cls, plan: Plan) -> "Fused | None":
        """Return a `Fused` for unsharded parameters, or None if none of the plan's optimizers can be fused."""
        optimizers = fusable(plan)
        return cls(plan, optimizers) if optimizers else None

    def _own_memory(self, index: int, _moment: int, old: torch.Tensor | None) -> torch.Tensor:
        parameter = self._parameters[index]
        return torch.zeros_like(parameter) if old is None else laid_out_as(parameter, old)

    def make_state(self, reached: tuple[int, ...]) -> list[torch.Tensor]:
        """Make any state that these parameters lack, and return their step counts."""
        return self._counters(reached, tuple(map(_moments, self._own_groups)))

    def count(self, reached: tuple[int, ...], only_if: torch.Tensor | None = None) -> None:
        """Begin an update of these parameters: make any missing state, and advance their step counts."""
        counters = self.make_state(reached)
        if counters and only_if is not None:
            foreach_add_(counters, [only_if.float()] * len(counters))
        elif counters and counters[0].is_cpu:
            foreach_add_(counters, self._one, alpha=1.0)  # a plain 1 would be wrapped anew for each
        elif counters:
            foreach_add_(counters, 1)

    def _find_counters(self, reached: tuple[int, ...], _kinds: object) -> list[torch.Tensor]:
        counters, holders = [], self._holders
        missing = {  # all at once, so that running out of memory leaves no state half made
            (index, name): self._allocate(index, moment, None)
            for index in reached
            for moment, name in enumerate(_moments(self._groups[index]))
            if holders[index].state.get(self._parameters[index], {}).get(name) is None
        }
        for index in reached:
            parameter, group = self._parameters[index], self._groups[index]
            if "betas" in group:
                own, device = holders[index].state[parameter], self._device or parameter.device
                own["step"] = torch.as_tensor(own.get("step", 0), dtype=torch.float32, device=device)
                counters.append(own["step"])
        for (index, name), moment in missing.items():
            holders[index].state[self._parameters[index]][name] = moment
        return counters

    def kernel(self, pieces: Sequence[Piece], fetch: Fetch = lambda tensor: tensor) -> Kernel:
        """A function that steps these pieces, given a gradient for each."""
        alike: dict[tuple[int, torch.dtype], list[int]] = {}
        for position, piece in enumerate(pieces):
            kind = id(self._groups[piece.parameter]), self._parameters[piece.parameter].dtype
            alike.setdefault(kind, []).append(position)
        calls = [(positions, self._call([pieces[at] for at in positions], fetch)) for positions in alike.values()]
        if len(calls) == 1:
            return calls[0][1]

        def step(gradients: list[torch.Tensor], divisor: torch.Tensor | None, skip: torch.Tensor | None) -> None:
            for positions, call in calls:
                call([gradients[at] for at in positions], divisor, skip)

        return step

    def _call(self, pieces: list[Piece], fetch: Fetch) -> Kernel:
        group, state = self._groups[pieces[0].parameter], self._holders[pieces[0].parameter].state
        owners = [self._parameters[piece.parameter] for piece in pieces]
        weights = [fetch(piece.of(owner.detach())) for piece, owner in zip(pieces, owners, strict=True)]

        @lru_cache
        def moments(names: tuple[str, ...]) -> list[list[torch.Tensor]]:
            found = [[fetch(at.of(state[p][name])) for at, p in zip(pieces, owners, strict=True)] for name in names]
            return found + [[]] * (MOMENTS - len(found))

        def sgd(gradients: list[torch.Tensor], divisor: torch.Tensor | None, skip: torch.Tensor | None) -> None:
            # Without dampening, a buffer of zeros gives the first step's result.
            fused_sgd_(
                weights,
                gradients,
                moments(_moments(group))[0],
                weight_decay=group["weight_decay"],
                momentum=group["momentum"],
                lr=group["lr"],
                dampening=group["dampening"],
                nesterov=group["nesterov"],
                maximize=group["maximize"],
                is_first_step=False,
                grad_scale=divisor,
                found_inf=skip,
            )

        if "betas" not in group:
            return sgd
        steps = [state[owner]["step"] for owner in owners]

        def adam(gradients: list[torch.Tensor], divisor: torch.Tensor | None, skip: torch.Tensor | None) -> None:
            average, squares, largest = moments(_moments(group))
            (fused_adamw_ if group["decoupled_weight_decay"] else fused_adam_)(
                weights,
                gradients,
                average,
                squares,
                largest,
                steps,
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=group["amsgrad"],
                maximize=group["maximize"],
                grad_scale=divisor,
                found_inf=skip,
            )

        return adam

    def _find_divisor(self, factor: float) -> torch.Tensor | None:
        """Return 1 / `factor` for the kernels, or None. Only a power of two gives the same bits as scaling first."""
        if factor == 1 or math.frexp(factor)[0] != 0.5 or not self._parameters:
            return None
        return torch.full((), 1 / factor, dtype=torch.float32, device=self._device or self._parameters[0].device)

    def step(
        self,
        gradients: Gradients,
        divisor: torch.Tensor | None,
        only_if: torch.Tensor | None,
        fetch: Fetch | None = None,
    ) -> None:
        """Step each parameter in one piece. The device skips the step if `only_if` is false."""
        reached, parameters = tuple(gradients), self._parameters
        self.count(reached, only_if)
        dense = [laid_out_as(parameters[index], g) if g.is_sparse else g for index, g in gradients.items()]
        skip = None if only_if is None else (~only_if).float()
        if fetch:
            self.kernel([Piece(index) for index in reached], fetch)(dense, divisor, skip)
        elif graph_capture.current:
            # In a graph the kernels would freeze all hyper-parameters but the rate, and round that to float32.
            graph_capture.current.now(partial(self._launch, reached, dense, divisor, skip))
        else:
            self._whole(reached)(dense, divisor, skip)

    def _launch(self, reached: tuple[int, ...], *arguments: Any) -> None:
        self.make_state(reached)  # a callback may have turned momentum on
        self._whole(reached)(*arguments)
