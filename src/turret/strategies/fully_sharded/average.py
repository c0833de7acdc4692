"""A worker's pieces of the averaged gradient, between the towers and the optimizer."""

from collections.abc import Callable, Collection, Iterator, Sequence

import torch

from turret.distributed.group import WorkerGroup
from turret.distributed.transport.collectives import wait
from turret.gradients.norms import BLOCK, block_squares, count_blocks, quick_norm
from turret.gradients.summation import Gradients, numbers
from turret.strategies.fully_sharded.shards import Shard
from turret.strategies.fully_sharded.store import Store

Change = Callable[[Gradients], None]  # of each element by itself, in place


class Average:
    """Offloaded pieces are not rewritten by each change. The changes are made whenever the pieces are fetched."""

    def __init__(self, group: WorkerGroup, store: Store, shards: list[Shard], parts: Sequence[list[int]]) -> None:
        """`parts` lists the parameters whose pieces are on the device together."""
        self.pieces: Gradients = {}  # a sparse one is unsharded, on every worker
        self.reached: list[int] = []  # the parameters that have a gradient, on any worker
        self._group, self._store, self._shards, self._parts = group, store, shards, parts
        self._changes: list[Change] = []

    def change(self, change: Change) -> None:
        """Change all pieces. `change` is called at once, if need be with none, so it may start with a collective."""
        change({} if self._store.offloads else self.pieces)
        if self._store.offloads:
            self._changes.append(change)

    def fetch(self, indices: Collection[int]) -> Gradients:
        """Return, on the device, those of these pieces that this worker has."""
        self._group.beats += 1
        if not self._store.offloads:
            return {index: self.pieces[index] for index in indices if index in self.pieces}
        copy = bool(self._changes)
        found = {index: self._store.fetch(self.pieces[index], copy=copy) for index in indices if index in self.pieces}
        for change in self._changes:
            change(found)
        return found

    def settle(self) -> None:
        """Write the changes so far to the `pieces`."""
        for part in self._parts if self._changes else ():
            for index, values in self.fetch(part).items():
                self.pieces[index] = values if values.is_sparse else self._store.put(self.pieces[index], values)
        self._changes = []

    def clear(self) -> None:
        self.pieces, self.reached, self._changes = {}, [], []

    def norm(self, *, exact: bool) -> torch.Tensor:
        """Return the norm over all workers' pieces. Under `exact`, each is only added to zeros. Collective."""
        group, zeros = self._group, torch.zeros((), dtype=torch.float64, device=self._group.device)
        if exact:
            squares = self._block_squares(zeros)
        else:
            norms = [quick_norm(own).double().square() for own in self._counted()]
            squares = (sum(norms[1:], norms[0]) if norms else zeros)[None]
        if len(squares) and group.size > 1:
            wait(group.collectives().start_sum(squares))
        return squares.sum().sqrt()

    def _counted(self) -> Iterator[Gradients]:
        """Yield the pieces that this worker adds to the norm, part by part."""
        for part in self._parts:
            if own := {at: g for at, g in self.fetch(part).items() if not (g.is_sparse and self._group.index)}:
                yield own

    def _block_squares(self, zeros: torch.Tensor) -> torch.Tensor:
        """Return the `block_squares` of the whole gradient, with zeros for the blocks that other workers hold."""
        own: Gradients = {}
        for gradients in self._counted():
            counts = [count_blocks(numbers(gradient).numel()) for gradient in gradients.values()]
            own.update(zip(gradients, block_squares(gradients.values()).split_with_sizes(counts), strict=True))
        parts = []
        for index in self.reached:
            shard, piece, count = self._shards[index], self.pieces.get(index), len(own.get(index, ()))
            whole = piece if piece is not None and piece.is_sparse else shard.like
            before = shard.holders[self._group.index][0] // BLOCK if count and whole is shard.like else 0
            after = count_blocks(numbers(whole).numel()) - before - count
            parts += [zeros.expand(before), *([own[index]] if count else []), zeros.expand(after)]
        return torch.cat(parts)
