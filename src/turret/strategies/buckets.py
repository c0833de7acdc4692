"""Sum the workers' gradients in flat buckets, which take the gradients' place in memory one by one."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch

from turret.distributed.group import WorkerGroup
from turret.distributed.transport.collectives import wait_for_all
from turret.gradients.half import sum_dtype
from turret.gradients.summation import Gradients, merge, scale, tree_sum
from turret.strategies.base import Collect, Reduced, Reducer
from turret.strategies.flat import Layout, by_dtype, total_bytes
from turret.strategies.fused import Fused
from turret.strategies.plan import Plan


def _bucket_bytes(plan: Plan, device: torch.device) -> int:
    """Return the bucket size. A bucket is held twice for a moment, so on a GPU it is a small part of the model."""
    if plan.exact and plan.cuda_graphs and device.type == "cuda":  # nothing overlaps, and each would end a graph
        return total_bytes(plan.parameters) + 1
    return 4 << 20 if device.type == "cpu" else min(max(total_bytes(plan.parameters) // 8, 1 << 17), 25 << 20)


def _buckets(plan: Plan, group: WorkerGroup, owners: Mapping[int, int] | None) -> list[Layout]:
    """Return the buckets in the order in which gradients usually arrive: from the model's end to its start."""
    groups: list[list[int]] = []
    limit = _bucket_bytes(plan, group.device)
    for indices in by_dtype(plan.parameters, reversed(plan.dense)):
        filled, small = limit, list[int]()
        for index in indices:
            size = plan.parameters[index].nbytes
            if size >= limit:  # it travels alone, which needs no copy, and the small ones around it still go together
                groups.append([index])
                continue
            if filled >= limit:
                filled, small = 0, []
                groups.append(small)
            small.append(index)
            filled += size
    return [
        Layout({index: plan.parameters[index] for index in indices}, group.device, group.size, owners)
        for indices in sorted(groups, key=lambda indices: -indices[-1])
    ]


class _Started(NamedTuple):
    flat: torch.Tensor
    works: list[Any]
    dtype: torch.dtype  # the gradients' own

    def result(self) -> torch.Tensor:
        wait_for_all(self.works)
        return self.flat.to(self.dtype)


class BucketReducer(Reducer):
    """Every worker starts every bucket, in one order, in every update. So none can wait for another in vain.

    A bucket starts early once as many gradients have arrived in it as ever did before. That is only a guess: if
    one comes later still, all workers sum that bucket a second time. Under `exact` the order of additions is
    Turret's own, and nothing starts early. Nor does it with staging buffers, where the worker does the adding.
    """

    def __init__(
        self, group: WorkerGroup, plan: Plan, undo: ExitStack, owners: Mapping[int, int] | None = None
    ) -> None:
        """With `owners`, a gradient is summed only on its owner, unless the complete average is asked for."""
        super().__init__(group, plan, Fused.of(plan))
        self.buckets = _buckets(plan, group, owners)
        self._collectives = group.collectives()
        self._to_owners = owners is not None
        self._overlaps = not (plan.exact or (self._to_owners and self._collectives.staging_buffers))
        self._started: list[_Started] = []
        self._collect: Collect | None = None  # during the last backward pass
        self._arrived: list[int] = []  # by bucket, in that pass
        self._expected: list[int] | None = None
        for number, bucket in enumerate(self.buckets[:-1] if self._overlaps else ()):  # the last ends with backward
            for index in bucket.places:
                hook = partial(self._on_gradient, number)
                undo.callback(plan.parameters[index].register_post_accumulate_grad_hook(hook).remove)

    def before_last_backward(self, announce: Callable[[], None], collect: Collect) -> None:
        self._announce, self._collect, self._arrived = announce, collect, [0] * len(self.buckets)
        self._is_announced = False

    def _on_gradient(self, number: int, _parameter: torch.Tensor) -> None:
        if self._collect is None:
            return
        self._arrived[number] += 1
        while self._expected and (at := len(self._started)) < len(self.buckets) - 1:
            if self._arrived[at] < self._expected[at]:
                break
            if not self._is_announced:
                self._is_announced = True
                self._announce()
            self._started.append(self._start(self.buckets[at], self._collect(list(self.buckets[at].places))))

    def _start(self, bucket: Layout, gradients: Gradients) -> _Started:
        flat = bucket.pack(gradients).to(sum_dtype(bucket.dtype, self.group.size))
        if self._to_owners:
            return _Started(flat, self._collectives.start_sums(flat, bucket.sizes), bucket.dtype)
        return _Started(flat, [self._collectives.start_sum(flat)], bucket.dtype)

    def offer(self, sums: list[Gradients]) -> list[int]:
        """Returns the buckets that started too early."""
        self.offered = sums
        if self._collect is not None:
            self._expected = list(map(max, self._arrived, self._expected or self._arrived))
        self._collect = None
        return [at for at in range(len(self._started)) if not sums[0].keys().isdisjoint(self.buckets[at].places)]

    def start(self) -> None:
        if self._overlaps:
            self._start_rest()

    def _start_rest(self) -> None:
        while (at := len(self._started)) < len(self.buckets):
            self._started.append(self._start(self.buckets[at], self.offered[0]))

    def _results(self) -> list[torch.Tensor]:
        started, self._started = self._started, []
        return [each.result() for each in started]

    def discard(self) -> None:
        self._results()
        super().discard()

    def _sum_in_order(self, bucket: Layout) -> torch.Tensor:
        """Sum a bucket in tree order, and return a flat tensor in which this worker's stretch holds the sum."""
        spans, me = self.plan.spans, self.group.index
        flat = bucket.empty(0 if self.offered else None)
        rounds = []  # in round n, every worker that has an nth sum scatters it
        for n in range(max(map(len, spans))):
            sent = None
            if n < len(self.offered):
                sent = flat = bucket.pack(self.offered[n])
            expected = [bucket.sizes[me] if n < len(theirs) else 0 for theirs in spans]
            received = bucket.empty(sum(expected))
            wait_for_all(self._collectives.start_all_to_all(sent, bucket.sizes, received, expected))
            rounds.append(received.split(expected))
        terms = [rounds[n][worker] for worker, theirs in enumerate(spans) for n in range(len(theirs))]
        bucket.stretch(flat, me).copy_(tree_sum(self.plan.all_spans, terms, torch.Tensor.add_))
        return flat

    def average(self, reduced: Reduced, whole: bool) -> Gradients:
        if self.plan.exact:
            flats = list(map(self._sum_in_order, self.buckets))
        else:
            self._start_rest()
            flats = self._results()
        for number in sorted(set().union(*reduced.notes)):
            flats[number] += self._start(self.buckets[number], self.offered[0]).result()
        self.offered, pairs, me = [], list(zip(self.buckets, flats, strict=True)), self.group.index
        in_stretches = self._to_owners or self.plan.exact
        scale([b.stretch(flat, me) for b, flat in pairs] if in_stretches else flats, self.factor_now(reduced, whole))
        if in_stretches and (whole or not self._to_owners):
            wait_for_all([work for b, flat in pairs for work in self._collectives.start_sharing(flat, b.sizes)])
        self.group.clock.mark("exchange")
        views = {index: view for bucket, flat in pairs for index, view in bucket.views(flat).items()}
        return merge({index: views[index] for index in reduced.union()}, reduced.sparse)
