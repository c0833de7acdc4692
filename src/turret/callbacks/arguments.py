"""Checks that the built-in callbacks' constructors share."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from turret.errors import TurretError
from turret.runs.files import local_path


def location(name: str, value: Any) -> Path:
    """Return the argument `name` as an absolute path, or refuse it."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise TurretError(f"`{name}` must be a path, but it is {value!r}.")
    return local_path(name, value)


def strings(name: str, value: Any) -> list[str]:
    """Return the argument `name`, a string or several, as a list, or refuse it."""
    found = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(each, str) for each in found):
        raise TurretError(f"`{name}` must be a string or a list of strings, but it is {value!r}.")
    return found
