"""What stands in for the lock at a URL: a file that names the writer, and one that shows it is alive."""

import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from turret.errors import CheckpointError, logger
from turret.integrations.object_storage.store import StorageError, Store

# Only the start of a `fit` writes WRITER, so a heartbeat that arrives late cannot take a run back.
WRITER, HEARTBEAT = "writer.json", "heartbeat.json"
BEAT_SECONDS = 10.0
_MISSED_BEATS = 3
_LAST_BEAT_SECONDS = 2.0
_SKEW_SECONDS = 300.0  # between two hosts' clocks


class Beat(NamedTuple):
    token: str
    holder: str
    time: float
    every: float  # 0 once the writer has ended

    def is_within(self, margin: float) -> bool:
        return self.every > 0 and time.time() - self.time < _MISSED_BEATS * self.every + margin


def _read(store: Store, name: str) -> Beat | None:
    content = store.read(name)
    try:
        found = json.loads(content or b"")
        return Beat(str(found["token"]), str(found["holder"])[:200], float(found["time"]), float(found["every"]))
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def _latest(store: Store) -> Beat | None:
    writer, beat = _read(store, WRITER), _read(store, HEARTBEAT)
    return beat if writer and beat and beat.token == writer.token else writer


def holder(store: Store) -> str | None:
    """Return the writer whose heartbeat is recent, if there is one."""
    beat = _latest(store)
    return beat.holder if beat and beat.is_within(0) else None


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
                raise CheckpointError(
                    f"{store.url} is in use by {beat.holder}. Stop that run, or choose another `run_dir`."
                )
    return seen.token if seen else None


class LostError(CheckpointError):
    """The URL is no longer this writer's."""


class Lease:
    """The right to write at a URL, which lasts until someone else claims it or the run is deleted."""

    def __init__(self, store: Store) -> None:
        self.token = secrets.token_hex(16)
        self._store = store
        self._beating = Store(store.url, quiet=True)  # for heartbeats: `store` may be busy with one file for minutes
        self._ended = threading.Event()
        self._heart: threading.Thread | None = None

    def _write(self, store: Store, name: str, every: float) -> None:
        beat = Beat(self.token, f"process {os.getpid()} on {socket.gethostname()}", time.time(), every)
        store.write(name, json.dumps(dict(zip(beat._fields, beat, strict=True))).encode())

    def take(self, on_loss: Callable[[Exception], None]) -> None:
        def beat() -> None:
            while not self._ended.wait(BEAT_SECONDS):
                try:
                    with suppress(StorageError):  # the uploads will report it
                        self._check(self._beating)
                        self._write(self._beating, HEARTBEAT, BEAT_SECONDS)
                except LostError as error:
                    on_loss(error)
                    return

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
