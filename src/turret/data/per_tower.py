"""A stream of batches for each tower, read by the worker that runs it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from turret import seeding
from turret.data.fields import ready_made
from turret.data.source import Batch, DataShard, MicroBatch, Reader, Source, describe
from turret.data.stream import Pass, Stream, check_replay, moved_on
from turret.distributed.processes import loaders
from turret.errors import TurretError


@dataclass(frozen=True)
class PerTower:
    """Data that is sharded already: `streams(tower, towers)` gives that tower's iterable of batches.

    It is called again for each pass. A stream that has ended weighs 0 until all have ended.
    """

    streams: Callable[[int, int], Iterable[Any]]

    def __post_init__(self) -> None:
        if not callable(self.streams):
            raise TurretError(f"PerTower takes a function (tower, towers) -> iterable, not {self.streams!r}.")


class PerTowerSource(Source):
    foreseeable = False
    depends_on_towers = True

    def __init__(self, data: PerTower, batch_size: int | None) -> None:
        if batch_size is not None:
            raise TurretError("Leave out `batch_size`: each stream of a PerTower yields its tower's whole slice.")
        self.streams = self.given = data.streams

    def open(self, shard: DataShard, number: int, start: int, state: dict[int, Any]) -> Reader:
        return _PerTowerReader(self, shard, number, start, state if start else {})

    def begin(self, shard: DataShard, number: int, tower: int, start: int, saved: dict[str, Any] | None) -> Pass:
        key = seeding.base(shard.seed, "per tower", shard.label, number, tower)
        seeding.seed_all(key - 2)
        return Pass(Stream(self.streams(tower, shard.towers)), key, number if shard.training else None, start, saved)

    def is_same_stream(self, shard: DataShard, state: dict[int, Any]) -> bool:
        tower, first = next(((tower, own["first"]) for tower, own in state.items() if own.get("first")), (0, None))
        return not first or self.begin(shard, first[0], tower, 0, None).begins_with(first[1])


class _PerTowerReader(Reader):
    def __init__(
        self, source: PerTowerSource, shard: DataShard, number: int, start: int, saved: dict[int, Any]
    ) -> None:
        self._source = source
        self.shard = shard
        self._number = number
        self._start = start
        self._saved = saved
        self._passes: dict[int, Pass] = {}
        self._ended = {tower for tower, state in saved.items() if state.get("ended")}
        self._habits: dict[str, bool] = {}

    def _next(self, tower: int) -> MicroBatch | None:
        try:
            if tower not in self._passes:
                self._passes[tower] = self._source.begin(
                    self.shard, self._number, tower, self._start, self._saved.get(tower)
                )
            items = loaders.replacing_dead(partial(self._passes[tower].take, 1), self.shard.replaces_loaders)
            reading = self._passes.pop(tower)  # if the check raises, no later save must record its position
            begin = partial(self._source.begin, self.shard, self._number, tower, 0, None)
            check_replay(reading, self.shard, begin, makes_stream=True)
            self._passes[tower] = reading
            for item in items:
                fields = ready_made(item, self._habits, needs_size=self.shard.towers > 1 or not self.shard.training)
                return MicroBatch(tower, 0, fields.size, fields.cut(0, fields.size))
        except Exception as error:
            return MicroBatch(tower, 0, 1, None, describe(error))
        self._ended.add(tower)
        return None

    def read(self) -> Batch | None:
        micro_batches = [
            micro_batch for tower in self.shard.mine if tower not in self._ended and (micro_batch := self._next(tower))
        ]
        told = self.shard.group.exchange(
            [(micro_batch.tower - self.shard.mine.start, micro_batch.size) for micro_batch in micro_batches]
        )
        shares = zip(self.shard.shares, told, strict=True)
        sizes = {share.start + at: size for share, own in shares for at, size in own}
        self._ended |= set(range(self.shard.towers)) - sizes.keys()
        if not sizes:
            return None
        placed = [
            micro_batch._replace(offset=sum(size for tower, size in sizes.items() if tower < micro_batch.tower))
            for micro_batch in micro_batches
            if micro_batch.size
        ]
        return Batch(sum(sizes.values()), placed, first=min((t for t in sizes if sizes[t]), default=0))

    def state_after(self, earlier: dict[int, Any], batches: int) -> dict[int, Any]:
        states = {tower: moved_on(state, batches) for tower, state in earlier.items()}
        states |= {tower: states.get(tower, {}) | reading.check() for tower, reading in self._passes.items()}
        return states | {tower: {"ended": True} for tower in self._ended}

    def state(self, unused: bool) -> dict[int, Any]:
        states = {tower: self._saved[tower] for tower in self.shard.mine if tower in self._saved}
        states |= {tower: reading.save(unused) for tower, reading in self._passes.items()}
        return states | {tower: {"ended": True} for tower in self._ended if tower in self.shard.mine}
