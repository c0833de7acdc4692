"""Name the line of the user's code at which something happens."""

import inspect
import linecache
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from turret.torch_internals import never_compiled

Line = tuple[str, int]  # a file name and a line number

_NOT_THE_USERS = frozenset({"turret", "torch", "numpy", *sys.stdlib_module_names})


def users_line() -> Line | None:
    """The innermost running line that is not Python's, torch's or Turret's, if the running tower has one."""
    frame = inspect.currentframe()
    while frame and not _is_the_users(frame):
        if frame.f_code.co_name == "run_tower":
            return None
        frame = frame.f_back
    return frame and (frame.f_code.co_filename, frame.f_lineno)


def quoted(line: Line) -> str:
    text = linecache.getline(*line).strip()
    return f"{line[0]}, line {line[1]}" + (f" (`{text}`)" if text else "")


@contextmanager
def first_to_change(probe: Callable[[], object]) -> Iterator[list[Line]]:
    """Yield a list that receives the first of the user's lines to change the result of `probe`. This is slow."""
    found: list[Line] = []
    before, tracer = None, sys.gettrace()
    callers: list[FrameType] = []
    latest: Line | None = None

    @never_compiled
    def on_event(frame: FrameType, event: str, _argument: Any) -> Any:
        nonlocal before, latest
        if found or not _is_the_users(frame):
            return None
        if not callers:  # Turret itself may have changed it since the last tower
            before = probe()
        elif latest and probe() != before:
            found.append(latest)
        if event == "call":
            callers.append(frame)
        elif event == "return":
            callers.pop()
        if callers:
            latest = callers[-1].f_code.co_filename, callers[-1].f_lineno
        return on_event

    sys.settrace(on_event)
    try:
        yield found
    finally:
        sys.settrace(tracer)


def _is_the_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_USERS
