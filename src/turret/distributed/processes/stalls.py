"""Notice that the workers have stopped making progress, and name the one that holds up the rest."""

import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from turret.distributed.environment import seconds_from
from turret.distributed.group import WorkerGroup
from turret.distributed.processes.supervision import WorkerProcesses
from turret.errors import WorkerError, logger

_PACKAGE = Path(__file__).parents[2]
_WAKING_SECONDS = 60.0
_WAKE_SIGNAL = signal.SIGURG  # ignored by default, so a late one does no harm
# A thread waits for another worker if its innermost call, leaving out the primitives, is in one of these files.
_PRIMITIVES = ("/threading.py", "/queue.py", "/concurrent/futures/_base.py", "/multiprocessing/connection.py")
_WAITING_IN = {
    str(_PACKAGE / f"{name}.py")
    for name in (
        *(f"distributed/transport/{name}" for name in ("collectives", "mailbox", "messages")),
        *("distributed/group", "distributed/processes/liveness", "step/readback", "tower/scheduler"),
        *("strategies/asynchronous/executor", "strategies/asynchronous/server"),
    )
}
_WORKING_IN = tuple(str(_PACKAGE / folder) for folder in ("step", "strategies", "checks", "cuda_graphs"))


def seconds_until_warning() -> float:
    return seconds_from("TURRET_STALL_WARNING", 60)


@contextmanager
def warning_if_slow(message: str) -> Iterator[None]:
    """Log `message` if the block takes as long as a stall."""
    timer = threading.Timer(min(seconds_until_warning(), threading.TIMEOUT_MAX), logger.warning, [message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _is_waiting(stack: str) -> bool:
    files = (file for file in re.findall(r'^  File "(.*?)"', stack, re.MULTILINE) if not file.endswith(_PRIMITIVES))
    return next(files, "") in _WAITING_IN


def _stalled(stacks: list[str]) -> list[str]:
    """Return the stacks of a worker's training threads that wait for no other worker. The main stack comes last."""
    working = [stack for stack in stacks[:-1] if any(folder in stack for folder in _WORKING_IN)] + stacks[-1:]
    return [stack for stack in working if not _is_waiting(stack)]


class Watchdog:
    """Reports stalls, and ends long ones. It watches only while the group is busy, so not during callbacks.

    A chief that started its workers reports for them all. Under a launcher, each reports for itself.
    """

    def __init__(self, group: WorkerGroup, processes: WorkerProcesses | None) -> None:
        self._group = group
        self._processes = processes
        self._warning = seconds_from("TURRET_STALL_WARNING", 60)
        self._limit = seconds_from("TURRET_STALL_LIMIT", 1800)
        self._watched = threading.get_ident()
        self._done = threading.Event()
        on_main = threading.current_thread() is threading.main_thread()
        self._can_wake = bool(processes) and on_main and signal.getsignal(_WAKE_SIGNAL) == signal.SIG_DFL
        if self._can_wake:
            signal.signal(_WAKE_SIGNAL, self._wake)
        threading.Thread(target=self._watch, name="turret-watchdog", daemon=True).start()

    def close(self) -> None:
        self._done.set()
        if self._can_wake and threading.get_ident() == self._watched:
            signal.signal(_WAKE_SIGNAL, signal.SIG_DFL)

    def _wake(self, _number: int, _frame: object) -> None:
        if self._group.lost and self._group.busy:
            raise WorkerError("Worker 0 stalled.")

    def _watch(self) -> None:
        # Counting ticks, not reading a clock, ignores time that the whole job spent suspended.
        tick = min(1.0, self._warning / 4, self._limit / 4)
        beats, quiet, warned = -1, 0.0, False
        while not self._done.wait(tick):
            self._group.look_for_failure()
            if not self._group.busy or beats != self._group.beats:
                beats, quiet, warned = self._group.beats, 0.0, False
                continue
            quiet += tick
            if quiet >= self._limit:
                self._give_up(quiet)
                return
            if quiet >= self._warning and not warned:
                warned = True
                text = self._describe(quiet)
                if (text or self._group.index == 0) and beats == self._group.beats and not self._done.is_set():
                    text = text or self._waited(quiet)
                    logger.warning("%s\nStill waiting, for up to %g s (TURRET_STALL_LIMIT).", text, self._limit)

    def _give_up(self, quiet: float) -> None:
        stalled_here, found = bool(_stalled(self._own_stacks())), self._describe(quiet)
        text = f"{found or self._waited(quiet)}\nIf a step really takes this long, raise TURRET_STALL_LIMIT."
        if self._processes is None:
            if not found:
                time.sleep(5)  # let the stalled worker speak first
            logger.error("%s", text)
            if not stalled_here:
                self._group.abandon()
                if self._done.wait(_WAKING_SECONDS):  # it has raised, and the chief can still save
                    return
            os._exit(1)  # the launcher then ends or restarts the job
        self._processes.give_up(text)
        if stalled_here:
            logger.error("%s", text)  # the error itself waits for the chief, which may be out of reach
            if self._can_wake and not self._done.is_set():
                signal.pthread_kill(self._watched, _WAKE_SIGNAL)

    def _waited(self, quiet: float) -> str:
        why = "each waits for another" if self._processes else "a stalled one logs its own stack, unless it is stopped"
        return f"Worker {self._group.index} has waited {quiet:.0f} s for the other workers: {why}."

    def _own_stacks(self) -> list[str]:
        frames = sorted(sys._current_frames().items(), key=lambda item: item[0] == self._watched)
        return ["".join(reversed(traceback.format_stack(frame))) for _, frame in frames]

    def _describe(self, quiet: float) -> str:
        stacks = {self._group.index: self._own_stacks(), **(self._processes.stacks() if self._processes else {})}
        lines = []
        for index, threads in stacks.items():
            found = [f"Its stack, innermost call first:\n{stack.rstrip()}" for stack in _stalled(threads)]
            for text in found if threads else ["It does not answer: is it stopped?"]:
                lines.append(f"Worker {index} has stalled for {quiet:.0f} s. {text}")
        return "\n".join(lines)
