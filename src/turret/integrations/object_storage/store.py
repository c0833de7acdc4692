"""The files at a URL. A call with a transient failure is tried again, for up to TURRET_STORAGE_LIMIT seconds."""

import threading
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any, Self

from turret.checkpoint import files
from turret.checkpoint.places import Url
from turret.distributed.environment import seconds_from
from turret.distributed.processes.helper import HelperProcess, HelperThread
from turret.errors import CheckpointError, logger
from turret.integrations.object_storage import operations
from turret.integrations.object_storage.operations import Answer, Operations

LIMIT = "TURRET_STORAGE_LIMIT"
FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 15.0
_FIRST_CONTACT_SECONDS = 30.0
_HURRIED_SECONDS = 5.0
_WARNING_SECONDS = 60.0
_WRITES = ("write", "put", "delete")


class StorageError(CheckpointError):
    """The storage refused, or could not be reached."""


class Store:
    """Reads and writes the files at a URL. One thread at a time uses it, but any may close it.

    The calls are made in another process. A retry in botocore draws from the global `random`, which here would
    change a tower's draws; and fsspec's event loop does not survive the fork of a data loader.
    """

    def __init__(self, url: Url, *, quiet: bool = False) -> None:
        operations.check(url)
        self.url = url
        self.persists = False  # whether even a refusal is tried again, since credentials may be renewed
        self.before_retry: Callable[[], None] = lambda: None  # called before a write is retried
        self._quiet = quiet
        self._limit = seconds_from(LIMIT, 1800)
        self._has_answered = False
        self._kind = HelperThread if operations.needs_this_process(url) else HelperProcess
        self._helper: HelperProcess | HelperThread | None = None
        self._closed = threading.Event()
        self._changing = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed.set()
        self._dismiss()

    def is_file(self, name: str) -> bool:
        return bool(self._call("is_file", name))

    def sizes(self, folder: str = "") -> dict[str, int]:
        """Return the size of each file below `folder`, by its relative name."""
        return self._call("sizes", folder) or {}

    def folders(self) -> list[str]:
        return self._call("folders", "") or []

    def read(self, name: str) -> bytes | None:
        return self._call("read", name)

    def get(self, name: str, path: Path) -> bool:
        """Download a file, if it is there."""
        with files.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            if not (found := bool(self._call("get", name, str(path)))):
                path.unlink(missing_ok=True)
        return found

    def write(self, name: str, content: bytes) -> None:
        self._call("write", name, content)

    def put(self, name: str, path: Path) -> None:
        self._call("put", name, str(path))

    def delete(self, name: str) -> None:
        self._call("delete", name)

    def delete_folder(self, name: str) -> None:
        self._call("delete_folder", name)

    def hurry(self) -> None:
        """Make later calls give up soon and without a warning, since they are not worth a long wait."""
        self.persists, self._quiet, self._limit = False, True, min(self._limit, _HURRIED_SECONDS)

    def _call(self, method: str, name: str, *arguments: Any) -> Any:
        """Run an operation, with retries, and return its result; None if there is no such file."""
        patience = self._limit if self._has_answered else min(self._limit, _FIRST_CONTACT_SECONDS)
        what = f"{'write' if method in _WRITES else 'read'} {self.url}/{name}".rstrip("/")
        deadline = warned = None
        for attempt in count():
            if attempt and method in _WRITES:
                self.before_retry()
            value, failure, text = self._attempt((method, name, *arguments), patience)
            if not failure or (failure == "missing" and method not in ("write", "put")):
                self._has_answered = True
                return value
            if failure in ("missing", "lasting") and not self.persists:
                raise StorageError(
                    f"Could not {what} ({text}). Check the URL, that its bucket exists, and your credentials."
                )
            now, pause = time.monotonic(), min(FIRST_PAUSE_SECONDS * 2 ** min(attempt, 20), _LONGEST_PAUSE_SECONDS)
            deadline = deadline or (now if failure == "silent" else now + patience)
            if now >= deadline or self._closed.is_set():
                break
            if not self._quiet and (warned is None or now - warned > _WARNING_SECONDS):
                warned = now
                logger.warning("Could not %s (%s). Trying again for up to %.0f s.", what, text, deadline - now)
            self._closed.wait(min(pause, deadline - now))
        advice = f", or raise {LIMIT}" if patience == self._limit else ""
        raise StorageError(f"Could not {what} in {patience:g} s ({text}). Check the connection to it{advice}.")

    def _attempt(self, request: tuple[Any, ...], patience: float) -> Answer:
        try:
            with self._changing:
                if self._closed.is_set():
                    raise StorageError(f"The transfers to {self.url} were broken off.")
                helper = self._helper = self._helper or self._kind(Operations(self.url))
            return helper.call(request, patience)
        except BaseException as error:
            self._dismiss()  # or its late answer would be taken for that of the next call
            if isinstance(error, OSError):
                return Answer(None, "silent" if isinstance(error, TimeoutError) else "passing", str(error))
            raise

    def _dismiss(self) -> None:
        with self._changing:
            helper, self._helper = self._helper, None
        if helper:
            helper.close()
