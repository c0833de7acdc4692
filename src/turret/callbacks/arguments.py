"""Checks that the built-in callbacks' constructors share."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from turret.checkpoint.places import Url, local_folder, place
from turret.errors import TurretError
from turret.integrations.object_storage import operations


def _path_like(name: str, value: Any) -> str | os.PathLike[str]:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise TurretError(f"`{name}` must be a path, but it is {value!r}.")
    return value


def location(name: str, value: Any) -> Path:
    """Return the argument `name`, a folder to write in, as an absolute path, or refuse it."""
    return local_folder(name, _path_like(name, value))


def source(name: str, value: Any) -> Path | Url:
    """Return the argument `name`, a place to read from, as an absolute path or a URL, or refuse it."""
    if isinstance(found := place(name, _path_like(name, value)), Url):
        operations.check(found)
    return found


def strings(name: str, value: Any) -> list[str]:
    """Return the argument `name`, a string or several, as a list, or refuse it."""
    found = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(each, str) for each in found):
        raise TurretError(f"`{name}` must be a string or a list of strings, but it is {value!r}.")
    return found
