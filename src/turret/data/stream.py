"""Read an iterable so that another process can later go on from the same place."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from turret import seeding
from turret.checksums import checksum
from turret.data import self_sharding
from turret.data.loader_draws import LoaderDraws
from turret.data.source import DataShard, set_epoch
from turret.distributed.processes import loaders
from turret.errors import TurretError, logger, refusal
from turret.objects.fields import is_code
from turret.objects.walking import walk

END = object()
REPLAY_DIFFERS = refusal(
    "stream",
    "A stream was read again to go on from where it was, but gave other items this time, so examples of this pass "
    "would be repeated or left out. If it depends on the weights or on the outside world, give it a `state_dict` and "
    "a `load_state_dict`.",
)


def check_replay(reading: "Pass", shard: DataShard, begin: Callable[[], "Pass"], *, makes_stream: bool = False) -> None:
    """Raise if a replayed stream gave other items than before. If the stream is simply random, only warn.

    `begin` restarts the pass. With `makes_stream` it builds a new stream too, so even an iterator can be compared.
    """
    if not reading.differs or "stream" in shard.allow:
        return
    if (
        shard.exact
        or not (makes_stream or reading.can_begin_anew)
        or len({checksum(list(map(_checksum, begin().take(8)))) for _ in range(3)}) == 1
    ):
        raise TurretError(REPLAY_DIFFERS)
    reading.differs = False
    logger.warning(
        "A stream gives other items each time, as when it makes a generator without a seed, so the rest of this pass "
        "is a new draw, which may repeat examples. Have it draw from torch, NumPy or `random`, which Turret seeds."
    )


def has_state(iterable: Any) -> bool:
    return hasattr(type(iterable), "state_dict") and hasattr(type(iterable), "load_state_dict")


def _has_whole_state(iterable: Any) -> bool:
    """Whether the iterable's `state_dict` holds everything that its later items depend on."""
    if not (hasattr(iterable, "state_dict") and hasattr(iterable, "load_state_dict")):
        return False
    if isinstance(iterable, DataLoader) and not isinstance(iterable.dataset, IterableDataset):
        # torchdata's loader skips ahead in any sampler but its own, which then draws another order.
        sampler = getattr(iterable.batch_sampler, "sampler", iterable.sampler)
        is_known = type(sampler) is SequentialSampler or type(sampler).__module__.startswith("torchdata")
        return is_known and iterable.generator is None
    # The state of a shuffled Hugging Face stream leaves out the examples in its buffer.
    return not any(
        type(part.value).__name__ == "BufferShuffledExamplesIterable" for part in walk({0: iterable}, is_code)
    )


def _checksum(item: Any) -> int:
    """Return an item's checksum, including arrays inside any object, such as an example of the user's own class."""
    parts = (part.value for part in walk({0: [item]}, is_code))
    return checksum([item, *(part for part in parts if isinstance(part, torch.Tensor | np.ndarray))])


def moved_on(saved: dict[str, Any], items: int) -> dict[str, Any]:
    """Advance a result of `Pass.save` by `items` items, which a resume will read again and drop."""
    return saved | {name: saved[name] + items for name in ("taken", "behind") if name in saved}


class Stream:
    """An iterable, with the state that lasts from pass to pass."""

    def __init__(
        self,
        iterable: Any,
        adapted: Callable[[Any], AbstractContextManager[Any]] = nullcontext,
        *,
        is_for_all: bool = False,
    ) -> None:
        """Iterators are made within `adapted(iterable)`. A stream that `is_for_all` workers must not shard itself."""
        self.adapt = adapted
        self.measure: Callable[[Any], Any] | None = None  # gives the `lengths` in an item, for a resume to compare
        self.hiding_ranks = self_sharding.as_only_rank if is_for_all and self_sharding.ranks() > 1 else nullcontext
        self.iterable = iterable
        self.once = isinstance(iterable, Iterator)  # an iterator has one position, which all readers share
        self.stateful = _has_whole_state(iterable)
        self.draws = LoaderDraws(iterable if self.stateful else None)
        self.initial: Any = None  # its state before it was first read
        self.has_drawn: set[bool] = set()  # for each item so far, whether random numbers were drawn for it
        self.first: int | None = None  # the checksum of the first item of its first pass, once that has been read
        # For an iterator only:
        self.taken = 0  # items that readers have had, over all passes
        self.put_back: deque[Any] = deque()  # items that were only looked at
        self.running: Iterator[Any] | None = None

    @contextmanager
    def adapted(self) -> Iterator[None]:
        with self.adapt(self.iterable), self.draws.watched():
            yield

    def identity(self, item: Any) -> int:
        """Return the checksum by which a resume knows a pass's first item."""
        if self.measure:
            with suppress(Exception), seeding.preserved():  # cutting the batch reports any fault
                return checksum((_checksum(item), checksum(self.measure(item))))
        return _checksum(item)

    def state(self) -> Any:
        with self.hiding_ranks(), loaders.loading(), self.adapted():  # torchdata's loader makes its iterator here
            return copy.deepcopy(self.iterable.state_dict())


class Pass:
    """One pass over a stream. Before each item is drawn, the generators are seeded by its position.

    What `save` returns has the number of items `taken`, and may have a `state` of the stream from some items earlier,
    `behind`. Whatever the state does not cover is read again and dropped. Its `check` tells whether that went right.
    """

    def __init__(self, stream: Stream, key: int, number: int | None, skip: int, saved: dict[str, Any] | None) -> None:
        """Begin pass `number` after `skip` items. An evaluation has no number."""
        self._stream = stream
        self._key = key
        self._number = number
        self._saved = saved or {}
        self._at_start = skip == 0
        self._skip = self._saved.get("taken", stream.taken or skip) if stream.once else skip
        self._begun = False
        self._items: Iterator[Any] | None = None
        self._taken = 0
        self._before_take = self._skip
        self._known: tuple[int, Any] | None = None  # the latest state that was asked for, and after how many items
        self._latest: tuple[int, Any] | None = None  # the latest item, and its number from 1
        key_then, *check = self._saved.get("check", (None,))
        self._check = check if key_then == key else None  # the number and the checksum of an item that was seen before
        self.differs = False  # whether reading it again has turned out to give other items
        self._first = self._saved.get("first")  # the number of a pass, and the checksum of its first item

    @property
    def taken(self) -> int:
        return self._stream.taken if self._stream.once else self._taken

    @taken.setter
    def taken(self, count: int) -> None:
        self._taken = count
        if self._stream.once:
            self._stream.taken = count

    @property
    def can_begin_anew(self) -> bool:
        return not (self._stream.once or self._stream.stateful)

    @property
    def key(self) -> int:
        """A seed that belongs to the latest item."""
        return self._key + self.taken

    def anew(self) -> "Pass":
        return Pass(self._stream, self._key, self._number, 0, None)

    def take(self, count: int) -> list[Any]:
        """The next `count` items, or fewer at the end. If the stream raises, the next call tries them again."""
        self._before_take = max(self.taken, self._skip)
        items: list[Any] = []
        try:
            with self._stream.hiding_ranks(), loaders.loading():
                while len(items) < count and (item := self._draw() if self._begun else self._begin()) is not END:
                    items.append(item)
        except Exception:
            if self._stream.once:
                self.put_back(items)
            else:
                self._saved = self.save(unused=True)
                self._skip, self._taken, self._begun, self._items = self._before_take, 0, False, None
                self._at_start = self._skip == 0
                self._check = list(self._saved["check"][1:]) if self._latest else self._check
            raise
        return items

    def begins_with(self, first: int) -> bool:
        """Whether the first item has this checksum. The stream is left as it was, and this pass is then of no use."""
        stream = self._stream
        before = stream.state() if stream.stateful and not stream.once else None
        items = self.take(1)
        if stream.once:
            self.put_back(items)
        elif before is not None:
            stream.iterable.load_state_dict(before)
        return bool(items) and stream.identity(items[0]) == first

    def peek(self) -> tuple[int | None, Any]:
        """Return the first item's checksum and the iterator that gave it. As `begins_with`, it consumes nothing."""
        self.begins_with(0)
        return self._latest and _checksum(self._latest[1]), self._stream.iterable if self._stream.once else self._items

    def put_back(self, items: list[Any]) -> None:
        """Have an iterator give these items again."""
        self._stream.put_back.extendleft(reversed(items))
        self.taken -= sum(item is not END for item in items)

    def _begin(self) -> Any:
        stream, untouched = self._stream, self.taken == 0
        jumped = (stream.stateful or "state" in self._saved) and untouched and self._jump()
        self._begun = True
        ended = False
        while self.taken < self._skip:
            ended_before, ended = ended, self._draw() is END
            # Ignore one end if an iterator starts over, or if the loaded state was from the previous pass.
            if ended and (ended_before or not (stream.once or (jumped and self.taken == 0))):
                self.differs = True
                return END
        item = self._draw()
        if item is END and self._at_start and (jumped or (stream.once and untouched and self._skip)):
            item = self._draw()  # that was the end of the pass before
        return item

    def _jump(self) -> bool:
        """Load the best state that is known, if there is one."""
        stream, saved = self._stream, self._saved
        if "state" in saved:
            self._known = self._skip - saved.get("behind", 0), saved["state"]
        elif stream.initial is not None and not self._number and not stream.once:
            self._known = 0, stream.initial
        else:
            self._note_start()
            return False
        if stream.once:  # its `__iter__` may reset it, so that comes first
            stream.put_back.clear()
            stream.running = iter(stream.iterable)
        stream.iterable.load_state_dict(copy.deepcopy(self._known[1]))
        self.taken = self._known[0]
        return True

    def _note_start(self) -> None:
        if self._stream.once or not (self._at_start or self._number == 0):
            return
        if isinstance(self._stream.iterable, DataLoader):  # torchdata's loader starts its processes in `state_dict`
            self._prepare()
        try:
            self._known = 0, self._stream.state()
        except Exception:  # it may have no state until it is iterated
            return
        if not self._number:
            self._stream.initial = self._known[1]
        elif getattr(self._stream.iterable, "persistent_workers", False):  # they would keep their generators
            self._stream.iterable.load_state_dict(copy.deepcopy(self._known[1]))

    def _prepare(self) -> None:
        stream = self._stream
        if self._number is not None and not stream.once:
            set_epoch(self._number, stream.iterable, getattr(stream.iterable, "dataset", None))
        stream.draws.key = self._key
        seeding.seed_all(self._key - 1 - stream.taken)

    def _iterator(self) -> Iterator[Any]:
        stream = self._stream
        items = stream.running if stream.once else self._items
        if items is None:
            self._prepare()
            with stream.adapted():
                items = self._items = loaders.iterate(stream.iterable)
            stream.running = items if stream.once else None
        return items

    def _draw(self) -> Any:
        stream = self._stream
        if stream.put_back:
            item = stream.put_back.popleft()
        else:
            is_first, items = self._items is None, self._iterator()
            seeding.seed_all(self.key)
            with stream.draws.watched() if is_first else nullcontext():  # a generator starts its processes only now
                item = self._noting_draws(items) if stream.stateful and len(stream.has_drawn) < 2 else next(items, END)
            if item is END:
                self._items = stream.running = None
        if item is not END:
            self.taken += 1
            self._latest = self.taken, item
            if self.taken == 1 and self._number is not None:
                self._first = self._number, stream.identity(item)
            if self.taken == 1 and not self._number and stream.first is None:
                stream.first = _checksum(item)
            if self._check and self._check[0] == self.taken:
                self.differs, self._check = self.differs or _checksum(item) != self._check[1], None
        return item

    def _noting_draws(self, items: Iterator[Any]) -> Any:
        before = seeding.positions()
        item = next(items, END)
        if item is not END:
            self._stream.has_drawn.add(seeding.positions() != before)
        return item

    def check(self) -> dict[str, Any]:
        """Return the part of `save` that lets a replay check that it gives the same items."""
        return {"check": (self._key, self._latest[0], _checksum(self._latest[1]))} if self._latest else {}

    def save(self, unused: bool) -> dict[str, Any]:
        """Return the position of this pass; from before its last `take`, if those items are still `unused`."""
        if not self._begun:
            return self._saved
        taken = self._before_take if unused else self.taken
        # A stream that draws for some items only makes several at once, and after a jump would draw for them again.
        draws_ahead = len(self._stream.has_drawn) > 1 and not self._stream.once
        lacks_draws = (self._stream.draws.have_begun or draws_ahead) and self._items is not None
        if self._stream.stateful and not (unused or self._stream.put_back or lacks_draws):
            self._known = taken, self._stream.state()
        saved: dict[str, Any] = {"taken": taken, "first": self._first, **self.check()}
        if self._known is None or self._known[0] > taken:
            return saved
        return saved | {"state": self._known[1], "behind": taken - self._known[0]}
