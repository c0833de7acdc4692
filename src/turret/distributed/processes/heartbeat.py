"""Under a launcher, notice a dead rank while this one waits for its GPU, which NCCL would keep waiting for ever."""

import threading

from turret.distributed.group import WorkerGroup
from turret.distributed.transport.collectives import PeerLostError
from turret.distributed.transport.messages import GlooTransport

_BEAT_SECONDS = 0.25
_ENDING_SECONDS = 10.0


class Heartbeat:
    """Pings the other ranks. All make and close one at the same point. Only a broken link counts, not a delay."""

    def __init__(self, group: WorkerGroup) -> None:
        assert isinstance(group.transport, GlooTransport)
        self._group, self._transport = group, group.transport
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="turret-heartbeat", daemon=True)
        self._thread.start()

    def _beat(self) -> None:
        is_chief = self._group.index == 0
        try:
            while not self._transport.beat(is_chief and self._closing.wait(_BEAT_SECONDS)):
                pass
        except PeerLostError:
            self._group.abandon()

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_ENDING_SECONDS)
