"""The protocol between the engine and a synchronous strategy.

For each update, every worker's engine calls `offer` with its sums of gradients. The workers then
exchange reports, and all of them call `update` or all call `discard`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import nn

from turret import seeding
from turret.cluster.group import WorkerGroup
from turret.errors import TurretError
from turret.gradients.summation import Gradients, merge_kinds
from turret.strategies.fused import Fused
from turret.strategies.plan import Plan

# Takes the whole averaged gradient. It returns gradients laid out as their parameters, or raises.
Finish = Callable[[Gradients], Gradients]


class Agreed(NamedTuple):
    """What every worker knows once the reports are in."""

    reached: tuple[tuple[int, ...], ...]  # for each offered sum, in tree order: the gradients in it
    notes: list[Any]  # by worker: what its `offer` returned
    loose: Gradients  # the sparse gradients, which travel in the reports, averaged already
    factor: float  # turns the sum of what was offered into the average
    key: int | None  # seeds an optimizer that draws random numbers

    def union(self) -> list[int]:
        return sorted(set().union(*self.reached))


class Reducer(ABC):
    """One worker's part in one objective's updates."""

    shares_weights = False  # whether all workers see the chief's writes to parameters

    def __init__(self, group: WorkerGroup, plan: Plan, fused: Fused | None) -> None:
        self.group = group
        self.plan = plan
        self.fused = fused
        self.offered: list[Gradients] = []

    def before_last_backward(self) -> None:  # noqa: B027
        """After the coming backward pass, `.grad` will hold all that this worker offers."""

    def offer(self, sums: list[Gradients]) -> Any:
        """Take this worker's dense sums, one per span, and return a note for the other workers."""
        self.offered = sums

    def discard(self) -> None:
        """There is no update."""
        self.offered = []

    @abstractmethod
    def update(self, agreed: Agreed, finish: Finish | None) -> None:
        """Average, `finish` and step. A TurretError is raised on all workers or on none."""

    def foreign_state(self) -> dict[int, Any]:
        """The optimizer state, by parameter index, that this worker holds and the chief does not."""
        return {}

    def finished(self, dense: Gradients, agreed: Agreed, finish: Finish | None) -> Gradients:
        """The gradients for the optimizer, on a worker that holds the whole dense average."""
        if agreed.loose:
            dense = merge_kinds(dense | agreed.loose)
        return self.group.agree(lambda: finish(dense)) if finish else dense

    def step(self, gradients: Gradients, agreed: Agreed) -> None:
        """Step whole parameters, on every worker."""
        if self.fused:
            self.fused.step(gradients)
        else:
            self.group.agree(lambda: self.step_optimizer(gradients, agreed))
        self.offered = []
        self.group.clock.mark("optimizer")

    def step_optimizer(self, gradients: Gradients, agreed: Agreed) -> None:
        """Call the optimizer's own `step`."""
        optimizer, parameters = self.plan.optimizer, self.plan.parameters
        # Someone else's optimizer may keep a gradient, whose memory the next update reuses.
        copy = self.group.size > 1 and not type(optimizer).__module__.startswith("torch.optim.")
        for index, gradient in gradients.items():
            parameters[index].grad = gradient.clone() if copy else gradient
        if agreed.key is not None:
            seeding.seed_all(agreed.key, self.group.device)
        try:
            optimizer.step()
        except Exception as error:
            raise TurretError(f"{type(optimizer).__name__}.step() raised {type(error).__name__}: {error}") from error
        finally:
            for index in gradients:
                parameters[index].grad = None


class Strategy(ABC):
    """How workers share an update."""

    @abstractmethod
    def _deploy(self, group: WorkerGroup, model: nn.Module, plans: list[Plan], undo: ExitStack) -> list[Reducer]:
        """A reducer for each plan. Collective. `undo` makes the model and optimizers ordinary again."""
