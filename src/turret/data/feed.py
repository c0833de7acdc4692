"""A worker's position in a source, across passes."""

from typing import Any

from turret.data.source import Batch, DataShard, Reader, Source

Position = dict[str, Any]


class Feed:
    """A batch is held from `peek` until `advance`, so a failed or stopped step uses nothing up."""

    def __init__(self, source: Source, position: Position | None = None) -> None:
        self.source = source
        self.passes: int = position["passes"] if position else 0  # finished
        self.batches: int = position["batches"] if position else 0  # used, of this pass
        self._streams: dict[int, Any] = position["streams"] if position else {}
        self._jump = True  # whether the streams still have to be put into the state above
        self._reader: Reader | None = None
        self._held: Batch | None = None
        self._unused = False  # whether the reader's last batch still has to be trained on
        self.dry = False  # whether a pass has turned out empty

    def attach(self, shard: DataShard) -> None:
        """Say who reads from now on."""
        self._shard = shard
        self.dry = False
        if self._reader:
            self._reader.move(shard, self._unused)
            self._held = None

    def peek(self) -> Batch | None:
        """The next batch, or None if this pass turns out to be over. Collective."""
        if self._reader is None:
            self._reader = self.source.open(self._shard, self.passes, self.batches, self._streams if self._jump else {})
        if self._held is None:
            self._held = self._reader.read()
            self._unused = self._held is not None
            if self._held is None:
                self.dry = self.batches == 0
                self._end_pass()
        return self._held

    def next_batch(self) -> Batch | None:
        """The next batch, of the next pass if need be; None if the data has run dry. Collective."""
        return self._held or self.peek() or (None if self.dry else self.peek())

    def advance(self) -> None:
        """The held batch has been used."""
        assert self._held is not None
        last, self._held, self._unused = self._held.last, None, False
        self.batches += 1
        if last:
            self._end_pass()

    def _end_pass(self) -> None:
        assert self._reader is not None
        self._streams, self._jump = self._reader.state(False), False
        self.close()
        self.passes += not self.dry
        self.batches = 0

    def position(self) -> Position:
        """Where to go on from. `streams` covers this worker's only."""
        streams = self._reader.state(self._unused) if self._reader else self._streams
        return {"passes": self.passes, "batches": self.batches, "streams": streams}

    def close(self) -> None:
        """End the pass in hand."""
        reader, self._reader, self._held, self._unused = self._reader, None, None, False
        if reader:
            reader.close()
