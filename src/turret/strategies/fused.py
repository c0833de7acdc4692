"""Step Adam, AdamW and SGD through torch's fused kernels, on whole parameters or on pieces of them.

The state stays in `optimizer.state`, in the form that the optimizer itself would give it.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.optim import SGD, Adam, AdamW

from turret.gradients.summation import Gradients
from turret.strategies.flat import laid_out_as
from turret.strategies.hooks import hook_count
from turret.strategies.plan import Plan

CUT = 4096  # elements. A kernel gives a piece the bits of the whole only if it starts at a multiple.
MOMENTS = 3  # the most state tensors that a parameter has

Allocate = Callable[[int, int, torch.Tensor | None], torch.Tensor]


class Piece(NamedTuple):
    """Elements `start` to `stop`, in memory order, of parameter `parameter`. No `stop` means all of it."""

    parameter: int
    start: int = 0
    stop: int | None = None

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.stop is None:
            return tensor
        return tensor.as_strided((self.stop - self.start,), (1,), tensor.storage_offset() + self.start)


def can_fuse(plan: Plan) -> bool:
    """Whether the kernels do just what `optimizer.step()` would."""
    optimizer = plan.optimizer
    patched = "step" in vars(optimizer) and not (
        hasattr(optimizer.step, "_wrapped_by_lr_sched") and getattr(optimizer.step, "__name__", "") == "step"
    )
    if type(optimizer) not in (Adam, AdamW, SGD) or hook_count(optimizer) or patched or plan.loose:
        return False
    for group in optimizer.param_groups:
        if group["fused"] is False or group["differentiable"] or group.get("dampening"):
            return False
        if any(isinstance(value, torch.Tensor) for value in (group["lr"], *group.get("betas", ()))):
            return False
    return all(p.dtype in (torch.float32, torch.float64) for p in plan.parameters)


def _moments(group: dict[str, Any]) -> tuple[str, ...]:
    if "betas" not in group:
        return ("momentum_buffer",) if group["momentum"] else ()
    return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if group["amsgrad"] else ("exp_avg", "exp_avg_sq")


class Fused:
    """An update is one `count`, then a call of a `kernel` for each piece that this worker steps."""

    def __init__(self, plan: Plan, allocate: Allocate | None = None) -> None:
        """`allocate(parameter, moment, old)` gives the memory for a moment, holding `old` or zeros."""
        self._optimizer = plan.optimizer
        self._parameters = plan.parameters
        self._allocate = allocate or self._own_memory
        groups = {id(p): group for group in plan.optimizer.param_groups for p in group["params"]}
        self._groups = [groups[id(parameter)] for parameter in plan.parameters]
        self._steps: dict[int, torch.Tensor] = {}  # on the parameter's device, where the kernel reads them
        self._counters = lru_cache(64)(self._find_counters)
        self._whole = lru_cache(64)(lambda reached: self.kernel([Piece(index) for index in reached]))
        self._one = torch.ones((), device="cpu")
        for index, parameter in enumerate(self._parameters):
            state = self._optimizer.state.get(parameter, {})
            for moment, name in enumerate(_moments({**self._groups[index], "momentum": 1, "amsgrad": True})):
                if state.get(name) is not None:
                    state[name] = self._allocate(index, moment, state[name])

    def _own_memory(self, index: int, _moment: int, old: torch.Tensor | None) -> torch.Tensor:
        parameter = self._parameters[index]
        return torch.zeros_like(parameter) if old is None else laid_out_as(parameter, old)

    def count(self, reached: tuple[int, ...]) -> None:
        """Begin an update of these parameters: make any missing state, and advance their step counts."""
        on_host, on_gpu = self._counters(reached, tuple(map(_moments, self._optimizer.param_groups)))
        if on_host:
            torch._foreach_add_(on_host, self._one, alpha=1.0)
        if on_gpu:
            torch._foreach_add_(on_gpu, 1)

    def _find_counters(self, reached: tuple[int, ...], _kinds: object) -> tuple[list[Any], list[Any]]:
        counters = {}
        for index in reached:
            parameter, group = self._parameters[index], self._groups[index]
            if "betas" in group:
                state = self._optimizer.state[parameter]
                if "step" not in state:
                    home = parameter.device if group["fused"] or group["capturable"] else "cpu"
                    state["step"] = torch.zeros((), dtype=torch.float32, device=home)
                if index not in self._steps:
                    self._steps[index] = state["step"].to(parameter.device, torch.float32)
                counters.update({id(step): step for step in (state["step"], self._steps[index])})
            for moment, name in enumerate(_moments(group)):
                if self._optimizer.state[parameter].get(name) is None:
                    self._optimizer.state[parameter][name] = self._allocate(index, moment, None)
        return [t for t in counters.values() if t.is_cpu], [t for t in counters.values() if not t.is_cpu]

    def kernel(self, pieces: Sequence[Piece]) -> Callable[[Sequence[torch.Tensor]], None]:
        """A function that steps these pieces, given a gradient for each."""
        alike: dict[tuple[int, torch.dtype], list[int]] = {}
        for position, piece in enumerate(pieces):
            kind = id(self._groups[piece.parameter]), self._parameters[piece.parameter].dtype
            alike.setdefault(kind, []).append(position)
        calls = [(positions, self._call([pieces[at] for at in positions])) for positions in alike.values()]
        if len(calls) == 1:
            return calls[0][1]

        def step(gradients: Sequence[torch.Tensor]) -> None:
            for positions, call in calls:
                call([gradients[at] for at in positions])

        return step

    def _call(self, pieces: list[Piece]) -> Callable[[Any], None]:
        group, state = self._groups[pieces[0].parameter], self._optimizer.state
        owners = [self._parameters[piece.parameter] for piece in pieces]
        weights = [piece.of(owner.detach()) for piece, owner in zip(pieces, owners, strict=True)]

        @lru_cache
        def moments(names: tuple[str, ...]) -> list[list[torch.Tensor]]:
            found = [[piece.of(state[p][name]) for piece, p in zip(pieces, owners, strict=True)] for name in names]
            return found + [[]] * (MOMENTS - len(found))

        def sgd(gradients: list[torch.Tensor]) -> None:
            # Without dampening, a buffer of zeros gives the first step's result.
            torch._fused_sgd_(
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
            )

        if "betas" not in group:
            return sgd
        steps = [self._steps[piece.parameter] for piece in pieces]

        def adam(gradients: list[torch.Tensor]) -> None:
            average, squares, largest = moments(_moments(group))
            (torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_)(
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
            )

        return adam

    def step(self, gradients: Gradients) -> None:
        """Step whole parameters."""
        reached = tuple(gradients)
        self.count(reached)
        parameters = self._parameters
        self._whole(reached)([laid_out_as(parameters[i], g) if g.is_sparse else g for i, g in gradients.items()])
