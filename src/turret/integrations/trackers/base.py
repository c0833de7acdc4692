"""The protocol of a tracked run, and the names under which its values are kept."""

import math
import sys
import zlib
from collections.abc import Callable
from itertools import count
from typing import Literal, NamedTuple, Protocol

from turret.errors import TurretError

Rows = dict[int, dict[str, float]]  # by step
Outcome = Literal["finished", "stopped", "failed"]


class UnusedArgumentError(TurretError):
    """The script has started a run of its own, which does not fit the callback's arguments."""


class Opened(NamedTuple):
    run_id: str
    step: int  # the last step that the run has, at least in part. It has all earlier ones.
    prefix: str  # of this trainer's names


class TrackedRun(Protocol):
    """A method raises a TurretError if the tracker refuses, and anything else if it is down.

    After either, `open` is called again before the next attempt.
    """

    def open(self) -> Opened:
        """Find or make the run, give it the settings, and ask it what it has."""

    def send(self, rows: Rows) -> None:
        """Add those values that the run does not have, or that a lost attempt has left with another value."""

    def close(self, outcome: Outcome) -> None:
        """End the run, unless it is the user's."""

    def abandon(self) -> None:
        """Let go without waiting. Another thread may be inside one of the other methods."""


def free_prefix(is_free: Callable[[str], bool]) -> str:
    """Return the first free prefix for names. In a user's run, other trainers may have logged the same names."""
    return next(filter(is_free, (f"trainer {number}/" if number > 1 else "" for number in count(1))))


def is_same(held: float | None, value: float) -> bool:
    """Whether a tracker holds `value`. A database keeps infinity as the largest float."""
    if held is None:
        return False
    most = sys.float_info.max
    return math.isnan(held) if math.isnan(value) else held in (value, max(-most, min(value, most)))


def respelled(name: str, allowed: str) -> str:
    """Return `allowed`, the tracker's spelling of `name`, with a checksum to keep it unique if the two differ."""
    return name if allowed == name else f"{allowed} {zlib.crc32(name.encode(errors='surrogatepass')):08x}"
