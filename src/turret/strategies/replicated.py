"""Every worker holds the whole model and optimizer, and gradients are all-reduced."""

from contextlib import ExitStack
from dataclasses import dataclass

from torch import nn

from turret.distributed.group import WorkerGroup
from turret.strategies.base import Reducer, Strategy
from turret.strategies.buckets import BucketReducer
from turret.strategies.plan import Plan


@dataclass(frozen=True)
class Replicated(Strategy):
    """Bucketed all-reduce, overlapped with the backward pass. Every worker steps the whole optimizer."""

    def deploy(self, group: WorkerGroup, model: nn.Module, plans: list[Plan], undo: ExitStack) -> list[Reducer]:
        return [BucketReducer(group, plan, undo) for plan in plans]
