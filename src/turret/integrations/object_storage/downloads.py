"""Read a run at a URL, which a trainer may be writing. Nothing is taken from an earlier download."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

from turret.checkpoint import checkpoints, log
from turret.checkpoint.checkpoints import FOLDER, STATE, TENSORS, Saved
from turret.checkpoint.places import Url
from turret.errors import CheckpointError
from turret.integrations.object_storage.cache import Scratch
from turret.integrations.object_storage.remote_checkpoints import RemoteCheckpoints
from turret.integrations.object_storage.store import Store

_LOOKS = 5  # attempts, for a run that prunes its checkpoints faster than they can be downloaded


class _PrunedError(CheckpointError):
    """A checkpoint has gone or changed during its download."""


class RemoteRun:
    """Reads a run at a URL into `path`, laid out as a run. Downloads last as long as this object or its `Saved`s."""

    def __init__(self, url: Url, tensors: Collection[str] = TENSORS) -> None:
        self.url = url
        self.store = Store(url)
        self._tensors = tensors
        self._scratch = Scratch(url)
        self.path = self._scratch.path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.store.close()

    @cached_property
    def names(self) -> dict[str, int]:
        """The size of each file in the folder of checkpoints, by name."""
        return {f"{FOLDER}/{name}": size for name, size in self.store.sizes(FOLDER).items()}

    def steps(self) -> list[int]:
        return RemoteCheckpoints(self.store, self.names).steps()

    def get(self, name: str) -> bool:
        return self.store.get(name, self.path / name)

    def fetch(self, step: int, tensors: Collection[str] | None = None) -> Path:
        """Download a checkpoint. If it has been pruned meanwhile, there is then no such folder."""
        path = checkpoints.path_of(self.path, step)
        if step in self.steps():
            RemoteCheckpoints(self.store, self.names).fetch(step, path, self._tensors if tensors is None else tensors)
            if not (path / STATE).exists():  # it is deleted first, and downloaded last
                checkpoints.delete(path)
        return path

    def _verified(self, path: Path, name: str) -> Saved:
        return replace(checkpoints.verify(path, self._tensors, name), keeper=self._scratch)

    def checkpoint(self, step: int) -> Saved:
        path = self.fetch(step)
        if step in self.steps() and not path.exists():
            raise _PrunedError(f"Step {step} of {self.url} was pruned during its download. Try again.")
        return self._verified(path, f"{self.url}/{FOLDER}/{path.name}")

    def newest(self, *, or_older: bool = True) -> Saved | None:
        """Return the checkpoint that the URL names, or else the run's newest. With `or_older`, its newest intact."""
        if not self.steps() and self.store.is_file(STATE):
            path = self.path / FOLDER / "checkpoint"
            for name in (*self._tensors, STATE):
                self.store.get(name, path / name)
            return self._verified(path, self.url)

        def look() -> Saved | None:
            if self.steps() and not or_older:
                return self.checkpoint(max(self.steps()))
            return checkpoints.first_intact(self.url, reversed(self.steps()), self.checkpoint)

        for _ in range(_LOOKS - 1):
            with suppress(_PrunedError):
                return look()
            del self.names
        return look()

    def best_of(self, saved: Saved) -> Saved:
        step = saved.state["best"]
        if step == saved.step:
            return saved
        if self.steps():
            return self.checkpoint(step)
        path = checkpoints.path_of(self.path, step)  # the URL names a checkpoint, so this one lies beside it
        for name in (*self._tensors, STATE):
            self.store.get(f"../{path.name}/{name}", path / name)
        return self._verified(path, f"{self.url.rpartition('/')[0]}/{path.name}")

    def get_log(self) -> None:
        """Download the run's log, even if the URL names one of the run's checkpoints."""
        if self.steps():
            self.get(log.NAME)
        elif re.search(rf"/{FOLDER}/[^/]+$", self.url):
            self.store.get(f"../../{log.NAME}", self.path / log.NAME)
