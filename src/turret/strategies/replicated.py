"""Every worker holds the whole model and optimizer, and gradients are all-reduced."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from turret.cluster.group import WorkerGroup
from turret.cluster.transport.collectives import wait
from turret.gradients.summation import Gradients, merge, scale
from turret.strategies.base import Reduced, Reducer, Strategy
from turret.strategies.flat import Flat, by_dtype
from turret.strategies.fused import Fused, can_fuse
from turret.strategies.owners import Owners
from turret.strategies.placement import place
from turret.strategies.plan import Plan

_BUCKET_BYTES = {"cpu": 4 << 20, "cuda": 25 << 20}


@dataclass(frozen=True)
class Replicated(Strategy):
    """Bucketed all-reduce, overlapped with the backward pass. Every worker steps the whole optimizer."""

    def deploy(self, group: WorkerGroup, model: nn.Module, plans: list[Plan], undo: ExitStack) -> list[Reducer]:
        return [OrderedReducer(group, plan) if plan.exact else BucketReducer(group, plan, undo) for plan in plans]


def _buckets(plan: Plan, limit: int) -> list[Flat]:
    """Buckets in the order in which gradients usually arrive: from the model's end to its start."""
    groups: list[list[int]] = []
    for indices in by_dtype(plan.parameters, reversed(plan.dense)):
        filled = limit
        for index in indices:
            if filled >= limit:
                groups.append([])
                filled = 0
            groups[-1].append(index)
            filled += plan.parameters[index].nbytes
    return [Flat(plan.parameters, indices) for indices in sorted(groups, key=lambda group: -group[-1])]


class BucketReducer(Reducer):
    """Every worker starts every bucket, in one order, in every update. So none can wait for another in vain.

    A bucket starts early once as many gradients have arrived in it as ever did before. That is only a
    guess: if one comes later still, the bucket is marked stale and all workers reduce it again.
    """

    def __init__(self, group: WorkerGroup, plan: Plan, undo: ExitStack) -> None:
        super().__init__(group, plan, Fused(plan) if can_fuse(plan) else None)
        self._collectives = group.collectives()
        self._buckets = _buckets(plan, _BUCKET_BYTES[group.device.type])
        self._views = {index: view for bucket in self._buckets for index, view in bucket.views.items()}
        self._started: list[Any] = []
        self._stale: set[int] = set()
        self._collect: Callable[[list[int]], Gradients] | None = None  # during the last backward pass
        self._arrived: list[int] = []  # by bucket, in that pass
        self._expected: list[int] | None = None
        for number, bucket in enumerate(self._buckets[:-1]):  # the last is complete only when backward ends
            for index in bucket.views:
                hook = partial(self._on_gradient, number)
                undo.callback(plan.parameters[index].register_post_accumulate_grad_hook(hook).remove)

    def before_last_backward(self, collect: Callable[[list[int]], Gradients]) -> None:
        self._collect, self._arrived = collect, [0] * len(self._buckets)

    def _on_gradient(self, number: int, _parameter: torch.Tensor) -> None:
        if self._collect is None:
            return
        self._arrived[number] += 1
        if number < len(self._started):
            self._stale.add(number)
        while self._expected and (at := len(self._started)) < len(self._buckets) - 1:
            if self._arrived[at] < self._expected[at]:
                break
            self._started.append(self._start(at, self._collect(list(self._buckets[at].views))))

    def _start(self, number: int, gradients: Gradients) -> Any:
        self._buckets[number].fill(gradients)
        return self._collectives.start_sum(self._buckets[number].numbers)

    def offer(self, sums: list[Gradients]) -> list[int]:
        self.offered = sums
        if self._collect is not None:
            self._expected = list(map(max, self._arrived, self._expected or self._arrived))
        stale, self._stale, self._collect = sorted(self._stale), set(), None
        return stale

    def start(self) -> None:
        while (at := len(self._started)) < len(self._buckets):
            self._started.append(self._start(at, self.offered[0]))

    def _wait(self) -> None:
        started, self._started = self._started, []
        for work in started:
            wait(work)

    def discard(self) -> None:
        if self.offered:
            self.start()
        self._wait()
        super().discard()

    def average(self, reduced: Reduced, whole: bool) -> Gradients:
        self._wait()
        for number in sorted(set().union(*reduced.notes)):
            wait(self._start(number, self.offered[0]))
        self.offered = []
        scale((bucket.numbers for bucket in self._buckets), self.factor_now(reduced, whole))
        self.group.clock.mark("exchange")
        return merge({index: self._views[index] for index in reduced.union()}, reduced.sparse)


class OrderedReducer(Reducer):
    """An all-reduce whose order of additions is Turret's own, for `exact`. It does not overlap."""

    def __init__(self, group: WorkerGroup, plan: Plan) -> None:
        super().__init__(group, plan, Fused(plan) if can_fuse(plan) else None)
        placement = place(dict(zip(plan.names, plan.parameters, strict=True)), group.size, "greedy")
        self._owners = Owners(group, plan, list(placement.owners.values()))

    def average(self, reduced: Reduced, whole: bool) -> Gradients:
        self._owners.average(self.offered, self.factor_now(reduced, whole))
        self._owners.share()
        self.group.clock.mark("exchange")
        return merge({index: self._owners.views[index] for index in reduced.union()}, reduced.sparse)
