"""Read an iterable so that another process can later go on from the same place."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from turret import seeding
from turret.data.source import set_epoch

END = object()


class Stream:
    """An iterable, and what outlasts its passes."""

    def __init__(self, iterable: Any) -> None:
        self.iterable = iterable
        self.once = isinstance(iterable, Iterator)  # a generator has one pass, which all readers share
        self.stateful = hasattr(iterable, "state_dict") and hasattr(iterable, "load_state_dict")
        self.taken = 0  # items of a one-pass stream that readers have had
        self.put_back: deque[Any] = deque()  # items that were only looked at


class Pass:
    """One pass over a stream. Before each item is drawn, the generators are seeded by its position."""

    def __init__(self, stream: Stream, key: int, number: int, skip: int, saved: dict[str, Any] | None) -> None:
        """Begin pass `number` after `skip` items, with the help of what `save` returned, if anything."""
        self._stream = stream
        self._key = key
        self._number = number
        self._saved = saved or {}
        self._skip = self._saved.get("taken", stream.taken or skip) if stream.once else skip
        self._items: Iterator[Any] | None = None
        self._taken = 0
        self._before_take = self._skip

    @property
    def taken(self) -> int:
        return self._stream.taken if self._stream.once else self._taken

    @taken.setter
    def taken(self, count: int) -> None:
        self._taken = count
        if self._stream.once:
            self._stream.taken = count

    def take(self, count: int) -> list[Any]:
        """The next `count` items, or fewer at the end."""
        self._before_take = max(self.taken, self._skip)
        items: list[Any] = []
        while len(items) < count and (item := self._begin() if self._items is None else self._draw()) is not END:
            items.append(item)
        return items

    def _begin(self) -> Any:
        stream = self._stream
        jumps = stream.stateful and "state" in self._saved and self.taken == 0
        if jumps:
            stream.iterable.load_state_dict(self._saved["state"])
            stream.put_back.clear()
            self.taken = self._skip
        self._restart()
        while self.taken < self._skip and self._draw() is not END:
            pass
        item = self._draw()
        if item is END and jumps and self._skip == 0 and not stream.once:  # the state was a pass's end
            self._restart()
            item = self._draw()
        return item

    def _restart(self) -> None:
        iterable = self._stream.iterable
        if not self._stream.once:
            set_epoch(self._number, iterable, getattr(iterable, "dataset", None))
        seeding.seed_all(self._key - 1)
        self._items = iter(iterable)

    def _draw(self) -> Any:
        assert self._items is not None
        seeding.seed_all(self._key + self.taken)
        item = self._stream.put_back.popleft() if self._stream.put_back else next(self._items, END)
        if item is not END:
            self.taken += 1
        return item

    def save(self, unused: bool) -> dict[str, Any]:
        """Where this pass stands; before its last `take`, if those items are still `unused`."""
        if self._items is None:
            return self._saved
        if unused:  # the stream's own state has moved past them, so a resume must replay
            return {"taken": self._before_take}
        if self._stream.stateful and not self._stream.put_back:
            return {"taken": self.taken, "state": self._stream.iterable.state_dict()}
        return {"taken": self.taken}
