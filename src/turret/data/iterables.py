"""Any other iterable, of examples or of batches. The chief reads it and sends each worker its slices."""

import copy
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from turret import seeding
from turret.data import collating, cutting, self_sharding
from turret.data.cutting import Slice
from turret.data.fields import dimensions_by_field, is_example, may_be_example, ready_made
from turret.data.lengths import Lengths, refusal
from turret.data.pass_start import Drawer, rewinding
from turret.data.source import DEFAULT_BATCH_SIZE, Batch, DataShard, MicroBatch, Reader, Source, failed_batch
from turret.data.stream import END, Pass, Stream, check_replay, has_state
from turret.distributed.group import WorkerGroup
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
        self.main: Source | None = None  # the training data, if that has to show whether the items are examples
        self.openings: list[self_sharding.Opening] | None = None  # by rank, under a launcher; empty once checked
        if type(iterable) is list:
            self.length = self.batches = len(iterable)

    def __reduce__(self) -> tuple[Any, ...]:
        return IterableSource, ((), self.batch_size)  # the other workers get slices, never the iterable

    def cut_by(self, lengths: Lengths) -> None:
        if self.batch_size is None and isinstance(self.given, DataLoader) and not collating.collates(self.given):
            raise refusal("this DataLoader makes its own batches", "Pass a plain DataLoader with a `batch_size`.")
        if self.batch_size is None and not isinstance(self.given, DataLoader):
            raise refusal("without `batch_size`, each item of the data is a batch", "Pass examples and `batch_size`.")
        lengths.check_count(None)
        self.lengths = lengths
        self.stream.adapt = partial(collating.deciding, never_cuts=True)
        self.stream.measure = lambda item: lengths.of(item.examples if isinstance(item, collating.Examples) else [item])

    def open(self, shard: DataShard, number: int, start: int, state: dict[int, Any]) -> Reader:
        skip = shard.skipped + start * (self.batch_size or 1)
        skips_first = bool(number or (skip and self.stream.stateful))
        return _IterableReader(self, shard, self._pass(shard, number, skip, state.get(0)), skips_first)

    def opening(self, shard: DataShard) -> self_sharding.Opening:
        """Look at how this rank's copy of the stream begins."""
        return self_sharding.opening(self.given, lambda: self._pass(shard, 0, 0, None).peek())

    def prepare_comparison(self, shard: DataShard, skips_first: bool) -> None:
        """Before the first read, make sure that rank 0 gets a first item that compares with the other ranks'."""
        if not self.openings or self.stream.first is not None:
            return
        if self_sharding.makeup(self.given) != self.openings[0].makeup:  # a callback has changed it, on rank 0 alone
            self.openings = []
        elif skips_first and not self.stream.once:
            with rewinding(self.drawer(shard)), suppress(Exception):  # the real read reports any fault
                self._pass(shard, 0, 0, None).peek()

    def compare(self) -> None:
        """Raise if the stream shards itself."""
        if self.openings:
            self_sharding.check(self.openings, self.stream.first)
            self.openings = []

    def batch_size_for(self, item: Any, shard: DataShard) -> int | None:
        """Return the batch size if the first `item` is an example, and None if it is a batch."""
        main = self.main
        assert main is not None
        if not main.dimensions and main.foreseeable and main.drawer(shard) is None:
            alone = replace(shard, group=WorkerGroup(shard.group.device), shares=[range(1)])
            with seeding.preserved(shard.group.device):
                main.dimensions = dimensions_by_field(next((each.data for each in main.sample(alone)), None))
        found = is_example(item, main.dimensions or {})
        return self.batch_size if found is None else (main.batch_size or DEFAULT_BATCH_SIZE) if found else None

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
        if self.lengths and not other.lengths:
            self.cut_by(self.lengths)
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
    def __init__(self, source: IterableSource, shard: DataShard, reading: Pass, skips_first: bool) -> None:
        """With `skips_first`, the reader never gets to see the first item of the first pass."""
        self._source = source
        self._skips_first = skips_first
        self._batch_size = source.batch_size
        self._is_decided = source.main is None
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
        if not (self._again and self.items):
            self.items = []  # stays so if the iterable raises
            self._source.prepare_comparison(self.shard, self._skips_first)
            can_replay = self.shard.replaces_loaders and not self._source.stream.once
            self.items = loaders.replacing_dead(self._take, can_replay)
            self._source.latest = self.items or self._source.latest
        items, batch_size, self._again = self.items, self._batch_size, False
        self._source.compare()
        if self.reading.differs:
            self._again = True  # so that another try reads no further
            with ExitStack() as undo:
                check_replay(self.reading, self.shard, partial(self._anew, undo))
            self._again = False
        if not items:
            return None
        if isinstance(items[0], collating.Examples):
            return self._collated(items[0])
        if self._source.lengths and not batch_size:
            raise refusal("this DataLoader had begun to collate before Turret got it", "Pass a new one.")
        is_cut = self.shard.towers > 1
        needs_size = is_cut or not self.shard.training
        fields = None if batch_size else ready_made(items[0], self._source.habits, needs_size=needs_size)
        if fields and is_cut and self.shard.training and self.reading.taken == 1:
            self._refuse_example(items[0])
        if fields:
            size, slices = fields.size, cutting.evenly(fields.size, self.shard.towers)
        else:
            size, slices = len(items), self._slices(items)
        collate = self._source.collate
        micro_batches = [
            self._micro_batch(
                tower, own, fields.cut(own.rows[0], own.rows[-1] + 1) if fields else collate(own.pick(items))
            )
            for tower, own in enumerate(slices)
            if own.rows
        ]
        listed = self._source.length is not None and self.reading.taken == len(self._source.stream.iterable)
        return Batch(size, micro_batches, last=listed or len(items) < (batch_size or 1))

    def _slices(self, examples: list[Any]) -> list[Slice]:
        if lengths := self._source.lengths:
            return cutting.by_length(lengths.of(examples), self.shard.towers)
        return cutting.evenly(len(examples), self.shard.towers)

    def _micro_batch(self, tower: int, own: Slice, data: Any) -> MicroBatch:
        return MicroBatch(tower, own.offset, len(own.rows), data, rows=own.rows if self._source.lengths else ())

    def _take(self) -> list[Any]:
        if self._is_decided:
            return self.reading.take(self._batch_size or 1)
        if items := self.reading.take(1):
            self._batch_size, self._is_decided = self._source.batch_size_for(items[0], self.shard), True
            items += self.reading.take((self._batch_size or 1) - 1)
        return items

    def _refuse_example(self, item: Any) -> None:
        if isinstance(self._source.given, IterableDataset) and dimensions_by_field(item) and may_be_example(item):
            raise TurretError(
                "The items of this IterableDataset look like single examples. Without `batch_size`, each would be "
                "taken for a batch, and cut along its first dimension. Pass `batch_size`, or if they are batches, say "
                "so with DataLoader(data, batch_size=None)."
            )

    def _anew(self, undo: ExitStack) -> Pass:
        """Restart the pass from the same stream state each time, so that a counter in it does not look random."""
        undo.close()
        undo.enter_context(rewinding(self._source.drawer(self.shard)))
        return self.reading.anew()

    def _collated(self, batch: collating.Examples) -> Batch:
        micro_batches, offset = [], 0
        seeding.seed_all(seeding.base(self.shard.seed, "collate", self.shard.label) + self.reading.key)
        for tower, own in enumerate(self._slices(batch.examples)):
            if own.rows:
                data = self._source.given.collate_fn(collating.fresh(own.pick(batch.examples)))
                size = collating.size_of(data, len(own.rows)) if batch.by_rows else len(own.rows)
                micro_batches += (
                    [self._micro_batch(tower, own, data)._replace(offset=offset, size=size)] if size else []
                )
                offset += size
        return Batch(offset, micro_batches, first=micro_batches[0].tower if micro_batches else 0)

    def state(self, unused: bool) -> dict[int, Any]:
        return {} if self.shard.group.index else {0: self.reading.save(unused)}
