"""Environment variables: mark a worker process, set some temporarily for a library, and read time limits."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from turret.errors import TurretError

MARKER = "TURRET_WORKER"  # set in each worker process that Turret starts, to its index


@contextmanager
def variables_set(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})


def seconds_from(variable: str, default: float) -> float:
    """Return the time limit, in seconds, that an environment variable sets, or else `default`."""
    text = os.environ.get(variable, str(default))
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise TurretError(f"{variable} must be a positive number of seconds, or inf, but it is {text!r}.")
