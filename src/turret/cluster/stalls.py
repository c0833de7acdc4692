"""Notice that the workers have stopped making progress, and name the one that holds up the rest."""

import os
import sys
import threading
import time
import traceback
from pathlib import Path

from turret.cluster.crew import Crew
from turret.cluster.team import Team
from turret.errors import TurretError, logger

_WAITING_IN = (str(Path(__file__).parent), os.path.join("multiprocessing", "connection.py"))


def _seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable, str(default))
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise TurretError(f"{variable} must be a positive number of seconds, or inf, but it is {text!r}.")


def _is_waiting(stack: str) -> bool:
    """Whether a stack, innermost call first, is waiting for another worker."""
    innermost = next((line for line in stack.splitlines() if "File " in line), "")
    return any(place in innermost for place in _WAITING_IN)


class Watchdog:
    """Watches while the team is busy, which it is not during callbacks.

    The chief of a crew speaks for all its workers. Under a launcher, each speaks for itself.
    """

    def __init__(self, team: Team, crew: Crew | None) -> None:
        self._team = team
        self._crew = crew
        self._warning = _seconds("TURRET_STALL_WARNING", 60)
        self._limit = _seconds("TURRET_STALL_LIMIT", 1800)
        self._watched = threading.get_ident()
        self._done = threading.Event()
        if team.size > 1:
            threading.Thread(target=self._watch, name="turret-watchdog", daemon=True).start()

    def close(self) -> None:
        self._done.set()

    def _watch(self) -> None:
        # Counting ticks, not reading a clock, ignores time that the whole job spent suspended.
        tick = min(1.0, self._warning / 4, self._limit / 4)
        beats, quiet, warned = -1, 0.0, False
        while not self._done.wait(tick):
            if not self._team.busy or beats != self._team.beats:
                beats, quiet, warned = self._team.beats, 0.0, False
                continue
            quiet += tick
            if quiet >= self._limit:
                self._give_up(self._describe(quiet))
                return
            if quiet >= self._warning and not warned:
                warned = True
                if text := self._describe(quiet):
                    logger.warning("%s\nStill waiting, for up to %g s (TURRET_STALL_LIMIT).", text, self._limit)

    def _give_up(self, text: str) -> None:
        advice = "\nIf a step really takes this long, raise TURRET_STALL_LIMIT."
        if self._crew:
            logger.error("%s%s", text, advice)  # the error below waits for the chief, which may be the cause
            self._crew.give_up((text or "The workers stalled, each waiting for another.") + advice)
            return
        if not text:
            time.sleep(5)  # let the stalled worker speak first
        logger.error("%s%s", text or f"Worker {self._team.index} gave up waiting for the others.", advice)
        os._exit(1)  # the launcher then ends or restarts the job

    def _describe(self, quiet: float) -> str:
        frames = traceback.format_stack(sys._current_frames().get(self._watched))
        stacks = {self._team.index: "".join(reversed(frames))}
        if self._crew:
            for index, dump in self._crew.stacks().items():
                stacks[index] = dump.strip().split("\n\n")[-1].partition("\n")[2]  # the main thread is last
        return "\n".join(
            f"Worker {index} has stalled for {quiet:.0f} s. "
            + (f"Its stack, innermost call first:\n{stack}" if stack else "It does not answer: is it stopped?")
            for index, stack in stacks.items()
            if not _is_waiting(stack)
        )
