"""A tracked run in a process of its own, where its client draws none of the towers' random numbers."""

import atexit
import math
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from turret.distributed.processes.helper import HelperProcess
from turret.errors import TurretError
from turret.integrations.trackers.base import Opened, Outcome, Rows, TrackedRun


class _Call(NamedTuple):
    method: str
    arguments: tuple[Any, ...]
    start: tuple[Callable[[], TrackedRun], dict[str, str], str] | None  # a run, with its environment and directory


class _Holder:
    """The helper process's side."""

    run: TrackedRun

    def __call__(self, call: _Call, _tick: Callable[[], None]) -> tuple[Any, Exception | None]:
        try:
            if call.start:
                make, environment, directory = call.start
                os.environ.clear()
                os.environ.update(environment)
                os.chdir(directory)
                self.run = make()
            return getattr(self.run, call.method)(*call.arguments), None
        except TurretError as error:
            return None, error
        except Exception as error:  # as text, since the caller has not imported the client
            return None, RuntimeError(f"{type(error).__name__}: {error}")


# At most one idle helper, which saves the next `fit` seconds of imports. A relative address depends on the directory.
_spare: dict[tuple[int, str], HelperProcess] = {}  # by this process's id and working directory


@atexit.register
def _end_spare() -> None:
    with suppress(KeyError):
        (owner, _), process = _spare.popitem()
        if owner == os.getpid():
            process.close()


class Apart:
    def __init__(self, make: Callable[[], TrackedRun]) -> None:
        self._start = make, dict(os.environ), os.getcwd()
        self._origin = os.getpid(), os.getcwd()
        self._process: HelperProcess | None = None
        self._is_made = False

    def _call(self, method: str, *arguments: Any) -> Any:
        process = self._process or _spare.pop(self._origin, None)
        if process is None or not process.is_alive:
            process, self._is_made = HelperProcess(_Holder()), False
        self._process = process
        result, error = process.call(_Call(method, arguments, None if self._is_made else self._start), math.inf)
        if error:
            raise error
        self._is_made = True
        return result

    def open(self) -> Opened:
        return self._call("open")

    def send(self, rows: Rows) -> None:
        self._call("send", rows)

    def close(self, outcome: Outcome) -> None:
        self._call("close", outcome)
        process, self._process = self._process, None
        if process:
            _end_spare()
            _spare[self._origin] = process

    def abandon(self) -> None:
        if process := self._process:
            process.close()
