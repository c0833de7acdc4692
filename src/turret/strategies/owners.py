"""Sum each gradient on its parameter's owner, in the tree's order, and hand out what owners hold."""

import torch

from turret.cluster.group import WorkerGroup
from turret.cluster.transport.collectives import wait
from turret.gradients.summation import Gradients, Number, scale, tree_sum
from turret.strategies.flat import Flat, by_dtype, total_bytes
from turret.strategies.plan import Plan


class Owners:
    """Flat storage sorted by owner, so that each worker's part of it is one stretch."""

    def __init__(self, group: WorkerGroup, plan: Plan, owners: list[int]) -> None:
        self._index = group.index
        self._plan = plan
        self._collectives = group.collectives()
        self._flats: list[tuple[Flat, list[int]]] = []
        self.views: Gradients = {}
        for indices in by_dtype(plan.parameters, sorted(plan.dense, key=owners.__getitem__)):
            flat = Flat(plan.parameters, indices)
            sizes = [
                total_bytes(plan.parameters[i] for i in indices if owners[i] == worker) // flat.numbers.itemsize
                for worker in range(group.size)
            ]
            self._flats.append((flat, sizes))
            self.views.update(flat.views)

    def average(self, sums: list[Gradients], factor: Number) -> None:
        """Leave in `views` the average of the gradients that this worker owns. Collective."""
        spans = self._plan.spans
        for flat, sizes in self._flats:
            rounds = []  # in round n, every worker that has an nth sum deals it out
            for n in range(max(map(len, spans))):
                if n < len(sums):
                    flat.fill(sums[n])
                sent = sizes if n < len(sums) else [0] * len(sizes)
                expected = [sizes[self._index] if n < len(theirs) else 0 for theirs in spans]
                rounds.append(self._collectives.all_to_all(flat.numbers[: sum(sent)], sent, expected))
            terms = [rounds[n][worker] for worker, theirs in enumerate(spans) for n in range(len(theirs))]
            total = tree_sum(self._plan.all_spans, terms, torch.Tensor.add_)
            scale([flat.numbers.split(sizes)[self._index].copy_(total)], factor)

    def share(self) -> None:
        """Give every worker each owner's part of `views`. Collective."""
        started = [
            self._collectives.start_broadcast(stretch, worker)
            for flat, sizes in self._flats
            for worker, stretch in enumerate(flat.numbers.split(sizes))
            if len(stretch)
        ]
        for work in started:
            wait(work)
