"""What stays the same throughout a run: the objectives, their data and the options."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from turret.checksums import checksum
from turret.data.feed import Feed, Position
from turret.data.rollouts import Batching, RolloutFeed
from turret.data.source import DataShard, Source
from turret.distributed.group import WorkerGroup
from turret.gradients.transforms import Transform, are_built_in
from turret.objects.trees import tensors_in
from turret.state.train_state import TrainState
from turret.strategies.base import Strategy
from turret.strategies.plan import Plan, even_share
from turret.tensors import form
from turret.tower.binding import Binding


@dataclass
class CheckedRollouts:
    generate: Binding
    score: Callable[[list[Any]], list[Any]] | None
    batching: Batching

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"score": None}  # only the chief calls it


@dataclass
class CheckedObjective:
    """An objective whose arguments have been checked. Its optimizers and schedulers are in the `TrainState`."""

    name: str
    binding: Binding
    source: Source
    optimizer_keys: list[str]
    repeat: int = 1
    every: int = 1
    grad_transforms: Sequence[Transform] = ()
    tower_grad_transforms: Sequence[Transform] = ()
    rollouts: CheckedRollouts | None = None  # with them, `source` holds the prompts

    @property
    def examples(self) -> Source:
        """The source of what the tower trains on. That of `Rollouts` is empty, and only says how batches are made."""
        return self.rollouts.batching.source_of([]) if self.rollouts else self.source

    def feed(self, position: Position | None) -> Feed:
        return (
            RolloutFeed(self.source, self.rollouts.batching, position) if self.rollouts else Feed(self.source, position)
        )

    @property
    def title(self) -> str:
        """The objective's name, for messages."""
        return self.name or self.binding.name


@dataclass
class Job:
    objectives: list[CheckedObjective]  # in the order of their updates, so the primary is last
    towers: int
    strategy: Strategy
    exact: bool
    precision: str | None
    compile: bool
    nonfinite: str
    seed: int
    steps_per_epoch: int | None
    self_check: bool = True
    keeps_checkpoints: bool = False
    survives: bool = False  # whether a run goes on after a process dies, by its own restarts or its launcher's
    cuda_graphs: bool = False
    allow: frozenset[str] = frozenset()  # the causes of refusal that the user accepts
    kept_data: list[Any] = field(default_factory=list)  # what callbacks will evaluate, sent only once

    def __post_init__(self) -> None:
        self.strategy_in_use = self.strategy  # what `strategy` resolves to for these optimizers and workers

    @property
    def primary(self) -> CheckedObjective:
        return self.objectives[-1]

    @property
    def checks_towers(self) -> bool:
        """Whether towers are checked. A single tower needs no check, since it cannot depend on the devices."""
        return self.self_check and self.towers > 1

    def refuses(self, word: str) -> bool:
        """Whether the check of towers that `word` names is on, and not waived by `allow`."""
        return self.checks_towers and word not in self.allow

    def watches_parameters(self, workers: int) -> bool:
        """Whether a tower's write to a parameter's `.data` would be missed by other workers, or by the offload."""
        return (workers > 1 and self.refuses("parameter")) or self.strategy_in_use.offloads

    @property
    def recoverable(self) -> bool:
        """Whether the chief holds every finished update, whenever another worker dies."""
        return self.survives and self.strategy_in_use.chief_has_all

    def advice_on_memory(self, *, in_tower: bool) -> str:
        """What to try when memory has run out."""
        towers = 'Raise `towers`, as towers="auto" does: each then holds fewer examples, and the batch stays the same.'
        leaner = self.strategy_in_use.leaner
        if self.cuda_graphs and torch.cuda.is_initialized():
            leaner += " Without `cuda_graphs`, evaluation can use the memory that the graphs keep for training."
        return f"{towers} If that is not enough, the model's own share has to shrink. {leaner}" if in_tower else leaner

    def plan(self, state: TrainState, objective: CheckedObjective, workers: int) -> Plan:
        optimizers = [state.optimizers[key] for key in objective.optimizer_keys]
        plan = Plan.of(state.model, optimizers, workers, self.towers, self.exact)
        plan.transforms, plan.recoverable = objective.grad_transforms, self.recoverable
        plan.cuda_graphs, plan.autocasts = self.cuda_graphs, self.precision is not None
        plan.compiles, plan.title = self.compile, objective.title
        plan.cuts_by_length, plan.generates = objective.examples.lengths is not None, objective.rollouts is not None
        plan.needs_complete_gradient = bool(objective.tower_grad_transforms) or not are_built_in(plan.transforms)
        return plan

    def plans(self, state: TrainState, workers: int) -> list[Plan]:
        return [self.plan(state, objective, workers) for objective in self.objectives]

    def shard(self, group: WorkerGroup, label: str, training: bool = True) -> DataShard:
        shares = [even_share(worker, group.size, self.towers) for worker in range(group.size)]
        options = {"replaces_loaders": self.survives, "exact": self.exact, "is_saved": self.keeps_checkpoints}
        return DataShard(group, self.towers, shares, self.seed, label, training, allow=self.allow, **options)

    def epoch_of(self, step: int, passes: int) -> int:
        """The epoch, from 1, of a step that comes after `passes` passes over the primary's data."""
        return 1 + ((step - 1) // self.steps_per_epoch if self.steps_per_epoch else passes)

    def facts(self, device: torch.device) -> dict[str, Any]:
        """Return the facts that must be equal on all ranks, when each has built the job itself."""
        facts = {
            name: getattr(self, name)
            for name in ("exact", "precision", "nonfinite", "seed", "steps_per_epoch", "self_check", "cuda_graphs")
        }
        facts["strategy"], facts["allow"] = type(self.strategy).__name__, sorted(self.allow)
        for objective in self.objectives:
            source, which = objective.source, f" of `{objective.name}`" if objective.name else ""
            facts[f"the batch size{which}"] = objective.examples.batch_size
            facts[f"the Rollouts{which}"] = objective.rollouts and (
                source.batch_size,
                objective.rollouts.batching.passes,
            )
            if source.foreseeable:  # every rank loads from its own copy
                facts[f"the checksum of `lengths`{which}"] = source.lengths and source.lengths.checksum()
                parts = source.sample(self.shard(WorkerGroup(device), objective.name))
                tensors = [tensor.to_dense().cpu() for tensor in tensors_in([part.data for part in parts])]
                facts[f"the length of the data{which}"] = source.length
                facts[f"the checksum of the first batch{which}"] = checksum([(t, str(form(t))) for t in tensors])
        return facts
