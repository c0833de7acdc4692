"""What stands in for a file lock where there is none: a file that names the writer, and one that shows it is alive."""

import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple, Protocol

from turret.checkpoint import files
from turret.errors import CheckpointError, logger

# Only the start of a `fit` writes WRITER, so a heartbeat that arrives late cannot take a run back.
WRITER, HEARTBEAT = "writer.json", "heartbeat.json"
BEAT_SECONDS = 10.0
_MISSED_BEATS = 3
_LAST_BEAT_SECONDS = 2.0
_SKEW_SECONDS = 300.0  # between two hosts' clocks


class Store(Protocol):
    """The small files of a run, at a URL or in a folder. A failure is a CheckpointError."""

    @property
    def url(self) -> str: ...
    def read(self, name: str) -> bytes | None: ...
    def write(self, name: str, content: bytes) -> None: ...
    def close(self) -> None: ...


class Folder:
    """A local directory as a `Store`."""

    def __init__(self, path: Path) -> None:
        self._path, self.url = path, str(path)

    def read(self, name: str) -> bytes | None:
        try:
            return files.read(self._path / name, 1 << 20)
        except FileNotFoundError:
            return None
        except ValueError:
            return b"?"  # something is there, but no lease
        except OSError as error:
            raise CheckpointError(f"Could not read {self._path / name}: {error.strerror}.") from error

    def write(self, name: str, content: bytes) -> None:
        files.replace(self._path / name, content)

    def close(self) -> None:
        """Do nothing, since no file stays open."""


class InUseError(CheckpointError):
    """Another run holds the directory."""


def in_use(place: object, holder: str) -> InUseError:
    return InUseError(f"{place} is in use by {holder}. Stop that run, or choose another `run_dir`.")


def this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


class Beat(NamedTuple):
    token: str
    holder: str
    time: float
    every: float  # 0 once the writer has ended

    def is_within(self, margin: float) -> bool:
        return self.every > 0 and time.time() - self.time < _MISSED_BEATS * self.every + margin


def _read(store: Store, name: str) -> Beat | None:
    return _parse(store.read(name))


def _parse(content: bytes | None) -> Beat | None:
    try:
        found = json.loads(content or b"")
        return Beat(str(found["token"]), str(found["holder"])[:200], float(found["time"]), float(found["every"]))
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None


def _latest(store: Store) -> Beat | None:
    writer, beat = _read(store, WRITER), _read(store, HEARTBEAT)
    return beat if writer and beat and beat.token == writer.token else writer


def holder(store: Store) -> str | None:
    """Return the writer whose heartbeat is recent, if there is one."""
    beat = _latest(store)
    return beat.holder if beat and beat.is_within(0) else None


def last_token(store: Store) -> str | None:
    """Return the token of the latest writer, whether or not it has ended."""
    writer = _read(store, WRITER)
    return writer.token if writer else None


def await_vacancy(store: Store, dead: Collection[str]) -> str | None:
    """Wait until the last writer has ended or fallen silent, and return its token. Raises if it is alive."""
    seen = _latest(store)
    if seen and seen.token not in dead and seen.is_within(_SKEW_SECONDS):
        seconds = _MISSED_BEATS * min(seen.every, BEAT_SECONDS)
        logger.warning("%s was in use by %s. Watching for %.0f s whether it still is.", store.url, seen.holder, seconds)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(seconds / 30)
            if (beat := _latest(store)) is None or not beat.every:
                return beat.token if beat else None
            if beat != seen:
                raise in_use(store.url, beat.holder)
    return seen.token if seen else None


class LostError(CheckpointError):
    """The run directory is no longer this writer's."""


class Lease:
    """The right to write in a run directory, which lasts until someone else claims it or the run is deleted."""

    def __init__(self, store: Store, beating: Store) -> None:
        self.token = secrets.token_hex(16)
        self._store = store
        self._beating = beating  # for heartbeats: `store` may be busy with one file for minutes
        self._ended = threading.Event()
        self._heart: threading.Thread | None = None

    def _write(self, store: Store, name: str, every: float) -> None:
        beat = Beat(self.token, this_process(), time.time(), every)
        store.write(name, json.dumps(dict(zip(beat._fields, beat, strict=True))).encode())

    def take(self, on_loss: Callable[[Exception], None]) -> None:
        def beat() -> None:
            while not self._ended.wait(BEAT_SECONDS):
                try:
                    self._check(self._beating)
                    self._write(self._beating, HEARTBEAT, BEAT_SECONDS)
                except LostError as error:
                    on_loss(error)
                    return
                except CheckpointError:  # the run's own writes will report it
                    continue

        for name in (WRITER, HEARTBEAT):
            if (content := self._store.read(name)) and not _parse(content):
                raise CheckpointError(
                    f"{self._store.url}/{name} is not Turret's, which needs that name to keep a second run out. Move "
                    "the file, or choose another `run_dir`."
                )
        self._write(self._store, WRITER, BEAT_SECONDS)
        self._heart = threading.Thread(target=beat, name="turret-heartbeat", daemon=True)
        self._heart.start()

    def check(self) -> None:
        self._check(self._store)

    def _check(self, store: Store) -> None:
        if (writer := _read(store, WRITER)) is None:
            raise LostError(f"{store.url} has been deleted during this run, which therefore stops.")
        if writer.token != self.token:
            raise LostError(f"{store.url} has been taken over by {writer.holder}, so this run stops.")

    def fall_silent(self) -> None:
        self._ended.set()
        self._beating.close()

    def release(self) -> None:
        """Mark the lease as ended, so that the next writer need not wait."""
        self._ended.set()
        if self._heart:
            self._heart.join(_LAST_BEAT_SECONDS)  # a beat that is under way would overwrite the final one
        self.fall_silent()
        self._write(self._store, HEARTBEAT, 0)
