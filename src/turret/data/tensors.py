"""Data that is already in tensors or arrays."""

from typing import Any

import numpy as np
import torch

from turret.data import cutting, order
from turret.data.fields import Fields, dimensions
from turret.data.fingerprints import spread
from turret.data.lengths import checksum_of_cut
from turret.data.source import Batch, DataShard, MicroBatch, Reader, Source, failed_batch


class TensorSource(Source):
    """A tensor or array, or a tuple or dict of them. Each worker picks out its own towers' rows."""

    runs_user_code = False

    def __init__(self, data: Any, batch_size: int) -> None:
        self.data = self.given = data
        self.batch_size: int = batch_size
        self.length: int = Fields(data, "data").size
        self.batches = -(-self.length // batch_size)

    def batch_size_beside(self, items: Any) -> int | None:
        has_examples = isinstance(items, list) and dimensions(items[:1]) != dimensions(self.data)
        return self.batch_size if has_examples else None

    def some_examples(self, shard: DataShard) -> Any:
        return self.data

    def some_lengths(self, shard: DataShard) -> Any:
        return self.lengths_at(torch.tensor(spread(self.length, 64), device="cpu"))

    def lengths_at(self, indices: torch.Tensor) -> np.ndarray:
        assert self.lengths is not None
        if self.lengths.function is None:
            return self.lengths.at(indices.numpy())
        return self.lengths.of(Fields(self.data, "data").examples(indices))

    def open(self, shard: DataShard, number: int, start: int, state: dict[int, Any]) -> Reader:
        return _TensorReader(self, shard, number, start)


class _TensorReader(Reader):
    def __init__(self, source: TensorSource, shard: DataShard, number: int, start: int) -> None:
        self._source = source
        self._take = Fields(source.data, "data").take
        self._order = order.of_pass(shard, number, source.length)
        self._length = source.length
        self._batch_size = source.batch_size
        self._at = shard.skipped + start * source.batch_size
        self._towers = shard.towers
        self._mine = shard.mine

    def read(self) -> Batch | None:
        at = self._at
        size = min(self._batch_size, self._length - at)
        if size <= 0:
            return None
        self._at += size
        if self._source.lengths:
            return self._by_length(self._order[at : at + size])
        slices, micro_batches = cutting.evenly(size, self._towers), []
        for tower in self._mine:
            start, rows = slices[tower]
            if rows:
                data = self._take(self._order[at + start : at + start + len(rows)])
                micro_batches.append(MicroBatch(tower, start, len(rows), data))
        return Batch(size, micro_batches, self._at == self._length)

    def _by_length(self, indices: torch.Tensor) -> Batch:
        try:
            slices = cutting.by_length(self._source.lengths_at(indices), self._towers)
        except Exception as error:  # from the user's function
            return failed_batch(error, self._mine.start)
        micro_batches = [
            MicroBatch(tower, offset, len(rows), self._take(indices[list(rows)]), rows=rows)
            for tower, (offset, rows) in enumerate(slices)
            if rows and tower in self._mine
        ]
        return Batch(len(indices), micro_batches, self._at == self._length, checksum=checksum_of_cut(slices))
