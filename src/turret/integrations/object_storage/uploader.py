"""The thread that uploads in the background."""

import threading
import time
from collections.abc import Callable

from turret.checkpoint import files
from turret.errors import logger
from turret.integrations.object_storage.mirror import Mirror

ROUND_SECONDS = 30.0
_SLOW_SECONDS = 30.0
_REST_FACTOR, _LONGEST_REST_SECONDS = 10, 600.0


class Uploader:
    """Uploads after each save, and now and then for the log. It stops at its first failure."""

    def __init__(self, mirror: Mirror, on_failure: Callable[[Exception], None]) -> None:
        self.turn = threading.Lock()  # held by whoever uses the mirror
        self._mirror, self._on_failure = mirror, on_failure
        self._changed = threading.Condition()
        self._asked = self._done = 0
        self._ended = False
        self._rest = 0.0  # seconds; a long log is uploaded in full each time, and so less often
        self._thread = threading.Thread(target=self._run, name="turret-uploader", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            while self._round():
                pass
        except Exception as error:
            if not self._ended:
                self._on_failure(error)
        finally:
            self.stop()

    def _round(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._ended or self._asked > self._done, max(ROUND_SECONDS, self._rest))
            asked, is_routine = self._asked, self._asked == self._done
        is_behind, began = True, time.monotonic()
        while is_behind and not self._ended:
            with self.turn, files.writing(self._mirror.staging.run):
                is_behind = self._mirror.push()
        if is_routine:
            self._rest = min(_REST_FACTOR * (time.monotonic() - began), _LONGEST_REST_SECONDS)
        with self._changed:
            self._done = self._done if is_behind else asked
            self._changed.notify_all()
        return not self._ended

    def wake(self) -> None:
        with self._changed:
            self._asked += 1
            self._changed.notify_all()

    def catch_up(self, name: str) -> bool:
        """Wait until all that is on the disk now is uploaded, or until that has failed. Returns whether it is."""
        self.wake()
        slow: float | None = time.monotonic() + _SLOW_SECONDS
        with self._changed:
            while not self._changed.wait_for(lambda: self._ended or self._done == self._asked, 1.0):
                if slow and time.monotonic() > slow:
                    slow = None
                    logger.warning("Waiting for the uploads to %s.", name)
            return self._done == self._asked

    def stop(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def join(self) -> None:
        self._thread.join()
