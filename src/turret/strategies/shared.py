"""CPU workers on one host: one shared copy of the weights, of which each worker steps a slice."""

import mmap
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from turret.distributed import heap
from turret.distributed.group import WorkerGroup
from turret.distributed.transport.collectives import PeerLostError
from turret.gradients.summation import Gradients, Number, merge, scale, tree_sum
from turret.quantised import is_quantised
from turret.strategies.base import Reduced, Reducer
from turret.strategies.flat import CUT, laid_out_as, total_bytes, views_in
from turret.strategies.fused import MOMENTS, Fused, Kernel, Piece, fusable
from turret.strategies.plan import Plan
from turret.strategies.weights import Weights
from turret.torch_internals import foreach_copy_

_BATCH = 64 * CUT  # elements that are summed and then stepped while they are still in cache
_MARK = 16  # words from one worker's mark to the next, so that they share no cache line


def deploy(group: WorkerGroup, model: nn.Module, plans: list[Plan], undo: ExitStack) -> list[Reducer] | None:
    """Move the weights into shared memory, or return None, on every worker, if there is too little."""
    parameters = [parameter for parameter in model.parameters() if not is_quantised(parameter)]
    sizes = [total_bytes(parameters)]
    for plan in plans:  # pages that nobody touches cost nothing, so slots and moments are sized generously
        room = total_bytes(plan.parameters)
        sizes += [room * len(plan.all_spans), room * MOMENTS if fusable(plan) else 0, 8 * _MARK * group.size]
    found = [memory for size in sizes if (memory := group.shared_memory(size)) is not None]
    if len(found) < len(sizes):
        return None
    homes = views_in(found[0], 0, parameters)
    undo.callback(_unshare, parameters)
    if group.index == 0:
        group.barrier()  # the others give up their copies before the chief fills the shared one
    for parameter, home in zip(parameters, homes, strict=True):
        parameter.data = home.copy_(parameter.detach()) if group.index == 0 else home
    reducers = [
        SharedReducer(group, plan, slots, moments, marks, list(zip(parameters, homes, strict=True)))
        for plan, slots, moments, marks in zip(plans, found[1::3], found[2::3], found[3::3], strict=True)
    ]
    for reducer in reducers:
        reducer.weights = SharedWeights(group)
        undo.callback(reducer.close)
    heap.trim()
    if group.index:
        group.barrier()
    group.barrier()
    return list(reducers)


def _unshare(parameters: list[nn.Parameter]) -> None:
    for parameter in parameters:
        parameter.data = parameter.data.clone()


def slice_of(worker: int, workers: int, sizes: dict[int, int]) -> dict[int, tuple[int, int]]:
    """The stretch of each parameter that a worker sums and steps: an equal share, cut at multiples of CUT."""
    total, passed, stretches = sum(sizes.values()), 0, {}
    for index, size in sizes.items():
        ends = (total * edge // workers - passed for edge in (worker, worker + 1))
        start, stop = (size if end >= size else max(end, 0) // CUT * CUT for end in ends)
        stretches[index] = start, stop
        passed += size
    return stretches


@dataclass
class _Batch:
    """Some of this worker's pieces, and the additions that sum them. Operands are indices into `cells`."""

    pieces: list[Piece] = field(default_factory=list)
    cells: list[torch.Tensor | None] = field(default_factory=list)  # None where `own` fills in
    own: list[tuple[int, int, Piece]] = field(default_factory=list)  # cell, which offered sum, piece
    additions: list[tuple[int, int]] = field(default_factory=list)
    results: list[int] = field(default_factory=list)
    kernel: Kernel | None = None

    def add(self, left: int | None, right: int | None) -> int | None:
        if left is None or right is None:
            return right if left is None else left
        if self.cells[right] is None:  # a + b is b + a to the bit, and this worker's memory is nearer
            left, right = right, left
        self.additions.append((left, right))
        return left

    def sums(self, offered: list[Gradients]) -> list[torch.Tensor]:
        cells: list[torch.Tensor] = self.cells.copy()  # type: ignore[assignment]
        for cell, which, piece in self.own:
            cells[cell] = piece.of(offered[which][piece.parameter])
        for left, right in self.additions:
            cells[left].add_(cells[right])
        return [cells[cell] for cell in self.results]


class SharedWeights(Weights):
    """Weights of which there is one copy, which all workers see and only the chief may edit. Quantised ones are not."""

    steps_everywhere = False

    def __init__(self, group: WorkerGroup) -> None:
        super().__init__(group)
        self.keeps_writes = group.index == 0

    def replicas(self, model: nn.Module) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in model.named_parameters() if is_quantised(parameter)}

    def is_replica(self, moment: torch.Tensor) -> bool:
        return moment.dim() == 0  # a step count. The larger tensors are shared, or only the chief uses them.

    def write(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]], only_if: torch.Tensor | None) -> None:
        own = [(t, v) for t, v in pairs if self.keeps_writes or not isinstance(t, nn.Parameter) or is_quantised(t)]
        super().write(own, only_if)
        self.group.arrive()


class SharedReducer(Reducer):
    """Each offered sum has a slot. A worker copies into it only what other workers will read.

    If the plan is `recoverable`, all of the average is in shared memory before anyone steps, and each worker marks
    how far it has come. The chief can then finish the slice of one that dies, unless that is inside a kernel.
    """

    def __init__(
        self,
        group: WorkerGroup,
        plan: Plan,
        slots: mmap.mmap,
        moments: mmap.mmap,
        marks: mmap.mmap,
        homes: list[tuple[nn.Parameter, torch.Tensor]],
    ) -> None:
        room, fusing = total_bytes(plan.parameters), fusable(plan)
        shared = [views_in(moments, at * room, plan.parameters) for at in range(MOMENTS)] if fusing else []

        def allocate(index: int, moment: int, old: torch.Tensor | None) -> torch.Tensor:
            if old is not None and group.index == 0:
                shared[moment][index].copy_(laid_out_as(plan.parameters[index].detach(), old))
            return shared[moment][index]

        super().__init__(group, plan, Fused(plan, fusing, allocate) if fusing else None)
        self._homes, self._moments = homes, shared
        self._marks = memoryview(marks).cast("q")  # they rise by one as each batch begins, and as it ends
        self._updates, self._stepped = 0, tuple[int, ...]()  # how many there have been, and the latest's parameters
        self._summed: tuple[int, ...] | None = None  # the parameters reached, if the chief has nothing to add
        self._unsummed: tuple[Any, Number] | None = None  # `reached` and the factor, if `step` is to do the sums
        self._slots = [views_in(slots, at * room, plan.parameters) for at in range(len(plan.all_spans))]
        first = sum(map(len, plan.spans[: group.index]))
        self._own_slots = range(first, first + len(plan.spans[group.index]))
        self._sizes = {index: plan.parameters[index].numel() for index in plan.dense}
        self._slice = slice_of(group.index, group.size, self._sizes)
        self._copies = lru_cache(64)(self._find_copies)
        self._batches = lru_cache(64)(self._find_batches)

    def _piece(self, index: int, start: int, stop: int) -> Piece:
        return Piece(index) if stop - start == self._sizes[index] else Piece(index, start, stop)

    def _find_copies(self, slot: int, reached: tuple[int, ...]) -> tuple[list[Piece], list[torch.Tensor]]:
        pieces = [
            self._piece(index, start, stop)
            for index in reached
            for start, stop in ((0, self._slice[index][0]), (self._slice[index][1], self._sizes[index]))
            if start < stop
        ]
        return pieces, [piece.of(self._slots[slot][piece.parameter]) for piece in pieces]

    def _pieces_of(self, worker: int, reached: tuple[int, ...]) -> list[list[Piece]]:
        """A worker's slice of these parameters, batch by batch."""
        stretches, filled = slice_of(worker, self.group.size, self._sizes), _BATCH
        batches: list[list[Piece]] = []
        for index in sorted(reached):
            first, last = stretches[index]
            for start in range(first, last, _BATCH):
                if filled >= _BATCH:
                    batches.append([])
                    filled = 0
                stop = min(start + _BATCH, last)
                batches[-1].append(self._piece(index, start, stop))
                filled += stop - start
        return batches

    def _find_batches(self, reached: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], list[_Batch]]:
        present = [set(indices) for indices in reached]
        union = tuple(sorted(set().union(*present)))
        batches: list[_Batch] = []
        for pieces in self._pieces_of(self.group.index, union):
            batches.append(_Batch())
            for piece in pieces:
                self._include(batches[-1], piece, present)
        return union, batches

    def _include(self, batch: _Batch, piece: Piece, present: list[set[int]]) -> None:
        leaves: list[int | None] = []
        for slot, indices in enumerate(present):
            leaves.append(len(batch.cells) if piece.parameter in indices else None)
            if piece.parameter in indices and slot in self._own_slots:
                batch.own.append((len(batch.cells), slot - self._own_slots.start, piece))
                batch.cells.append(None)
            else:
                batch.cells.append(piece.of(self._slots[slot][piece.parameter]))
        result = tree_sum(self.plan.all_spans, leaves, batch.add)
        assert result is not None
        batch.pieces.append(piece)
        batch.results.append(result)

    def offer(self, sums: list[Gradients]) -> None:
        self.offered = sums
        for slot, gradients in zip(self._own_slots, sums, strict=True):
            pieces, targets = self._copies(slot, tuple(gradients))
            if pieces:
                foreach_copy_(targets, [piece.of(gradients[piece.parameter]) for piece in pieces])

    def average(self, reduced: Reduced, whole: bool) -> Gradients | None:
        """Average into the first slot. Usually `step` sums instead, piece by piece, while each is in cache."""
        factor = self.factor_now(reduced, whole)
        is_plain = self.all_fused and not whole and not reduced.sparse
        self._unsummed = (reduced.reached, factor) if is_plain and not self.plan.recoverable else None
        if self._unsummed:
            return None
        union, batches = self._batches(reduced.reached)
        average = self._slots[0]
        for batch in batches:
            gradients = batch.sums(self.offered)
            scale(gradients, factor)
            foreach_copy_([piece.of(average[piece.parameter]) for piece in batch.pieces], gradients)
        self.group.clock.mark("exchange")
        self.group.await_chief()
        self._summed = union if is_plain else None
        return None if self.group.index else merge({index: average[index] for index in union}, reduced.sparse)

    def step(self, gradients: Gradients | None, seed: int | None, only_if: torch.Tensor | None = None) -> None:
        if self.fused and self._unsummed:
            reached, factor = self._unsummed
            union, batches = self._batches(reached)
            self.fused.count(union)
            for batch in batches:
                sums = batch.sums(self.offered)
                scale(sums, factor)
                self.group.clock.mark("exchange")
                batch.kernel = batch.kernel or self.fused.kernel(batch.pieces)
                batch.kernel(sums, self.divisor, None)
                self.group.clock.mark("optimizer")
        elif self.fused and self._summed is not None:
            self._step_slices(self.fused, self._summed)
        else:
            stepped = self.group.agree(lambda: () if gradients is None else self._on_chief(gradients, seed))
            if self.fused:
                self._step_slices(self.fused, self.group.exchange(stepped)[0])
        self.offered = []
        self.group.arrive()  # whatever reads the weights next catches up first
        if self.group.finishing and self.fused:
            self.group.catch_up()
            if self.group.is_cut_off:
                self._take_over(self.fused)

    def _step_slices(self, fused: Fused, reached: tuple[int, ...]) -> None:
        """Step this worker's slice, using the average in the first slot."""
        self._updates, self._stepped = self._updates + 1, reached
        average, marks, own = self._slots[0], self._marks, _MARK * self.group.index
        fused.count(reached)
        marks[own] = self._updates << 32
        for batch in self._batches((reached,) * len(self._slots))[1]:
            batch.kernel = batch.kernel or fused.kernel(batch.pieces)
            gradients = [piece.of(average[piece.parameter]) for piece in batch.pieces]
            marks[own] += 1
            batch.kernel(gradients, self.divisor, None)
            marks[own] += 1
        self.group.clock.mark("optimizer")

    def _take_over(self, fused: Fused) -> None:
        """Step, on the chief, the parts of their slices that the other workers have left undone."""
        if not self.group.await_departure():
            raise PeerLostError
        for worker in range(1, self.group.size):
            done, is_torn = divmod(max(self._marks[_MARK * worker] - (self._updates << 32), 0), 2)
            if is_torn:
                raise PeerLostError
            for pieces in self._pieces_of(worker, self._stepped)[done:]:
                fused.kernel(pieces)([each.of(self._slots[0][each.parameter]) for each in pieces], self.divisor, None)

    def _on_chief(self, gradients: Gradients, seed: int | None) -> tuple[int, ...]:
        """Step the optimizers that have no kernel, and put the other gradients where the workers step them."""
        average = self._slots[0]
        if not self.all_fused:
            # The chief steps all of it, because an unknown optimizer may couple parameters, as by a global norm.
            gradients = self.step_unfused(gradients, seed)
            for parameter, home in self._homes:
                if parameter.data_ptr() != home.data_ptr():  # `p.data = ...` left the shared copy
                    parameter.data = home.copy_(parameter.detach())
        for index, gradient in gradients.items():
            if gradient is not average[index]:
                average[index].copy_(laid_out_as(average[index], gradient))
        self.group.clock.mark("optimizer")
        return tuple(gradients)

    def close(self) -> None:
        """Free the slots, and give the chief's optimizer its own memory. The others' state is dropped."""
        self._slots, self._homes, self.offered = [], [], []
        self._moments.clear()  # `fused` has this list too, and may outlive its last use
        self._copies.cache_clear()
        self._batches.cache_clear()
        for optimizer in self.plan.optimizers:
            if self.group.index:
                optimizer.state.clear()
            elif optimizer not in self.unfused:
                for state in optimizer.state.values():
                    state.update({name: value.clone() for name, value in state.items() if torch.is_tensor(value)})
        self.fused = None
