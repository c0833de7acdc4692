"""The protocol between the update and a strategy.

For each update, every worker calls `offer` with its sums of gradients, and then `start`: all before the exchange of
reports, or all after it. Then all call `average` and `step`; or, at any point after the reports, all call `discard`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from turret import seeding
from turret.disk import scratch
from turret.distributed.group import WorkerGroup
from turret.errors import TurretError, torn
from turret.gradients.summation import Gradients, Number
from turret.out_of_memory import as_turret_error
from turret.quantised import is_quantised, move
from turret.strategies.flat import ALIGNMENT
from turret.strategies.fused import Fused
from turret.strategies.moving import conform_state
from turret.strategies.optimizer_shards import OptimizerShards
from turret.strategies.placement import Placement
from turret.strategies.plan import Plan
from turret.strategies.weights import Weights
from turret.strategies.wrappers import is_torchs
from turret.tensors import is_packed
from turret.torch_internals import noticing_step

Collect = Callable[[list[int]], Gradients]  # hands over this worker's sums so far, of the parameters named


def union_of(reached: Sequence[tuple[int, ...]]) -> set[int]:
    """Return the union of these indices. Workers with equal reports share one tuple, which is read only once."""
    return set().union(*{id(indices): indices for indices in reached}.values())


class Reduced(NamedTuple):
    """What every worker knows of the gradient once the reports are in."""

    reached: tuple[tuple[int, ...], ...]  # for each offered sum, in tree order: the gradients in it
    notes: Sequence[Any]  # by worker: what its `offer` returned
    sparse: Gradients  # the gradients that travel with the reports, averaged already
    factor: Number  # turns the sum of what was offered into the average

    def union(self) -> list[int]:
        return sorted(union_of(self.reached))


class GradientBatch(NamedTuple):
    """Parameters whose gradients travel together."""

    indices: list[int]
    late: bool  # whether they wait for the end of the backward pass


class Withheld(NamedTuple):
    """What a strategy keeps out of the job that is sent to the workers."""

    weights: Collection[str] = ()
    optimizer_state: bool = False


class Reducer(ABC):
    """One worker's part in one objective's updates. It owns that objective's weights and optimizer state."""

    batches: Sequence[GradientBatch] = ()  # if any: gradients are not summed on the worker, but given to `take`
    applies_built_ins = False  # whether `step` applies `plan.transforms` itself, if all are built in

    def __init__(self, group: WorkerGroup, plan: Plan, fused: Fused | None) -> None:
        self.group = group
        self.plan = plan
        self.fused = fused
        self.weights = Weights(group)
        self.reuses_gradients = group.size > 1 or plan.cuda_graphs  # whether the next update writes to their memory
        self.hook_error: TurretError | None = None  # raised by a hook after a step, so that step still counts
        self.offered: list[Gradients] = []
        self.measured: dict[str, torch.Tensor] = {}  # what built-in transforms measured in the latest `step`
        self.divisor: torch.Tensor | None = None  # what the fused kernels have yet to divide by

    def before_last_backward(self, announce: Callable[[], None], collect: Collect) -> None:  # noqa: B027
        """The coming backward pass may start collectives, if it calls `announce` once before the first."""

    def take(self, tower: int, gradients: Gradients, last: bool) -> None:
        """Take a tower's weighted gradients of one of `batches` during backward. Its `last` call gives none."""
        raise NotImplementedError

    def offer(self, sums: list[Gradients]) -> Any:
        """Take this worker's dense sums, one per span, and return a note for the other workers."""
        self.offered = sums

    def start(self) -> None:  # noqa: B027
        """Begin the collectives that are not yet under way."""

    def discard(self) -> None:
        """Drop the offered sums, because this update will not be made."""
        self.offered = []

    @abstractmethod
    def average(self, reduced: Reduced, whole: bool) -> Gradients | None:
        """Return what `step` needs. With `whole`, that is the complete average, or None if it is left to the chief."""

    def factor_now(self, reduced: Reduced, whole: bool) -> Number:
        """Return the factor that `average` has to multiply by: 1 if the fused kernels can scale, which saves a pass."""
        deferrable = self.all_fused and not (whole or reduced.sparse or isinstance(reduced.factor, torch.Tensor))
        self.divisor = self.fused.divisor(reduced.factor) if self.fused and deferrable else None
        return reduced.factor if self.divisor is None else 1.0

    def step(self, gradients: Gradients | None, seed: int | None, only_if: torch.Tensor | None = None) -> None:
        """Step the optimizers. `only_if` needs them `all_fused`. A TurretError is raised on all workers or none."""
        assert gradients is not None
        rest = gradients if self.all_fused else self.group.agree(partial(self.step_unfused, gradients, seed))
        if self.fused:
            self.fused.step(rest, self.divisor, only_if)
        self.offered = []
        self.group.clock.mark("optimizer")

    @property
    def all_fused(self) -> bool:
        return self.fused is not None and self.fused.steps_all

    @property
    def unfused(self) -> list[torch.optim.Optimizer]:
        return [each for each in self.plan.optimizers if not (self.fused and each in self.fused.optimizers)]

    def step_unfused(self, gradients: Gradients, seed: int | None) -> Gradients:
        """Call `step()` on each optimizer without a fused kernel, and return the other optimizers' gradients."""
        parameters, optimizers = self.plan.parameters, self.unfused
        rest = {index: g for index, g in gradients.items() if self.fused and index in self.fused.indices}
        # A hook or someone else's optimizer may keep a gradient.
        copy = self.reuses_gradients and (self.plan.has_step_hooks or not all(map(is_torchs, optimizers)))
        if seed is not None:
            seeding.seed_all(seed, self.group.device)
        try:
            with as_turret_error(f"Worker {self.group.index}"):
                for index in gradients.keys() - rest.keys():
                    parameters[index].grad = gradients[index].clone() if copy else gradients[index]
            for optimizer in optimizers:
                self._call_step(optimizer)
        finally:
            for index in gradients:
                parameters[index].grad = None
        return rest

    def _call_step(self, optimizer: torch.optim.Optimizer) -> None:
        stepped: list[bool] = []
        try:
            with noticing_step(optimizer) as stepped:
                optimizer.step()
        except Exception as error:
            if not stepped:
                name = type(optimizer).__name__
                raise torn(TurretError(f"{name}.step() raised {type(error).__name__}: {error}")) from error
            self.note_hook_error(error)

    def note_hook_error(self, cause: Exception) -> None:
        self.hook_error = TurretError(
            f"A hook after the optimizer's step raised {type(cause).__name__}: {cause}. That update has been made."
        )
        self.hook_error.__cause__ = cause

    def raise_hook_error(self) -> None:
        error, self.hook_error = self.hook_error, None
        if error:
            raise error

    def stepped_bytes(self) -> list[int]:
        """Return, for each parameter, how many of its bytes this worker keeps optimizer state for."""
        return [parameter.nbytes for parameter in self.plan.parameters]

    def own_state(self, optimizer: torch.optim.Optimizer) -> Any:
        """Return the part of `optimizer.state` that this worker holds."""
        return optimizer.state

    def take_state(self) -> None:  # noqa: B027
        """Take this worker's part of the chief's optimizer state, once nothing else can fail to start. Collective."""

    def gather_state(self, but: Collection[torch.optim.Optimizer], *, for_good: bool = False) -> None:  # noqa: B027
        """Gather on the chief's host the state that it lacks, for all optimizers `but` these. Collective.

        If `for_good`, no update follows, so the workers may give theirs up.
        """

    def outline_state(self) -> None:
        """Like `gather_state`, but a sharded tensor may be a released stand-in, which the workers save. Collective."""
        self.gather_state(())

    def drop_gathered_state(self) -> None:  # noqa: B027
        """Undo `gather_state` or `outline_state`."""


class Strategy:
    """How workers share an update. The defaults are for one under which every worker has all weights and all state."""

    executor: ClassVar[Any] = None  # a loop of its own, in place of the synchronous one
    chief_has_all: ClassVar[bool] = True  # whether the chief holds every finished update when another worker dies
    can_be_captured: ClassVar[bool] = True  # in CUDA graphs: whether the host decides nothing within an update
    home: ClassVar[torch.device | None] = None  # where the model is kept outside training, if not on the chief's device
    shards_weights: ClassVar[bool] = False  # what `Trainer.shards_weights` tells callbacks
    # What to try next when memory runs out.
    leaner: ClassVar[str] = (
        "On several devices, strategy=turret.ShardedOptimizer() divides the optimizer's state among them, and "
        "strategy=turret.FullySharded() the weights and gradients too. On any number, FullySharded(offload=True) "
        "keeps all of those on the host."
    )

    @property
    def offloads(self) -> bool:
        """Whether the weights rest off the device, so that even a single worker has to fetch them."""
        return False

    def folder_for(self, model: nn.Module) -> Path | None:
        """Where this process keeps large tensors that belong to the model, if not in memory. The model is whole."""
        return scratch.folder_of_weights(model)

    def check(self, plans: list[Plan], workers: int) -> None:
        """Refuse objectives or options that this strategy cannot train."""

    def check_model(self, model: nn.Module) -> None:
        """Refuse a setting that does not fit the model."""

    def check_views(self, names: list[str]) -> None:
        """Refuse these tensors of the user's, each of which lies in a parameter's memory, if they cannot follow it."""

    def check_auto_towers(self) -> None:
        """Refuse towers="auto" if a step cannot be tried out."""

    def advise(self, plans: list[Plan], warn: Callable[[str], None]) -> None:
        """Point out what makes these objectives slow under this strategy."""

    def in_use(self, plans: list[Plan], workers: int, warn: Callable[[str], None]) -> "Strategy":
        """This strategy, or the one that it comes down to for these objectives."""
        return self

    def place(self, plans: list[Plan], workers: int) -> Placement | None:
        """Which worker holds each parameter's optimizer state, if only one does."""
        return None

    def place_model(self, model: nn.Module, device: torch.device, *, exact: bool, on_chief: bool) -> None:
        """Move the model before `deploy`, and give each parameter one stretch of memory, aligned if `exact`."""
        move(model, self.home or device)
        for parameter in filterfalse(is_quantised, model.parameters()):
            if not is_packed(parameter) or (exact and parameter.is_cpu and parameter.data_ptr() % ALIGNMENT):
                parameter.data = parameter.data.clone()

    def place_state(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        """Move the optimizers' state to the model, after that has moved."""
        for optimizer in optimizers:
            conform_state(optimizer)

    def return_state(self, optimizers: Iterable[torch.optim.Optimizer], warn: Callable[[str], None]) -> None:
        """Leave the optimizers' state, after training, where `optimizer.step()` expects it."""

    def device_for_loading(self, device: torch.device) -> torch.device:
        """Where the model has to be while a checkpoint is loaded, since torch puts the optimizers' state beside it."""
        return device

    def spare_copies(self, frozen: Mapping[str, nn.Parameter]) -> dict[str, torch.Tensor]:
        """What the chief has to keep of these parameters, so that it still has them when another worker has died."""
        return {}

    def withholding(self, model: nn.Module, plans: list[Plan]) -> AbstractContextManager[Withheld]:
        """Hide what `deploy` scatters itself while the job is sent to the workers."""
        return nullcontext(Withheld())

    def optimizer_shards(
        self, optimizers: Mapping[str, torch.optim.Optimizer], gather: Callable[[], None], warn: Callable[[str], None]
    ) -> OptimizerShards:
        """Return the chief's view of the optimizers' state, after `deploy`. `gather` fetches what the others hold."""
        return OptimizerShards()

    def deploy(self, group: WorkerGroup, model: nn.Module, plans: list[Plan], undo: ExitStack) -> list[Reducer]:
        """Return a reducer for each plan, unless one worker has it all. `undo` restores the model. Collective."""
        raise NotImplementedError

    def deploy_weights(self, group: WorkerGroup, model: nn.Module, undo: ExitStack) -> Weights:
        """Set up only the weights, for towers that do not train. Collective."""
        return Weights(group)
