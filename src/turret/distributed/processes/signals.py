"""Turn SIGINT, SIGTERM and SIGHUP into a request to stop after this step."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.utils.data import get_worker_info

from turret.errors import logger

# A scheduler signals every process, and torchrun or `timeout` passes the same signal on: that is still one.
_ECHO_SECONDS = 0.5


def exception_for(number: int) -> BaseException:
    """Return the exception that `fit` raises once it has stopped for this signal."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def deferred(notify: Callable[[int], None]) -> Iterator[None]:
    """Pass the first signal to `notify`, and raise at the second. Only the main thread can do this."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    first: float | None = None
    owner = os.getpid()

    def handle(number: int, _frame: object) -> None:
        nonlocal first
        if os.getpid() != owner:  # a fork inherited this handler
            if number != signal.SIGTERM and get_worker_info():  # the current step may still need this loader
                return
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
        if first is not None:
            if time.monotonic() - first < _ECHO_SECONDS or number == signal.SIGHUP:  # nobody is there to insist
                return
            raise exception_for(number)
        first = time.monotonic()
        notify(number)
        try:
            if sys.stderr is not None and sys.stderr.isatty():  # the line holds a ^C, and perhaps the progress bar
                print(file=sys.stderr)
            logger.warning("%s: stopping after this step. Repeat it to stop at once.", signal.Signals(number).name)
        except (RuntimeError, OSError):  # the signal came in the middle of a write to the stream, or that has gone
            return

    hangs_up = signal.getsignal(signal.SIGHUP) == signal.SIG_DFL  # `nohup` ignores it, and a server may reload on it
    before = {
        number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * hangs_up)
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
