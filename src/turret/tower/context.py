"""The calls that a tower makes. They are kept simple enough for `torch.compile` to trace."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from turret import torch_internals
from turret.errors import TurretError
from turret.seeding import CPU
from turret.tower.capture import Capture
from turret.tower.lines import Line, users_line

T = TypeVar("T")
REDUCTIONS = ("mean", "sum", "min", "max")


@dataclass
class Loss:
    """Return this from a tower when `value` is a mean over `weight` things, such as tokens."""

    value: torch.Tensor
    weight: float | torch.Tensor

    def backward(self) -> None:
        """Run backward on `value`, so that a tower can be called by hand like any loss function."""
        self.value.backward()


@dataclass
class Context:
    """Where and when a tower is running."""

    step: int = 1  # from 1
    epoch: int = 1  # from 1
    tower: int = 0
    towers: int = 1
    offset: int = 0  # how many examples the towers before it have
    training: bool = True
    device: torch.device = CPU
    settings: dict[str, Any] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)  # this tower's own, which lasts from batch to batch


class WatchedContext(Context):
    """A context that notes the first read of `step` or `epoch`, whose value a CUDA graph would freeze."""

    frozen: str | None = None
    line: Line | None = None

    def _note(self, name: str) -> None:
        if self.frozen is None:
            self.frozen, self.line = name, None if torch.compiler.is_compiling() else users_line()

    @property
    def step(self) -> int:
        self._note("step")
        return self._step

    @step.setter
    def step(self, step: int) -> None:
        self._step = step

    @property
    def epoch(self) -> int:
        self._note("epoch")
        return self._epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._epoch = epoch


class Active:
    """The running tower. It is global, not per thread, since CUDA's backward pass has threads of its own."""

    def __init__(self) -> None:
        self.context: Context | None = None
        self.logs: list[tuple[str, Any, str, Any]] | None = None
        self.capture: Capture | None = None
        self.gather: Callable[[torch.Tensor], torch.Tensor] | None = None


active = Active()


@contextmanager
def outside_towers() -> Iterator[None]:
    """Have no tower running in the block, and afterwards the one that was."""
    before = vars(active).copy()
    vars(active).update(vars(Active()))
    try:
        yield
    finally:
        vars(active).update(before)


class _Transforming(threading.local):
    """Where a gradient transform's metrics go. It is per thread, since under Async a tower runs meanwhile."""

    logs: list[tuple[str, Any, str, Any]] | None = None


transforming = _Transforming()


def context() -> Context:
    """The running tower's context. Outside a trainer, that of tower 0 of 1."""
    return active.context or Context()


def log(
    name: str, value: float | torch.Tensor, reduce: str = "mean", weight: float | torch.Tensor | None = None
) -> None:
    """Record a metric, reduced across towers by "mean", "sum", "min" or "max".

    A mean is weighted by `weight`, or else by the tower's own weight. Outside a trainer this does nothing.
    """
    if reduce not in REDUCTIONS:
        raise TurretError(f"turret.log({name!r}): `reduce` must be one of {REDUCTIONS}, but it is {reduce!r}.")
    logs = active.logs if torch.compiler.is_compiling() or transforming.logs is None else transforming.logs
    if logs is not None:
        # Copies, as in `log("a", loss); loss += b` the tensor changes before it is read.
        value = value.detach().clone() if isinstance(value, torch.Tensor) else value
        weight = weight.detach().clone() if isinstance(weight, torch.Tensor) else weight
        logs.append((name, value, reduce, weight))


def expose(name: str, tensor: T) -> T:
    """Name a tensor for predictors and callbacks, and return it. It is free unless someone asks for it."""
    return tensor if active.capture is None else active.capture(name, tensor)


def gather(tensor: torch.Tensor) -> torch.Tensor:
    """All towers' tensors, concatenated in order along the first dimension. Gradients flow back to each.

    Every tower of a step must make the same calls, in the same order.
    """
    if active.gather is None:
        return tensor
    if torch.compiler.is_compiling():
        return _gather_eagerly(tensor)
    return active.gather(tensor)


@torch_internals.disable_compiler
def _gather_eagerly(tensor: torch.Tensor) -> torch.Tensor:
    assert active.gather is not None
    return active.gather(tensor)


def count_tokens(labels: torch.Tensor, shift: bool = False) -> torch.Tensor:
    """How many labels are not -100. `shift` leaves out each row's first, as causal language models do.

    >>> count_tokens(torch.tensor([[5, 7, -100]]), shift=True)
    tensor(1)
    """
    return ((labels[..., 1:] if shift else labels) != -100).sum()
