"""Send rows to a tracked run from a thread, so that training never waits for the tracker."""

import threading
import time
from collections import deque
from collections.abc import Callable

from turret.checkpoint.places import Url
from turret.credentials import scrubbed
from turret.errors import logger
from turret.integrations.trackers.base import Opened, Outcome, Rows, TrackedRun
from turret.text import printable

_VALUES = 1000  # in one piece
_FIRST_DELAY, _LONGEST_DELAY = 0.25, 15.0  # seconds between attempts


class Delivery:
    """Queues rows, and sends them from a thread. After a failure it asks the run what it has, and tries again."""

    def __init__(self, run: TrackedRun, title: str, address: str = "") -> None:
        """The credentials in the tracker's `address` are kept out of messages."""
        self._run, self._title, self._address = run, title, Url(address)
        self.opened: Opened | None = None  # as it was first found
        self.error: Exception | None = None  # of the latest attempt
        self.sent = 0  # the last step that is known to have arrived
        self._pieces: deque[Rows | Outcome] = deque()
        self._changed = threading.Condition()
        self._moved = time.monotonic()
        self._delay = _FIRST_DELAY
        self._is_over = self._is_waited_for = self._has_warned = False
        threading.Thread(target=self._work, name="turret-tracker", daemon=True).start()

    @property
    def is_idle(self) -> bool:
        return self.opened is not None and not self._pieces

    def add(self, rows: Rows) -> None:
        pieces: list[Rows] = []
        size = _VALUES
        for step, metrics in rows.items():
            if size + len(metrics) > _VALUES or not pieces:
                pieces.append({})
                size = 0
            pieces[-1][step], size = metrics, size + len(metrics)
        with self._changed:
            self._pieces += pieces
            self._moved = time.monotonic()
            self._changed.notify_all()

    def close(self, outcome: Outcome) -> None:
        with self._changed:
            self._pieces.append(outcome)
            self._changed.notify_all()

    def abandon(self) -> None:
        with self._changed:
            self._is_over = True
            self._changed.notify_all()
        self._run.abandon()

    def wait(self, until: Callable[[], object], patience: float, deadline: float = float("inf")) -> bool:
        """Wait for `until()`. Return False once nothing has arrived for `patience` seconds, or at the `deadline`."""
        with self._changed:
            began, self._is_waited_for = time.monotonic(), True
            self._changed.notify_all()  # which cuts a delay short
            try:
                while not until():
                    left = min(max(began, self._moved) + patience, deadline) - time.monotonic()
                    if left <= 0:
                        return False
                    self._changed.wait(min(left, 1.0))
                return True
            finally:
                self._is_waited_for = False

    def warn_if_down(self, patience: float) -> None:
        """Warn if the tracker is failing or silent, once per outage."""
        error = self.error
        if not self._has_warned and not self.is_idle and (error or time.monotonic() - self._moved > patience):
            self._has_warned = True
            logger.warning(
                "%s takes no metrics: %s\nTraining goes on, and they are sent once it does.", self._title, self.trouble
            )

    @property
    def trouble(self) -> str:
        error = self.error
        if error is None:
            return "It does not answer."
        return printable(scrubbed(self._address.scrubbed(str(error)))[:600] or type(error).__name__)

    def _work(self) -> None:
        is_open = False
        while True:
            with self._changed:
                while is_open and not self._pieces and not self._is_over:
                    self._changed.wait()
                if self._is_over:
                    self._run.abandon()  # an attempt may have begun just as it was abandoned
                    return
                piece = self._pieces[0] if self._pieces else None
            try:
                opened = None if is_open else self._run.open()
                is_open = True
                if isinstance(piece, str):
                    self._run.close(piece)
                elif piece:
                    self._run.send(piece)
            except Exception as error:
                is_open = False
                self._back_off(error)
                continue
            self._note(opened, piece)
            if isinstance(piece, str):
                return

    def _note(self, opened: Opened | None, piece: Rows | Outcome | None) -> None:
        with self._changed:
            if self._has_warned:
                logger.warning("%s takes metrics again, and gets those that it has missed.", self._title)
            self.opened = self.opened or opened
            self.sent = max([self.sent, opened.step if opened else 0, *(piece if isinstance(piece, dict) else ())])
            if piece:
                self._pieces.popleft()
            self.error, self._has_warned, self._delay, self._moved = None, False, _FIRST_DELAY, time.monotonic()
            self._changed.notify_all()

    def _back_off(self, error: Exception) -> None:
        with self._changed:
            self.error = error
            self._changed.notify_all()
            if not self._is_over:
                self._changed.wait(min(self._delay, 1.0) if self._is_waited_for else self._delay)
            self._delay = min(2 * self._delay, _LONGEST_DELAY)
