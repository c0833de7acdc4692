"""Call a function that may hang, where it can be given up: in a process of its own, or else in a thread."""

import logging
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from turret.credentials import scrub_record
from turret.distributed.processes.lifeline import die_with

# Takes a request, and a function to call at each sign of progress. Returns failures as values, and never returns None.
Work = Callable[[Any, Callable[[], None]], Any]

_START_SECONDS = 300.0
_TICK_SECONDS = 0.1
_MAIN = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import serve; serve(*map(int, sys.argv[1:3]))"


def _start(descriptor: int) -> subprocess.Popen[bytes]:
    """Start the helper from a thread that lives as long as it does: the kernel ends it when that thread ends."""
    command = [sys.executable, "-c", _MAIN, str(descriptor), str(os.getpid()), *map(str, sys.path)]
    started: Future[subprocess.Popen[bytes]] = Future()

    def keep() -> None:
        try:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[descriptor], start_new_session=True)
        except Exception as error:
            started.set_exception(error)
        else:
            started.set_result(process)
            process.wait()

    threading.Thread(target=keep, name="turret-keeper", daemon=True).start()
    return started.result()


class HelperProcess:
    """Runs `work` in another process, where it cannot affect the caller's threads, signals or random generators."""

    def __init__(self, work: Work) -> None:
        self._work: Work | None = work
        own, other = socket.socketpair()
        with own, other:
            own.setblocking(True)  # whatever `socket.setdefaulttimeout` says
            other.setblocking(True)
            self._process = _start(other.fileno())
            self._connection = Connection(own.detach())

    def call(self, request: Any, patience: float) -> Any:
        """Return the answer. Raise OSError if the process ends, or shows no progress for `patience` seconds."""
        try:
            if work := self._work:
                self._work = None
                self._connection.send(work)
                self._receive(_START_SECONDS)
            self._connection.send(request)
            while (answer := self._receive(patience)) is None:
                pass
        except (EOFError, ConnectionError):
            raise OSError("the process of its client has ended") from None
        return answer

    def _receive(self, patience: float) -> Any:
        if not self._connection.poll(min(patience, 1e6)):
            raise TimeoutError(f"no answer for {patience:g} s")
        return self._connection.recv()

    def close(self) -> None:
        """Kill the process. Any thread may do this, to end a call that is in progress."""
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # as on a mount that does not answer
            self._process.wait(1)

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None


class HelperThread:
    """Runs `work` in a thread, if it needs this process's memory. A call that is given up may still finish."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def call(self, request: Any, patience: float) -> Any:
        def work() -> None:
            self._answers.put(self._work(request, lambda: self._answers.put(None)))

        threading.Thread(target=work, name="turret-helper", daemon=True).start()
        try:
            while (answer := self._answers.get(timeout=min(patience, 1e6))) is None:
                pass
        except queue.Empty:
            raise TimeoutError(f"no answer for {patience:g} s") from None
        if answer is self:
            raise OSError("the call was given up")
        return answer

    def close(self) -> None:
        self._answers.put(self)


def _scrubbed_record(*arguments: Any, **options: Any) -> logging.LogRecord:
    """Make a log record without credentials, since a client may log the address that it was given."""
    record = logging.LogRecord(*arguments, **options)
    with suppress(TypeError, ValueError):  # a faulty format, which logging reports by itself
        scrub_record(record)
    return record


def serve(descriptor: int, parent: int) -> None:
    """Run the main loop of a HelperProcess: receive the work function, then answer one request after another."""
    for number in (signal.SIGINT, signal.SIGTERM):  # a scheduler signals every process, before the last save
        signal.signal(number, signal.SIG_IGN)
    die_with(parent)
    logging.setLogRecordFactory(_scrubbed_record)
    connection, sending, ticked = Connection(descriptor), threading.Lock(), 0.0

    def send(message: Any) -> None:
        with sending:
            connection.send(message)

    def tick() -> None:
        nonlocal ticked
        if time.monotonic() - ticked > _TICK_SECONDS:
            ticked = time.monotonic()
            send(None)

    with suppress(EOFError, ConnectionError):
        work = connection.recv()
        send(None)
        while True:
            send(work(connection.recv(), tick))
    os._exit(0)  # a client's own threads could keep the process alive
