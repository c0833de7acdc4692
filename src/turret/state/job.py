"""All that a worker needs to know about a run."""

import marshal
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from turret.cluster.group import WorkerGroup
from turret.cluster.transport import serialization
from turret.data.source import DataShard, Source
from turret.gradients.transforms import Transform
from turret.strategies.base import Strategy
from turret.strategies.choice import Async
from turret.strategies.plan import Plan, towers_of
from turret.tower.binding import Binding
from turret.tower.context import Context
from turret.trees import map_tensors


@dataclass
class Task:
    """A checked objective. The primary one is named by the empty string."""

    name: str
    binding: Binding
    optimizer: torch.optim.Optimizer
    source: Source
    repeat: int = 1
    every: int = 1
    grad_transforms: Sequence[Transform] = ()
    tower_grad_transforms: Sequence[Transform] = ()


@dataclass
class Job:
    model: nn.Module
    tasks: list[Task]  # in the order of their updates, so the primary is last
    towers: int
    strategy: Strategy | Async
    exact: bool
    precision: str | None
    compile: bool
    nonfinite: str
    seed: int
    steps_per_epoch: int | None
    settings: dict[str, Any] = field(default_factory=dict)
    known: list[Any] = field(default_factory=list)  # data that callbacks will evaluate, sent only once

    @property
    def primary(self) -> Task:
        return self.tasks[-1]

    def plan(self, task: Task, workers: int) -> Plan:
        return Plan.of(self.model, task.optimizer, workers, self.towers, self.exact)

    def place(self, group: WorkerGroup, label: str, training: bool = True) -> DataShard:
        shares = [towers_of(worker, group.size, self.towers) for worker in range(group.size)]
        return DataShard(group, self.towers, shares, self.seed, label, training)

    def epoch_of(self, step: int, passes: int) -> int:
        """The epoch, from 1, of a step that comes after `passes` passes over the primary's data."""
        return 1 + ((step - 1) // self.steps_per_epoch if self.steps_per_epoch else passes)

    def facts(self, device: torch.device) -> dict[str, Any]:
        """What ranks that each built this job must agree on."""
        facts = {name: getattr(self, name) for name in ("exact", "precision", "nonfinite", "seed", "steps_per_epoch")}
        facts["strategy"] = type(self.strategy).__name__
        for task in self.tasks:
            source, which = task.source, f" of `{task.name}`" if task.name else ""
            facts[f"the batch size{which}"] = source.batch_size
            if source.foreseeable:  # every rank loads from its own copy
                parts = source.sample(self.place(WorkerGroup(device), task.name))
                tensors: list[torch.Tensor] = []
                map_tensors(tensors.append, [part.data for part in parts])
                facts[f"the length of the data{which}"] = source.length
                facts[f"the checksum of the first batch{which}"] = zlib.crc32(
                    marshal.dumps([serialization.pack(t) for t in tensors], 2)
                )
        return facts

    def context(self, step: int, epoch: int, device: torch.device) -> Context:
        """The context of a tower that runs alone, outside training."""
        return Context(step, epoch, training=False, device=device, settings=self.settings)


class CaptureRequest(NamedTuple):
    """What callbacks will look at after a step."""

    exposed: tuple[str, ...] = ()
    gradients: bool = False
    tower_gradients: bool = False


NOTHING = CaptureRequest()
