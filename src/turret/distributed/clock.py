"""Where a worker's time goes.

A GPU's host runs ahead, and to wait for the GPU at each mark would slow the step that is being timed. So marks are then
events in the GPU's stream. Work of the host counts only as far as the GPU has had to wait for it.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import torch

PHASES = ("data", "forward", "backward", "waiting", "exchange", "optimizer", "callbacks")


class Clock:
    """Seconds spent in each phase. It costs one attribute read per mark until it is started."""

    def __init__(self, device: torch.device) -> None:
        self.seconds: dict[str, float] | None = None
        self._device = device
        self._last = 0.0
        self._marks: deque[tuple[str, torch.cuda.Event]] = deque()  # the first mark has been counted already

    def start(self) -> None:
        """Count from zero."""
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._last = perf_counter()
        self._marks = deque([("", self._event())] if self._device.type == "cuda" else ())

    def read(self) -> dict[str, float]:
        """Return the seconds spent in each phase, up to the latest mark."""
        if self.seconds is not None and self._marks:
            self._marks[-1][1].synchronize()
            self._count_passed(self.seconds)
        return self.seconds or {}

    def stop(self) -> None:
        self.seconds = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Ignore marks in this block. Its time is charged to the first mark after it."""
        seconds, self.seconds = self.seconds, None
        try:
            yield
        finally:
            self.seconds = seconds

    def mark(self, phase: str) -> None:
        """Charge the time since the last mark to `phase`."""
        if self.seconds is None:
            return
        if self._marks:
            self._marks.append((phase, self._event()))
            self._count_passed(self.seconds)
        else:
            now = perf_counter()
            self.seconds[phase] += now - self._last
            self._last = now

    def _event(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _count_passed(self, seconds: dict[str, float]) -> None:
        while len(self._marks) > 1 and self._marks[1][1].query():
            (_, before), (phase, event) = self._marks.popleft(), self._marks[0]
            seconds[phase] += before.elapsed_time(event) / 1000
