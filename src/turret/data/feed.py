"""A worker's position in a source, across passes."""

from dataclasses import replace
from typing import Any

from turret.data.fields import dimensions_by_field
from turret.data.source import Batch, DataShard, Reader, Source
from turret.errors import TurretError, refusal

Position = dict[str, Any]
_SPOILT = refusal(
    "state",
    "The sampler reads from an iterator that it keeps from pass to pass, so it cannot draw the current pass again. "
    "Have its `__iter__` work out the order from the epoch that `set_epoch` gives.",
)


class Feed:
    """A batch is held from `peek` until `advance`, so a failed or stopped step uses nothing up."""

    def __init__(self, source: Source, position: Position | None = None) -> None:
        self.source = source
        self.passes: int = position["passes"] if position else 0  # the number of finished passes
        self.batches: int = position["batches"] if position else 0  # the number of batches used in this pass
        self._skipped = {self.passes: position.get("skipped", 0) if position else 0}  # examples, by pass
        self._streams: dict[int, Any] = position["streams"] if position else {}
        self._keyed_order = position is None or position.get("order") == "keyed"
        self._last = position.get("last") if position else None  # (ids, fingerprint), to detect a stateful dataset
        self._origin = position.get("origin") if position else None  # how a stream's first pass began
        self._from_start = bool(position and position.get("from start"))
        self._jump = True  # whether the streams still have to be put into the state above
        self._reader: Reader | None = None
        self._reader_pass = 0  # after `go_back`, it may be ahead of `passes`
        self._held: list[Batch] = []  # read, and not yet used
        self._last_used: tuple[Batch, int, int] | None = None  # with `passes` and `batches` from before it
        self._stale: Batch | None = None
        self._unused = False  # whether the reader's last batch still has to be trained on
        self.dry = False  # whether a pass has turned out empty

    def attach(self, shard: DataShard) -> None:
        """Set the shard, and so the group of workers, that reads from now on."""
        self._shard = shard = replace(shard, keyed_order=self._keyed_order)
        self.dry = False
        if self._reader:
            self._reader.move(shard, self._unused)
            self._held = []

    @property
    def examples_held(self) -> int:
        """The size of the batch that `peek` has given, if it is still held."""
        return self._held[0].size if self._held else 0

    @property
    def needs_pause(self) -> bool:
        """Whether the workers have to pause after the held batch. A stream's end shows only when the chief reads on."""
        return not self.source.foreseeable

    def peek(self) -> Batch | None:
        """The next batch, or None if this pass turns out to be over. Collective."""
        if not self._held:
            if self._reader is None:
                streams = self._streams if self._jump else {}
                shard = replace(self._shard, skipped=self._skipped.get(self.passes, 0))
                if self._from_start and self.source.on_chief and shard.group.index == 0:
                    self._from_start = False
                    self.source.read_passes(shard, self.passes)
                if self.source.pass_start.is_spoilt and "state" not in shard.allow:
                    raise TurretError(_SPOILT)
                self.source.pass_start.begin(self.source.drawer(shard))
                self._reader = self.source.open(shard, self.passes, self.batches, streams)
                self._reader_pass = self.passes
            batch = self._reader.read()
            self._unused = batch is not None
            if batch is None:
                self.dry = self.batches == 0 and not self._skipped.get(self.passes)
                self._end_pass()
                return None
            self._held.append(batch)
            if not self.source.dimensions and batch.micro_batches:
                self.source.dimensions = dimensions_by_field(batch.micro_batches[0].data)
        elif self._held[0] is self._stale and self._stale.reload:
            self._held[0] = self._stale.reload()
        return self._held[0]

    def next_batch(self) -> Batch | None:
        """The next batch, of the next pass if need be; None if the data has run dry. Collective."""
        return self.peek() or (None if self.dry else self.peek())

    def advance(self, *, for_now: bool = False) -> None:
        """Mark the held batch as used. With `for_now`, `go_back` may undo that, except for a stream."""
        batch, self._unused = self._held.pop(0), False
        self._last_used = (batch, self.passes, self.batches) if for_now else None
        self.batches += 1
        if batch.fingerprint is not None:
            self._last = batch.example_ids, batch.fingerprint
        if batch.last:
            self._end_pass()

    def go_back(self) -> None:
        """Undo `advance`."""
        assert self._last_used is not None
        batch, self.passes, self.batches = self._last_used
        self._held.insert(0, batch)

    def distrust(self) -> None:
        """The held batch may depend on weights that are about to change, so load it again when its turn comes."""
        self._stale = self._held[0] if self._held else None

    def _end_pass(self) -> None:
        if self._reader and self._reader_pass == self.passes:
            self._streams, self._jump = self._reader.state(False), False
            self._note_origin(self._streams)
            self.source.pass_start.finish()
            self.close()
        self.passes += not self.dry
        self.batches = 0

    def _note_origin(self, streams: dict[int, Any]) -> None:
        first = streams.get(0, {}).get("first")
        self._origin = self._origin or (first if first and first[0] == 0 else None)

    def position(self, *, with_streams: bool = True) -> Position:
        """Return the position to resume from. `streams` covers only this worker's; a resume without them replays."""
        streams = {} if not with_streams else self._reader.state(self._unused) if self._reader else self._streams
        order = "keyed" if self._keyed_order else "stored"
        from_start = self._from_start or self.source.pass_start.keeps_an_iterator()
        self._note_origin(streams)
        rest = {"skipped": self._skipped.get(self.passes), "last": self._last, "from start": from_start}
        rest["origin"] = self._origin
        position = {"passes": self.passes, "batches": self.batches, "streams": streams, "order": order}
        return position | {name: value for name, value in rest.items() if value}

    def position_since(self, earlier: Position | None) -> Position:
        """Return the position as the chief alone knows it. Other workers' streams will be replayed from `earlier`."""
        if self.source.on_chief:
            return self.position()
        position = self.position(with_streams=False)
        if self._reader:
            is_same_pass = earlier is not None and earlier["passes"] == self.passes and earlier["batches"] > 0
            known, since = (earlier["streams"], earlier["batches"]) if earlier and is_same_pass else ({}, 0)
            return position | {"streams": self._reader.state_after(known, self.batches - since)}
        return earlier if earlier and all(earlier[key] == position[key] for key in ("passes", "batches")) else position

    def reopen(self) -> None:
        """The data has been changed, so drop what has been drawn or loaded ahead. A stream has nothing ahead."""
        self._last = None
        if self.source.foreseeable:
            self.close()

    def close(self) -> None:
        """End the current pass. If it is unfinished, it can be drawn again."""
        reader, self._reader, self._held, self._unused = self._reader, None, [], False
        if reader:
            reader.close()
            self.source.pass_start.rewind()
