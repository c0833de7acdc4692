"""Notice that a worker on this host has died or left, which shared memory alone does not show."""

import fcntl
import os
import time
import weakref

from turret.distributed.transport.memory import Segment

_POLL_SECONDS = 0.1


class Liveness:
    """Each worker locks one byte of a file. The system frees a lock when its process dies, and forks inherit none."""

    def __init__(self, path: str, index: int, size: int, segment: Segment | None) -> None:
        """The worker that made the file gives its `segment`, since closing that would free the lock."""
        self._segment = segment
        self._fd = os.open(path, os.O_RDWR)
        self.leave = weakref.finalize(self, os.close, self._fd)
        self._peers = [worker for worker in range(size) if worker != index]
        self._next_look = 0.0
        fcntl.lockf(self._fd, fcntl.LOCK_EX, 1, index)

    def absent(self) -> list[int]:
        """Return the workers that have died or left. Within `_POLL_SECONDS` of the last check, return none."""
        if time.monotonic() < self._next_look:
            return []
        self._next_look = time.monotonic() + _POLL_SECONDS
        return [worker for worker in self._peers if self._is_free(worker)]

    def await_all_gone(self, seconds: float) -> bool:
        """Wait up to `seconds` for all other workers to die or leave, and return whether they have."""
        deadline = time.monotonic() + seconds
        while not all(map(self._is_free, self._peers)):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.002)
        return True

    def _is_free(self, worker: int) -> bool:
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, worker)
        except OSError:
            return False
        return True
