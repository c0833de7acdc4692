"""Any other iterable, of examples or of batches. The chief reads it and sends each worker its slices."""

import copy
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from turret import seeding
from turret.data import collating
from turret.data.fields import Fields, collate
from turret.data.pass_start import Drawer, rewinding
from turret.data.source import Batch, DataShard, MicroBatch, Reader, Source, failed_batch, split
from turret.data.stream import END, Pass, Stream, check_replay, has_state
from turret.distributed.processes import loaders
from turret.distributed.transport import shipping
from turret.distributed.transport.collectives import PeerLostError
from turret.errors import TurretError, logger


class IterableSource(Source):
    foreseeable = False
    on_chief = True

    def __init__(self, iterable: Any, batch_size: int | None) -> None:
        self.given = iterable
        self.stream = Stream(iterable, collating.deciding, is_for_all=True)
        self.batch_size = batch_size
        self.can_be_read_again = not self.stream.once
        self.keeps_own_generators = self.stream.stateful or (
            has_state(iterable) and not isinstance(iterable, DataLoader)
        )
        self.habits: dict[str, bool] = {}
        self.latest: list[Any] = []  # the items of the latest batch
        if type(iterable) is list:
            self.length = self.batches = len(iterable)

    def __reduce__(self) -> tuple[Any, ...]:
        return IterableSource, ((), self.batch_size)  # the other workers get slices, never the iterable

    def open(self, shard: DataShard, number: int, start: int, state: dict[int, Any]) -> Reader:
        skip = shard.skipped + start * (self.batch_size or 1)
        return _IterableReader(self, shard, self._pass(shard, number, skip, state.get(0)))

    def drawer(self, shard: DataShard) -> Drawer | None:
        has_own_position = self.stream.stateful or self.stream.once or type(self.given) is list
        is_needed = shard.is_saved and shard.group.index == 0 and not has_own_position
        return Drawer(self.given, [], is_stream=True) if is_needed else None

    def read_passes(self, shard: DataShard, count: int) -> None:
        logger.info("The stream keeps an iterator from pass to pass, so its %d earlier ones are read again.", count)
        for number in range(count):
            reading = self._pass(shard, number, 0, None)
            while reading.take(1):
                pass

    def _pass(self, shard: DataShard, number: int, skip: int, saved: dict[str, Any] | None) -> Pass:
        key = seeding.base(shard.seed, "stream", *(() if self.stream.once else (shard.label, number)))
        return Pass(self.stream, key, number if shard.training else None, skip, saved)

    def is_same_stream(self, shard: DataShard, state: dict[int, Any]) -> bool:
        first = state.get(0, {}).get("first")
        return not first or self._pass(shard, first[0], 0, None).begins_with(first[1])

    def share_with(self, other: Source) -> None:
        assert isinstance(other, IterableSource)
        self.stream = other.stream
        # Two passes at once would each move the one state that the iterable has.
        self.stream.stateful &= self.stream.once

    def check_rewind(self) -> None:
        if self.stream.taken or self.pass_start.keeps_an_iterator():
            raise TurretError(
                "The run has to go back to its checkpoint, but `data` is or holds an iterator that has moved on. "
                "Start the script again, or pass an iterable that can be iterated more than once."
            )

    def sample(self, shard: DataShard) -> list[MicroBatch]:
        stream, reader = self.stream, self.open(shard, 0, 0, {})
        assert isinstance(reader, _IterableReader)
        if self.latest:  # a pass may be under way, which a second one could disturb
            reader.items = self.latest
            reader.move(shard, again=True)
            batch = reader.read()
        else:
            with rewinding(self.drawer(shard)):
                batch = reader.read()
            if stream.once:
                reader.reading.put_back(reader.items + [END] * bool(batch and batch.last))
            elif stream.initial is not None:
                stream.iterable.load_state_dict(copy.deepcopy(stream.initial))
        return batch.micro_batches if batch else []


class _IterableReader(Reader):
    def __init__(self, source: IterableSource, shard: DataShard, reading: Pass) -> None:
        self._source = source
        self.reading = reading
        self.shard = shard
        self.items: list[Any] = []
        self._again = False

    def move(self, shard: DataShard, again: bool) -> None:
        self.shard, self._again = shard, again

    def read(self) -> Batch | None:
        group = self.shard.group
        if group.index:
            return group.receive(0)
        try:
            batch = self._whole()
            messages = [shipping.dumps(self._for(worker, batch)) for worker in range(1, group.size)]
        except Exception as error:
            batch = failed_batch(error, 0)
            messages = [shipping.dumps(self._for(worker, batch)) for worker in range(1, group.size)]
        for worker, message in enumerate(messages, 1):
            with suppress(PeerLostError):  # the next exchange notices, by when the batch counts as read
                group.transport.send(worker, message)
        return self._for(0, batch)

    def _for(self, worker: int, batch: Batch | None) -> Batch | None:
        towers = self.shard.shares[worker]
        return batch and batch._replace(
            micro_batches=[micro_batch for micro_batch in batch.micro_batches if micro_batch.tower in towers]
        )

    def _whole(self) -> Batch | None:
        batch_size = self._source.batch_size
        if not (self._again and self.items):
            self.items = []  # stays so if the iterable raises
            can_replay = self.shard.replaces_loaders and not self._source.stream.once
            self.items = loaders.replacing_dead(partial(self.reading.take, batch_size or 1), can_replay)
            self._source.latest = self.items or self._source.latest
        items, self._again = self.items, False
        if self.reading.differs:
            self._again = True  # so that another try reads no further
            with ExitStack() as undo:
                check_replay(self.reading, self.shard, partial(self._anew, undo))
            self._again = False
        if not items:
            return None
        if isinstance(items[0], collating.Examples):
            return self._collated(items[0])
        fields = None if batch_size else Fields(items[0], "batch", self._source.habits)
        size = fields.size if fields else len(items)
        micro_batches = [
            MicroBatch(tower, start, stop - start, fields.cut(start, stop) if fields else collate(items[start:stop]))
            for tower, (start, stop) in enumerate(split(size, self.shard.towers))
            if start < stop
        ]
        listed = self._source.length is not None and self.reading.taken == len(self._source.stream.iterable)
        return Batch(size, micro_batches, last=listed or len(items) < (batch_size or 1))

    def _anew(self, undo: ExitStack) -> Pass:
        """Restart the pass from the same stream state each time, so that a counter in it does not look random."""
        undo.close()
        undo.enter_context(rewinding(self._source.drawer(self.shard)))
        return self.reading.anew()

    def _collated(self, batch: collating.Examples) -> Batch:
        micro_batches, offset = [], 0
        seeding.seed_all(seeding.base(self.shard.seed, "collate", self.shard.label) + self.reading.key)
        for tower, (start, stop) in enumerate(split(len(batch.examples), self.shard.towers)):
            if start < stop:
                data = self._source.given.collate_fn(collating.fresh(batch.examples[start:stop]))
                size = (collating.rows_of(data) or 0) if batch.by_rows else stop - start
                micro_batches += [MicroBatch(tower, offset, size, data)] if size else []
                offset += size
        return Batch(offset, micro_batches, first=micro_batches[0].tower if micro_batches else 0)

    def state(self, unused: bool) -> dict[int, Any]:
        return {} if self.shard.group.index else {0: self.reading.save(unused)}
