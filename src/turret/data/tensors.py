"""Data that is already in tensors or arrays."""

from typing import Any

from turret.data import order
from turret.data.fields import Fields, dimensions
from turret.data.source import Batch, DataShard, MicroBatch, Reader, Source, split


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

    def open(self, shard: DataShard, number: int, start: int, state: dict[int, Any]) -> Reader:
        return _TensorReader(self, shard, number, start)


class _TensorReader(Reader):
    def __init__(self, source: TensorSource, shard: DataShard, number: int, start: int) -> None:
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
        edges, micro_batches = split(size, self._towers), []
        for tower in self._mine:
            start, stop = edges[tower]
            if start < stop:
                micro_batches.append(
                    MicroBatch(tower, start, stop - start, self._take(self._order[at + start : at + stop]))
                )
        return Batch(size, micro_batches, self._at == self._length)
