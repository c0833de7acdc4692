"""Map-style datasets, bare or inside a DataLoader. Each worker loads only its own towers' examples."""

import os
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

from turret import seeding
from turret.checksums import checksum, sampled_checksum
from turret.data import cutting, handles, order
from turret.data.cutting import Slice
from turret.data.fields import collate, dimensions
from turret.data.fingerprints import spread
from turret.data.lengths import checksum_of_cut
from turret.data.pass_start import Drawer, rewinding
from turret.data.source import (
    DEFAULT_BATCH_SIZE,
    Batch,
    DataShard,
    MicroBatch,
    Reader,
    Source,
    describe,
    failed_batch,
    set_epoch,
)
from turret.distributed.processes import loaders
from turret.distributed.transport import shippable
from turret.errors import TurretError
from turret.objects.opaque import is_generator
from turret.objects.trees import map_tensors
from turret.objects.walking import walk

T = TypeVar("T")

# A bare dataset moves to a loader process once this many batches in a row have each taken this long.
_SLOW_BATCHES, _SLOW_SECONDS = 3, 0.005
_DRAWN = 1 << 15  # how many of a sampler's indices a resume compares
_BY_NUMBER = (SequentialSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


class DatasetSource(Source):
    def __init__(self, dataset: Any, batch_size: int | None, loader: DataLoader[Any] | None = None) -> None:
        self.dataset = dataset
        self.loader = loader
        self.given = dataset if loader is None else loader
        self.told: list[int] | None = None  # the last `set_epoch` value, if other objectives read the dataset too
        self.batch_size = batch_size
        self.opened = False
        self.may_move = loader is None and not _only_stores(dataset)  # to a loader process, if it is slow
        self.drops_last = bool(getattr(getattr(loader, "batch_sampler", None), "drop_last", False))
        self.length = len(dataset) if hasattr(dataset, "__len__") else None
        if loader is None:
            self.batches = -(-len(dataset) // (batch_size or 1))
        else:
            try:
                self.batches = len(loader)
            except TypeError:  # a sampler need not know its length
                self.batches = None

    def open(self, shard: DataShard, number: int, start: int, state: dict[int, Any]) -> Reader:
        self.opened = True
        return _DatasetReader(self, shard, number, start, number if shard.training else None)

    def sample(self, shard: DataShard) -> list[MicroBatch]:
        reader = _DatasetReader(self, shard, 0, 0, None if self.opened else 0)
        with rewinding(self.drawer(shard)), closing(reader):
            batch = reader.read()
        return batch.micro_batches if batch else []

    def batch_size_beside(self, items: Any) -> int | None:
        has_examples = isinstance(items, list) and not self._is_batch(items[:1])
        return (self.batch_size or DEFAULT_BATCH_SIZE) if has_examples else None

    def _is_batch(self, item: Any) -> bool:
        """Whether `item` has more dimensions than one of this dataset's examples."""
        if (found := dimensions(item)) is None:
            return False
        own, unopened = None, handles.watch(self.dataset)
        with seeding.preserved(), suppress(Exception):  # its keys need not be numbers, and training reports any fault
            own = dimensions(self.dataset[0])
        handles.remember_opened(unopened)
        return self.batch_size is None if own is None else found > own

    def share_with(self, other: Source) -> None:
        assert isinstance(other, DatasetSource)
        self.told = other.told = [] if other.told is None else other.told

    def fingerprint(self, shard: DataShard) -> int | None:
        if self.loader is not None and not isinstance(getattr(self.loader.batch_sampler, "sampler", None), _BY_NUMBER):
            return None  # its keys are not known
        try:
            rows = spread(len(self.dataset), 8)
            return checksum(_Table(self, shard, 0).load(rows))
        except Exception:  # it may need its `worker_init_fn`. Training reports any fault.
            return None

    def some_examples(self, shard: DataShard) -> Any:
        found: dict[str, Any] = {}
        with suppress(Exception):  # its keys need not be numbers, and training reports any fault
            if self.loader is not None:  # a sampler may pick a fold's examples
                found["sampler"] = self._some_indices(self.loader, shard)
            set_epoch(0, self.dataset)
            rows = spread(len(self.dataset), 64 if _only_stores(self.dataset) else 8)
            batch = _Table(self, shard, 0).load(rows)
            found["batch"] = tuple(batch) if type(batch) is list else batch
        return found

    def some_lengths(self, shard: DataShard) -> Any:
        set_epoch(0, self.dataset)
        rows = spread(len(self.dataset), 64 if _only_stores(self.dataset) else 8)
        return _Table(self, shard, 0).measure(_Task(0, rows, False))[0]

    def _some_indices(self, loader: DataLoader[Any], shard: DataShard) -> list[Any]:
        """Return a sampler's list of indices, or else the first that it draws."""
        sampler = getattr(loader.batch_sampler, "sampler", loader.batch_sampler)
        listed = sampler.indices if type(sampler) is SubsetRandomSampler else sampler
        with rewinding(self.drawer(shard)):
            drawn = (index for task in self.tasks(shard, 0, 0) for index in task.indices)
            first = list(islice(drawn, 64 if type(sampler) in (SequentialSampler, RandomSampler) else _DRAWN))
        return [first, listed] if isinstance(listed, list | np.ndarray | torch.Tensor) else first

    def reopens_alike(self, shard: DataShard) -> bool:
        with seeding.preserved(shard.group.device):
            now = self.fingerprint(shard)
            with handles.closed(handles.open_parts([self.dataset])):
                anew = self.fingerprint(shard)
            return anew == now or self.fingerprint(shard) != now  # or it is just random

    def drawer(self, shard: DataShard) -> Drawer | None:
        batches = getattr(self.loader, "batch_sampler", None)
        if self.loader is None or (type(batches) is BatchSampler and type(batches.sampler) in _BY_NUMBER):
            return None
        return Drawer(self.loader, [self.dataset, self.loader.collate_fn], is_stream=False)

    def load_again(self, shard: DataShard, example_ids: Any, tower: int) -> MicroBatch | None:
        if getattr(self.loader, "worker_init_fn", None):
            return None
        number, position, indices = example_ids
        micro_batches, _ = _Table(self, shard, number).micro_batches(_Task(position, indices, False), [tower])
        return next((micro_batch for micro_batch in micro_batches if not micro_batch.failure), None)

    def tasks(self, shard: DataShard, number: int, start: int) -> Iterator["_Task"]:
        """Yield the indices of each batch of a pass, from batch `start` on. Nothing is loaded."""
        if self.loader is None:
            rows, size = order.of_pass(shard, number, len(self.dataset)), self.batch_size or 1
            for at in range(shard.skipped + start * size, len(rows), size):
                yield _Task(at, rows[at : at + size].tolist(), at + size >= len(rows))
            return
        batches = order.from_loader(self.loader, shard, number)
        position = shard.skipped + sum(len(indices) for indices in islice(batches, start))
        indices = next(batches, None)
        while indices is not None:
            following = next(batches, None)
            yield _Task(position, indices, following is None)
            position += len(indices)
            indices = following


class _Task(NamedTuple):
    position: int  # of the batch's first example within the pass
    indices: list[Any]
    last: bool


def _only_stores(dataset: Any) -> bool:
    """Whether indexing is known to draw no random numbers, which saves seeding for each example."""
    return type(dataset) in (list, TensorDataset) or (type(dataset) is Subset and _only_stores(dataset.dataset))


def _loads_by_batch(dataset: Any) -> bool:
    """Whether to call `__getitems__`. Where it is known only to loop, each example gets its own seed instead."""
    if type(dataset) is Subset:
        return _loads_by_batch(dataset.dataset)
    library = getattr(getattr(dataset, "__getitems__", None), "__module__", "torch.").partition(".")[0]
    if library == "datasets" and hasattr(dataset, "format"):  # Hugging Face: only a transform can draw
        return dataset.format["type"] in (None, "torch")
    return library != "torch"


def _checksum(indices: list[Any]) -> int:
    """A checksum of those indices that read the same in every process."""
    plain = [
        index if type(index) in (int, str) else int(index)
        for index in indices
        if isinstance(index, int | str | Integral) or (isinstance(index, torch.Tensor) and index.numel() == 1)
    ]
    return zlib.crc32(repr(plain).encode())


def _bytes_in(batch: Batch) -> int:
    sizes: list[int] = []
    map_tensors(
        lambda tensor: sizes.append(tensor.numel() * tensor.element_size()), [p.data for p in batch.micro_batches]
    )
    return sum(sizes)


class _Table:
    """Maps a task to this worker's batch, in this process or in a loader process."""

    def __init__(self, source: DatasetSource, shard: DataShard, number: int) -> None:
        self._dataset = source.dataset
        self._collate: Callable[[list[Any]], Any] = (
            source.collate if source.loader is None else source.loader.collate_fn
        )
        self._draws = not _only_stores(source.dataset)
        self._by_batch = _loads_by_batch(source.dataset)
        self._lengths = source.lengths
        self._is_compared = shard.group.size > 1 and (source.loader is not None or source.lengths is not None)
        self._towers, self._mine, self._number = shard.towers, shard.mine, number
        self._process: int | None = None  # the pid of the process that last loaded
        self._fingerprints = shard.is_saved and shard.training and shard.group.index == 0
        self._example_key = seeding.base(shard.seed, "example", shard.label, number)
        self._collate_key = seeding.base(shard.seed, "collate", shard.label, number)

    def __getitem__(self, task: _Task) -> Batch:
        micro_batches, slices = self.micro_batches(task, self._mine)
        mark = _checksum(task.indices) ^ (checksum_of_cut(slices) if self._lengths else 0) if self._is_compared else 0
        batch = Batch(len(task.indices), micro_batches, task.last, checksum=mark)
        if not self._draws and self._collate in (collate, default_collate):
            return batch
        is_plain = self._fingerprints and micro_batches and {int, str}.issuperset(map(type, task.indices))
        fingerprint = sampled_checksum(micro_batches[0].data) if is_plain else None
        return batch._replace(example_ids=(self._number, task.position, task.indices), fingerprint=fingerprint)

    def micro_batches(self, task: _Task, towers: Sequence[int]) -> tuple[list[MicroBatch], list[Slice]]:
        """Load the slices of these towers. Return them, and how the whole batch is cut."""
        return self._with_all_generators(lambda: self._micro_batches(task, towers))

    def _micro_batches(self, task: _Task, towers: Sequence[int]) -> tuple[list[MicroBatch], list[Slice]]:
        slices, examples = cutting.evenly(len(task.indices), self._towers), None
        if self._lengths:
            try:
                lengths, examples = self.measure(task)
            except Exception as error:
                return failed_batch(error, towers[0]).micro_batches, []
            slices = cutting.by_length(lengths, self._towers)
        return [self._micro_batch(task, at, slices[at], examples) for at in towers if slices[at].rows], slices

    def measure(self, task: _Task) -> tuple[np.ndarray, list[Any] | None]:
        """Return the lengths of a batch's examples, and the examples if they had to be loaded for that."""
        assert self._lengths is not None
        if self._lengths.function is None:
            return self._lengths.at(task.indices), None
        examples = self._examples(task, range(len(task.indices)))
        if not isinstance(examples, list) or len(examples) != len(task.indices):
            raise TurretError(
                "`lengths` is a function of an example, but the dataset's `__getitems__` does not return a list with "
                "an item for each index. Pass a list with a number for each example."
            )
        seeding.seed_all(self._collate_key + task.position)
        return self._lengths.of(examples), examples

    def _micro_batch(self, task: _Task, tower: int, own: Slice, examples: list[Any] | None) -> MicroBatch:
        try:
            picked = self._examples(task, own.rows) if examples is None else own.pick(examples)
            data = self._collated(task, own.rows, picked)
        except Exception as error:
            return MicroBatch(tower, own.offset, len(own.rows), None, describe(error))
        return MicroBatch(tower, own.offset, len(own.rows), data, rows=own.rows if self._lengths else ())

    def _adopts_generators(self) -> bool:
        """Register new generators, as from `set_epoch`, a `worker_init_fn` or a first call. Return whether any were."""
        roots = {("dataset",): self._dataset, ("collate_fn",): self._collate}
        found = [
            node for node in walk(roots) if is_generator(node.value) and id(node.value) not in seeding.own_generators
        ]
        for path, generator, *_ in found:
            seeding.adopt(generator, (*path[0], *path[1:]))
        return bool(found)

    def load(self, indices: list[Any]) -> Any:
        """Load and collate these examples as if they began the pass."""
        task, rows = _Task(0, indices, False), range(len(indices))
        return self._with_all_generators(lambda: self._collated(task, rows, self._examples(task, rows)))

    def _with_all_generators(self, load: Callable[[], T]) -> T:
        """Call `load`, and call it again if a process's first call has made generators, which were not seeded."""
        if self._process != os.getpid() and (self._draws or self._collate not in (collate, default_collate)):
            self._process = os.getpid()
            self._adopts_generators()
            first = load()
            if not self._adopts_generators():
                return first
        return load()

    def _examples(self, task: _Task, rows: Sequence[int]) -> Any:
        if self._by_batch:
            seeding.seed_all(self._example_key + task.position + rows[0])
            return self._dataset.__getitems__([task.indices[row] for row in rows])
        examples = []
        for row in rows:
            if self._draws:
                seeding.seed_all(self._example_key + task.position + row)
            examples.append(self._dataset[task.indices[row]])
        return examples

    def _collated(self, task: _Task, rows: Sequence[int], examples: Any) -> Any:
        seeding.seed_all(self._collate_key + task.position + rows[0])
        return self._collate(examples)


class _DatasetReader(Reader):
    def __init__(self, source: DatasetSource, shard: DataShard, number: int, start: int, epoch: int | None) -> None:
        """`epoch` goes to the dataset's `set_epoch`. None skips that, as a training pass may be under way."""
        self._source = source
        self._shard = shard
        self._epoch = epoch
        self._table = _Table(source, shard, number)
        self._number, self._next = number, start  # of the pass, and of the batch
        self._tasks = source.tasks(shard, number, start)
        self._ahead: loaders.Loaders | None = None
        self._begun = False
        self._slow = 0
        self._unopened = None if _only_stores(source.dataset) else handles.watch(source.dataset)
        self._may_move = source.may_move

    def read(self) -> Batch | None:
        try:
            batch = loaders.replacing_dead(self._read, self._shard.replaces_loaders)
        except Exception as error:  # from a sampler or a loader process
            return failed_batch(error, self._shard.mine.start)
        self._next += 1
        return batch

    def _read(self) -> Batch | None:
        dataset, loader = self._source.dataset, self._source.loader
        told, is_first, self._begun = self._source.told, not self._begun, True
        if self._epoch is not None and (is_first or (told is not None and told != [self._epoch])):
            set_epoch(self._epoch, dataset)
            if told is not None:
                told[:] = [self._epoch]
        if is_first and loader is not None and loader.num_workers:
            reopens = handles.look([dataset]) and self._source.reopens_alike(self._shard)
            with handles.closed(handles.open_parts([dataset]) if reopens else []):  # each fork opens its own
                self._ahead = loaders.Loaders(self._tasks, self._table, dataset, loader)
            self._source.loads_ahead = True
        if self._ahead is not None:
            try:
                batch = self._ahead.next()
            except Exception as error:
                self._take_back(self._ahead)
                if loader is not None or loaders.is_death(error):
                    self._begun = False  # another read starts new processes
                    raise
            else:
                if (
                    loader is not None
                    or batch is None
                    or all(micro_batch.failure is None for micro_batch in batch.micro_batches)
                ):
                    return batch
                self._take_back(self._ahead)
            self._source.may_move = False  # the move may be the cause, as for a dataset that uses a GPU
        task = next(self._tasks, None)
        if task is None:
            return None
        began = time.perf_counter()
        batch = self._table[task]
        self._slow = self._slow + 1 if time.perf_counter() - began > _SLOW_SECONDS else 0
        if self._may_move and self._slow >= _SLOW_BATCHES and not task.last:
            self._may_move = False
            writes_to_itself = self._unopened and self._unopened.differences()  # a loader process would lose them
            has_room = loaders.has_room(_bytes_in(batch) * self._shard.group.size)
            if has_room and not writes_to_itself and shippable.is_self_contained(dataset):
                self._ahead = loaders.Loaders(self._tasks, self._table, dataset, None)
                self._source.loads_ahead = True
        return batch._replace(reload=partial(self._table.__getitem__, task))

    def _take_back(self, ahead: loaders.Loaders) -> None:
        """End the loader processes, and go back to the current batch."""
        self._ahead = None
        ahead.close()
        self._tasks = self._source.tasks(self._shard, self._number, self._next)

    def close(self) -> None:
        ahead, unopened, self._ahead, self._unopened = self._ahead, self._unopened, None, None
        if unopened:
            handles.remember_opened(unopened)
        if ahead is not None:
            ahead.close()
