"""Track which worker holds which piece of each parameter, and move pieces to and from the chief's host."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from turret.checksums import weighted_bits
from turret.disk import scratch
from turret.distributed import heap
from turret.distributed.group import WorkerGroup
from turret.strategies.flat import Layout, in_memory_order, laid_out_as
from turret.strategies.fully_sharded.store import Store
from turret.strategies.moving import to_host
from turret.strategies.released import placeholder, point
from turret.strategies.weights import Run
from turret.torch_internals import lazily_negated
from turret.wrapped import copy_of, is_wrapper

Values = dict[str, Any]  # what belongs to one parameter, such as its optimizer state


class Shard:
    """This worker's view of one parameter."""

    def __init__(self, name: str, parameter: nn.Parameter, block: "Block", index: int, group: WorkerGroup) -> None:
        self.name, self.parameter, self.block, self.index, self._group = name, parameter, block, index, group
        self.place = block.layout.places[index]
        self.like = torch.empty_strided(self.place.shape, self.place.stride, dtype=parameter.dtype, device="meta")
        self.holders = {worker: pieces[index] for worker, pieces in enumerate(block.pieces) if index in pieces}
        self.is_held = group.index in self.holders
        self.placeholder = placeholder(parameter, group.device)
        if block.unit is not None:
            self.placeholder = lazily_negated(self.placeholder)  # see `released.noticing_reads`
        self.own = self.piece_in(block.own)

    def piece_in(self, stretch: torch.Tensor) -> torch.Tensor:
        """This worker's piece, within its stretch of the block: flat, unless the parameter has one owner."""
        if not self.is_held:
            return stretch[:0]
        first, last = self.holders[self._group.index]
        start = stretch.storage_offset() + self.place.start + first - self.block.layout.edges[self._group.index]
        if self.block.is_split:
            return stretch.as_strided((last - first,), (1,), start if first < last else 0)
        return stretch.as_strided(self.place.shape, self.place.stride, start if first < last else 0)

    def piece_of(self, whole: torch.Tensor, worker: int) -> torch.Tensor:
        if not self.block.is_split:
            return whole
        return in_memory_order(laid_out_as(self.like.to(whole.dtype), whole))[slice(*self.holders.get(worker, (0, 0)))]

    def bits(self) -> torch.Tensor:
        """This worker's share of the parameter's `weighted_bits`."""
        self.block.store.wait()
        first, last = self.holders.get(self._group.index, (0, 0))
        if self.like.is_contiguous() or not self.block.is_split:
            return weighted_bits(self.own, first)
        positions = torch.empty_like(self.like, dtype=torch.int64, device="cpu")
        positions.copy_(torch.arange(self.like.numel(), device="cpu").view(self.like.shape))
        return weighted_bits(self.own, in_memory_order(positions)[first:last])

    def scatter(self, whole: Values | None) -> Values | None:
        """Send each holder its piece of the chief's values, and return this worker's piece, on the host. Collective."""
        group, own = self._group, None
        group.beats += 1
        if group.index:
            return group.receive(0) if self.is_held else None
        for worker in self.holders:
            piece = whole and {
                name: self.piece_of(value, worker) if is_spread(name, value, self.like.shape) else value
                for name, value in whole.items()
            }
            if worker:
                group.send(worker, to_host(piece))
            else:
                own = piece
        return own

    def gather(self, own: Values | None, folder: Path | None) -> Values | None:
        """Undo `scatter`: return, on the chief, the unsharded values in new memory, or in new files. Collective."""
        group, whole = self._group, {}
        self.block.store.wait()
        if group.index:
            if self.is_held:
                group.send(0, to_host(own))
            return None
        for worker, (first, last) in self.holders.items():
            for name, value in ((group.receive(worker) if worker else own) or {}).items():
                if not is_spread(name, value, (last - first,) if self.block.is_split else self.like.shape):
                    whole[name] = to_host(copy_of(value) if torch.is_tensor(value) and value.is_cpu else value)
                    continue
                if name not in whole:
                    whole[name] = scratch.room_for(self.like, folder, value.dtype)
                (in_memory_order(whole[name])[first:last] if self.block.is_split else whole[name]).copy_(value)
        group.beats += 1
        return whole or None

    def in_row_order(self, own: torch.Tensor | None) -> Run | None:
        """Return this worker's part of one of the parameter's tensors, as a file would hold it. Collective."""
        self.block.store.wait()
        if self.block.is_split and not self.like.is_contiguous():
            whole = self.gather(None if own is None else {"": own}, None)
            return Run(0, whole[""]) if whole else None
        return Run(self.holders[self._group.index][0], own) if self.is_held and own is not None else None


def is_spread(name: str, value: Any, shape: Sequence[int]) -> bool:
    """Whether one of a parameter's `Values` is divided among the workers as the parameter is."""
    is_plain = torch.is_tensor(value) and not (value.is_sparse or is_wrapper(value))
    return name != "step" and is_plain and value.shape == tuple(shape)


class Block:
    """The parameters of one unit that have the same dtype and the same optimizers. They travel as one flat tensor."""

    def __init__(
        self,
        number: int,
        unit: int | None,
        members: dict[int, tuple[str, nn.Parameter]],
        layout: Layout,
        is_split: bool,
        group: WorkerGroup,
        store: Store,
    ) -> None:
        """A block with no `unit` is unsharded on every worker, which still steps only its own stretch."""
        self.number, self.unit, self.layout, self.is_split, self.store = number, unit, layout, is_split, store
        layout.allocate = heap.empty_apart
        self.pieces = [layout.pieces(worker) for worker in range(group.size)]
        self.lasting = layout.empty() if unit is None else None
        self.own = (
            store.empty(layout.sizes[group.index], layout.dtype)
            if self.lasting is None
            else layout.stretch(self.lasting, group.index)
        )
        self.shards = [Shard(name, parameter, self, index, group) for index, (name, parameter) in members.items()]

    def show(self, flat: torch.Tensor, *, guarding_all: bool = False, guarding_frozen: bool = False) -> None:
        for shard in self.shards:
            guarded = guarding_all or (guarding_frozen and not shard.parameter.requires_grad)
            point(shard.parameter, flat.as_strided(*shard.place), guarded=guarded)

    def hide(self) -> None:
        if self.lasting is not None:
            self.show(self.lasting)
            return
        for shard in self.shards:
            point(shard.parameter, shard.placeholder, guarded=True)
