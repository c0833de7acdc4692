"""The protocol of a kind of data: a `Source` opens a `Reader` for each pass, which gives `Batch`es."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from turret.data import fields
from turret.data.lengths import Lengths, refusal
from turret.data.pass_start import Drawer, PassStart
from turret.distributed.group import WorkerGroup
from turret.errors import TurretError

DEFAULT_BATCH_SIZE = 64  # for evaluation, where training has none to offer


class MicroBatch(NamedTuple):
    """One tower's slice of a batch, or the `failure` to load it. Empty slices have no micro-batch."""

    tower: int
    offset: int
    size: int
    data: Any
    failure: str | None = None
    rows: Sequence[int] = ()  # the positions of its examples in the batch, unless they simply follow `offset`


class Batch(NamedTuple):
    """One worker's view of a batch."""

    size: int  # of the whole batch
    micro_batches: list[MicroBatch]  # this worker's only
    last: bool = False  # whether the pass is known to end here
    first: int = 0  # the first tower that has a micro-batch, on any worker
    checksum: int = 0  # differs between workers that disagree on what is in the batch
    reload: Callable[[], "Batch"] | None = None  # where loading runs the user's code, which may read the weights
    example_ids: Any = None  # which examples it holds, for `Source.load_again`
    fingerprint: int | None = (
        None  # of the first tower's micro-batch as it was loaded, where a checkpoint may need that
    )


@dataclass(frozen=True)
class DataShard:
    """Which workers and towers read a source, and with which options."""

    group: WorkerGroup
    towers: int
    shares: list[range]  # by worker: its towers
    seed: int
    label: str  # keeps apart the orders and draws of different readers
    training: bool = True  # otherwise every example comes once, in order
    keyed_order: bool = True  # whether an order above `order.STORED` examples is computed; a checkpoint may say no
    skipped: int = 0  # examples of this pass that another run has already used, with another batch size
    replaces_loaders: bool = False  # whether a loader process that dies is started again
    exact: bool = False
    is_saved: bool = False  # whether the run keeps checkpoints
    allow: frozenset[str] = frozenset()

    @property
    def mine(self) -> range:
        return self.shares[self.group.index]


class Reader(ABC):
    """One pass over a source."""

    @abstractmethod
    def read(self) -> Batch | None:
        """The next batch, or None at the end. Collective. A failure to load is in the micro-batches, not raised."""

    def state(self, unused: bool) -> dict[int, Any]:
        """Return the state of each of this worker's streams; from before the last batch, if that is `unused`."""
        return {}

    def state_after(self, earlier: dict[int, Any], batches: int) -> dict[int, Any]:
        """Return the state of all workers' streams, `batches` batches after an `earlier` state of this pass."""
        return {}

    def move(self, shard: DataShard, again: bool) -> None:
        """Switch to a new group of workers, and repeat the last batch if `again`. For `on_chief` sources."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """End any loader processes."""


class Source(ABC):
    """Data of one kind, checked and ready to read."""

    given: Any  # the user's object
    dataset: Any = None  # the map-style dataset in that, if there is one
    batch_size: int | None = None
    length: int | None = None  # in examples, where known
    batches: int | None = None  # per pass, where known
    lengths: Lengths | None = None  # of its examples, if batches are cut by them
    runs_user_code = True
    foreseeable = True  # whether each pass's last batch says that it is the last
    collate: Callable[[list[Any]], Any] = staticmethod(fields.collate)  # where no DataLoader brings its own
    drops_last = False  # whether a short last batch is left out
    depends_on_towers = False  # whether its batches depend on the number of towers
    can_be_read_again = True
    on_chief = False  # whether only the chief reads, so that its reader can outlast a `fit`
    keeps_own_generators = False  # whether its `state_dict` holds its generators, so they are not seeded
    loads_ahead = False  # whether loader processes have had their own copy of it
    dimensions: dict[tuple[Any, ...], int] | None = None  # of each field of a training batch, once one has been read

    @cached_property
    def pass_start(self) -> PassStart:
        return PassStart()

    def cut_by(self, lengths: Lengths) -> None:
        """Cut batches by these lengths from now on, or raise if that cannot be done."""
        if self.depends_on_towers:
            raise refusal("a PerTower makes each tower's slice itself", "Pass one dataset or stream of examples.")
        lengths.check_count(self.length)
        self.lengths = lengths

    def some_lengths(self, shard: DataShard) -> Any:
        """Return the lengths of `some_examples`, or None if that would use any up."""
        return None

    def batch_size_beside(self, items: Any) -> int | None:
        """The batch size for another list or stream of the same run, or None if its items are batches."""
        return self.batch_size

    def drawer(self, shard: DataShard) -> Drawer | None:
        """Return the object that reading a pass may change: a sampler, or a stream without a state of its own."""
        return None

    def read_passes(self, shard: DataShard, count: int) -> None:
        """Read and drop the first `count` passes of the run. For `on_chief` sources."""
        raise NotImplementedError

    def load_again(self, shard: DataShard, example_ids: Any, tower: int) -> MicroBatch | None:
        """Load one tower's micro-batch of the batch with these `example_ids` in this process, or return None."""
        return None

    @abstractmethod
    def open(self, shard: DataShard, number: int, start: int, state: dict[int, Any]) -> Reader:
        """Begin pass `number` (from 0), `start` batches after its first `shard.skipped` examples.

        `state` is from `Reader.state`, or empty.
        """

    def share_with(self, other: "Source") -> None:  # noqa: B027
        """Take note that `other`, which is of the same kind, reads the same data or dataset at the same time."""

    def fingerprint(self, shard: DataShard) -> int | None:
        """A checksum of a few examples from all over the data, each loaded with a fixed seed, if that can be done."""
        return None

    def some_examples(self, shard: DataShard) -> Any:
        """Return a tree of examples from all over the data, the same in each run, or None if that would use any up."""
        return None

    def reopens_alike(self, shard: DataShard) -> bool:
        """Whether the data gives the same examples after it reopens its files and connections."""
        return True

    def is_same_stream(self, shard: DataShard, state: dict[int, Any]) -> bool:
        """Whether another run's `Reader.state` belongs to this data, judging by the first item. Consumes nothing."""
        return True

    def check_rewind(self) -> None:  # noqa: B027
        """Raise if the source cannot go back to an earlier position."""

    def sample(self, shard: DataShard) -> list[MicroBatch]:
        """The micro-batches of a first batch, using up nothing. `shard` has a group of one."""
        reader = self.open(shard, 0, 0, {})
        try:
            batch = reader.read()
        finally:
            reader.close()
        return batch.micro_batches if batch else []


def describe(error: BaseException) -> str:
    """Format a loading error as text that can be sent to other processes."""
    if isinstance(error, TurretError):
        return str(error)
    return f"{type(error).__name__}: {error}\n\n{''.join(traceback.format_exception(error))}".rstrip()


def failed_batch(error: BaseException, tower: int) -> Batch:
    """A batch whose only micro-batch carries the error."""
    return Batch(1, [MicroBatch(tower, 0, 1, None, describe(error))])


def set_epoch(number: int, *owners: object) -> None:
    """Call `set_epoch(number)` once on each of the `owners` that has that method."""
    for owner in {id(owner): owner for owner in owners}.values():
        if callable(getattr(owner, "set_epoch", None)):
            owner.set_epoch(number)  # type: ignore[attr-defined]
