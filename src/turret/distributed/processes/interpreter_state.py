"""What a worker needs of the chief's interpreter before it can unpickle the user's objects."""

import importlib
import os
import pickle
import sys
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

from torch.utils.hooks import RemovableHandle

chiefs_environment: dict[str, str] = {}  # as this worker last knew it. What its own imports have set stays.


class _State(NamedTuple):
    path: list[str]
    arguments: list[str]
    folder: str
    environment: dict[str, str]
    next_hook: int
    filters: list[tuple[Any, ...]]  # of warnings, each with its category's module and name


def current() -> bytes:
    """Return this process's interpreter state, pickled."""
    folder = ""
    with suppress(OSError):  # it may have been deleted
        folder = os.getcwd()
    filters = [
        (action, text, kind.__module__, kind.__name__, *rest)
        for action, text, kinds, *rest in warnings.filters
        for kind in (kinds if isinstance(kinds, tuple) else (kinds,))
    ]
    paths, arguments = list(map(str, sys.path)), list(map(str, sys.argv))
    return pickle.dumps(_State(paths, arguments, folder, dict(os.environ), RemovableHandle.next_id, filters))


def adopt(message: bytes) -> None:
    """Apply the interpreter state that `current` returned in another process."""
    state: _State = pickle.loads(message)
    sys.path[:], sys.argv[:] = state.path, state.arguments
    with suppress(OSError):
        os.chdir(state.folder)
    for name in chiefs_environment.keys() - state.environment.keys():
        os.environ.pop(name, None)
    os.environ.update(state.environment.items() - chiefs_environment.items())
    chiefs_environment.clear()
    chiefs_environment.update(state.environment)
    importlib.invalidate_caches()
    # Shipped modules keep their hooks by number, so a hook that a tower adds must not get one of those numbers.
    RemovableHandle.next_id = max(RemovableHandle.next_id, state.next_hook)
    warnings.resetwarnings()
    filters: Any = warnings.filters
    filters += [(action, text, _like(home, name), *rest) for action, text, home, name, *rest in state.filters]


def _like(home: str, name: str) -> type:
    """Return a stand-in that matches a warning category by name, whose module may be a script or slow to import."""

    class ByName(type):
        def __subclasscheck__(cls, category: type) -> bool:
            return any((base.__module__, base.__name__) == (home, name) for base in category.__mro__)

    return ByName(name, (Warning,), {})
