"""The rounds in which workers fetch weights and deliver gradients, in whatever order their towers need them.

In each round, a worker says what it needs or has to deliver, or that it has finished. All then serve all requests.
Memory is allocated before any collective starts, so a worker that runs out of it leaves nobody waiting.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from turret.distributed.group import WorkerGroup
from turret.distributed.transport.collectives import wait_for_all
from turret.distributed.transport.tree import Tally
from turret.errors import TurretError
from turret.gradients.half import sum_dtype
from turret.gradients.summation import Gradients, Partials, subtrees, tree_sum
from turret.out_of_memory import as_turret_error
from turret.strategies.fully_sharded.shards import Block
from turret.strategies.fully_sharded.store import Store
from turret.torch_internals import is_in_backward


class Request(NamedTuple):
    """What one worker wants to fetch and deliver in a round. It travels as a plain tuple."""

    fetches: list[tuple[int, str]]  # a block, and the name of the dtype in which it is to travel
    deliveries: list[tuple[int, int, list[int]]]  # a block, a tower, and the parameters that have a gradient


class Fetch(NamedTuple):
    flat: torch.Tensor
    works: list[Any]

    def result(self) -> torch.Tensor:
        wait_for_all(self.works)
        return self.flat


class _UnderWay(NamedTuple):
    complete: Callable[[], object]  # it needs no new memory
    nbytes: int  # that it holds until then


class _Senders(NamedTuple):
    """The workers that deliver one block in one collective, each with its tower and its parameters."""

    block: Block
    by_worker: dict[int, tuple[int, list[int]]]
    own: torch.Tensor | None  # what this worker delivers


class CollectiveSchedule:
    def __init__(
        self, group: WorkerGroup, store: Store, blocks: list[Block], exact: bool, towers: int, room: int
    ) -> None:
        """A tower waits for an earlier round only if what is queued and under way would pass `room` bytes."""
        self._group, self._blocks, self._exact, self._towers = group, blocks, exact, towers
        self._store, self._collectives = store, group.collectives()
        self._room = 0 if self._collectives.are_immediate else room
        self.has_cast = False  # whether any worker has fetched a block in another dtype than its own
        self._queue: list[tuple[tuple[int, int, list[int]], torch.Tensor]] = []  # gradients for the next round
        self._under_way: list[_UnderWay] = []
        self._sums: dict[int, torch.Tensor] = {}  # by block: this worker's stretch
        self._partials = Partials(self._store.add)  # under `exact` instead, by parameter

    @property
    def queued_bytes(self) -> int:
        return sum(flat.nbytes for _, flat in self._queue)

    def queue(self, block: Block, tower: int, gradients: Gradients) -> None:
        """Move a tower's gradients of one block into the next round."""
        self._settle(self._room - self.queued_bytes - 2 * block.layout.nbytes)  # the gradients, and their copy
        self._queue.append(((block.number, tower, list(gradients)), block.layout.pack(gradients)))

    def request(self, blocks: Sequence[tuple[Block, torch.dtype]] = ()) -> list[Fetch]:
        """Start fetching these blocks, each in its dtype, and delivering the queued gradients. A tower calls this."""
        self._group.clock.mark("backward" if is_in_backward() else "forward")
        wanted = [(block.number, str(dtype).removeprefix("torch.")) for block, dtype in blocks]
        own = Request(wanted, [head for head, _ in self._queue])
        fetches = self._serve([request for request, _ in self._group.exchange((tuple(own), None))])
        self._group.clock.mark("exchange")
        return [fetches[each] for each in wanted]

    def exchange(self, message: Any, tally: Tally | None = None) -> list[Any]:
        """Serve the other workers' requests until each has a message too, and return all messages. Collective."""
        while True:
            requests, messages = zip(*self._group.exchange((None, message), tally), strict=True)
            if not any(requests):
                return list(messages)
            try:
                self._serve(requests)
            except TurretError as error:
                if error is not self._group.shared_error:  # otherwise a tower that asked has got it too, and reports it
                    raise

    def _settle(self, spared: int = -1) -> None:
        """Complete earlier rounds' collectives, but for this worker's own fetches and the latest `spared` bytes."""
        while self._under_way and sum(each.nbytes for each in self._under_way) > spared:
            self._under_way.pop(0).complete()

    def sums(self) -> Gradients:
        """Return this worker's pieces of the summed gradients, by parameter, and reset the sums."""
        self._settle()
        sums, partials, towers, store = self._sums, self._partials, range(self._towers), self._store
        self.discard()
        if self._exact:
            return tree_sum(subtrees(towers), partials.finish(towers), store.add)
        for at, wide in sums.items():
            if wide.dtype is not (dtype := self._blocks[at].layout.dtype):
                sums[at] = store.keep(store.fetch(wide).to(dtype))
        return {s.index: s.piece_in(own) for at, own in sums.items() for s in self._blocks[at].shards if s.is_held}

    def discard(self) -> None:
        self._settle()
        self._queue, self._sums, self._partials = [], {}, Partials(self._store.add)

    def _serve(self, told: Sequence[Any]) -> dict[tuple[int, str], Fetch]:
        self._settle(self._room // 2 - self.queued_bytes)
        requests = {worker: Request._make(each) for worker, each in enumerate(told) if each}
        own = requests.get(self._group.index)
        fetched = list(dict.fromkeys(each for request in requests.values() for each in request.fetches))
        senders = self._senders(requests)
        flats, starts = self._group.agree(partial(self._allocate, fetched, senders))
        fetches = {}
        for wanted, flat in zip(fetched, flats, strict=True):
            block = self._blocks[wanted[0]]
            self.has_cast |= flat.dtype is not block.layout.dtype
            share = partial(self._collectives.start_sharing, flat, block.layout.sizes)
            works = self._store.start_fetch(block.layout.stretch(flat, self._group.index), block.own, share)
            fetches[wanted] = Fetch(flat, works)
            if not (own and wanted in own.fetches):
                self._under_way.append(_UnderWay(fetches[wanted].result, flat.nbytes))
        self._under_way += [start() for start in starts]
        return fetches

    def _senders(self, requests: dict[int, Request]) -> list[_Senders]:
        found: dict[tuple[int, int], _Senders] = {}
        for worker, request in requests.items():
            seen, is_own = Counter[int](), worker == self._group.index
            for at, (number, tower, indices) in enumerate(request.deliveries):
                seen[number] += 1
                senders = found.setdefault((number, seen[number]), _Senders(self._blocks[number], {}, None))
                senders.by_worker[worker] = tower, indices
                if is_own:
                    found[number, seen[number]] = senders._replace(own=self._queue[at][1])
            if is_own:
                self._queue = []
        return list(found.values())

    def _allocate(
        self, fetched: list[tuple[int, str]], senders: list[_Senders]
    ) -> tuple[list[torch.Tensor], list[Callable[[], _UnderWay]]]:
        with as_turret_error(f"Worker {self._group.index}"):
            flats = [self._blocks[number].layout.empty(dtype=getattr(torch, dtype)) for number, dtype in fetched]
            return flats, list(map(self._prepare, senders))

    def _prepare(self, senders: _Senders) -> Callable[[], _UnderWay]:
        """Allocate the memory for a delivery, and return a function that starts it."""
        block, me, collectives = senders.block, self._group.index, self._collectives
        layout, size, store = block.layout, block.layout.sizes[me], self._store
        if is_first := not self._exact and block.number not in self._sums:
            self._sums[block.number] = store.empty(size, sum_dtype(layout.dtype, self._towers))
        # An all-to-all moves half the bytes of Gloo's reduction, and leaves the order of the sum to us.
        if self._exact or (collectives.on_gloo and not collectives.staging_buffers):
            sizes = [size * (worker in senders.by_worker) for worker in range(self._group.size)]
            received = layout.empty(sum(sizes))
            terms = list(received.view(len(senders.by_worker), size))
            start = partial(collectives.start_all_to_all, senders.own, layout.sizes, received, sizes)
            held = layout.nbytes + received.nbytes
        else:
            flat = layout.pack({}) if senders.own is None else senders.own
            flat = flat.to(sum_dtype(layout.dtype, self._group.size))
            terms, held = [layout.stretch(flat, me)], flat.nbytes
            start = partial(collectives.start_sums, flat, layout.sizes)
        # A view would keep all that was received.
        copies = [store.empty(size, layout.dtype) for _ in terms] if self._exact else []

        def complete(works: list[Any], _start: object) -> None:
            wait_for_all(works)
            if not self._exact:
                if is_first:
                    store.put(self._sums[block.number], terms[0])
                for term in terms[is_first:]:
                    store.add({0: self._sums[block.number]}, {0: term})
                return
            for (tower, indices), term, copy in zip(senders.by_worker.values(), terms, copies, strict=True):
                store.put(copy, term)
                shards = (shard for shard in block.shards if shard.is_held and shard.index in indices)
                self._partials.add((tower, 1), {shard.index: shard.piece_in(copy) for shard in shards})

        return lambda: _UnderWay(partial(complete, start(), start), held)  # which keeps its tensors alive
