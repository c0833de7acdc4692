"""Trainers on several threads of one process take turns, since they share its generators and torch's settings."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from turret.distributed.processes.stalls import seconds_until_warning, warning_if_slow
from turret.errors import TurretError, refusal

_turn = threading.RLock()
_holders: list[int] = []  # the thread that has the turn, once for each of its nested calls


def _wait_of_holder() -> Any:
    """The frame in which the thread that has the turn waits for some other thread, if it does."""
    frame = next((sys._current_frames().get(ident) for ident in _holders[:1]), None)
    return frame if frame and frame.f_globals.get("__name__") == "threading" else None


@contextmanager
def taking_turns(method: str) -> Iterator[None]:
    """Hold the turn during a public method. Raise if its holder waits as long as a stall: that may be a deadlock."""
    problem = (
        f"`{method}` is waiting for a trainer on another thread, since they share this process's random generators."
    )
    if not _turn.acquire(blocking=False):
        wait, since = None, time.monotonic()
        with warning_if_slow(f"{problem} To train side by side, give each a process."):
            while not _turn.acquire(timeout=0.1):
                if (now := _wait_of_holder()) is not wait or now is None:
                    wait, since = now, time.monotonic()
                elif time.monotonic() - since > seconds_until_warning():
                    raise TurretError(refusal("threads", f"{problem} That one is waiting too. Give each a process."))
    _holders.append(threading.get_ident())
    try:
        yield
    finally:
        _holders.pop()
        _turn.release()


def _after_fork() -> None:
    global _turn
    if _holders[:1] != [threading.get_ident()]:  # the thread that had the turn does not exist here
        _turn = threading.RLock()
        _holders.clear()


os.register_at_fork(after_in_child=_after_fork)
