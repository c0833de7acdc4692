"""What a worker needs of the chief's interpreter before it can unpickle the user's objects."""

import importlib
import marshal
import os
import sys
from contextlib import suppress

from torch.utils.hooks import RemovableHandle


def current() -> bytes:
    """This process's surroundings."""
    folder = ""
    with suppress(OSError):  # it may have been deleted
        folder = os.getcwd()
    return marshal.dumps((list(map(str, sys.path)), list(map(str, sys.argv)), folder, RemovableHandle.next_id))


def adopt(surroundings: bytes) -> None:
    """Take on another process's surroundings."""
    sys.path[:], sys.argv[:], folder, next_hook = marshal.loads(surroundings)
    with suppress(OSError):
        os.chdir(folder)
    importlib.invalidate_caches()
    # Shipped modules keep their hooks by number, so a hook that a tower adds must not get one of those numbers.
    RemovableHandle.next_id = max(RemovableHandle.next_id, next_hook)
