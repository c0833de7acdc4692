"""The checkpoints at a URL. Nothing there can be renamed, so one counts once its state.json is there."""

import hashlib
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from turret.checkpoint.checkpoints import FILES, FOLDER, STATE, TENSORS, path_of
from turret.integrations.object_storage.operations import is_draft
from turret.integrations.object_storage.store import Store

_SPARE = ".spare"  # holds a step that is saved again, while its own folder is being replaced
_FILE = re.compile(rf"({FOLDER}/step-(\d{{9,}})(?:\{_SPARE})?)/([^/]+)")


def mark(state: bytes) -> str:
    """Return a hash of a checkpoint's state.json, which tells that checkpoint from any other."""
    return hashlib.sha256(state).hexdigest()


def _folder(step: int) -> str:
    return path_of(Path(), step).as_posix()


class RemoteCheckpoints:
    """Lists, uploads and deletes checkpoints. `check` runs before each change, and raises if it is not allowed."""

    def __init__(self, store: Store, names: Iterable[str], check: Callable[[], None] = lambda: None) -> None:
        self._store, self._check = store, check
        self._files: dict[str, set[str]] = {}  # Turret's own, by folder, finished or not
        self._shared: set[str] = set()  # the folders that hold other files, which may be another program's checkpoints
        self._folders: dict[int, str] = {}  # each step's valid folder. The dict is replaced, never mutated.
        for match in filter(None, map(_FILE.fullmatch, sorted(names))):
            if match[3] in FILES or is_draft(match[3]):
                self._files.setdefault(match[1], set()).add(match[3])
            else:
                self._shared.add(match[1])
            if match[3] == STATE:
                self._folders[int(match[2])] = match[1]  # a step's own folder is sorted after its spare

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, oldest first. Safe on any thread."""
        return sorted(self._folders)

    def state(self, step: int | None) -> bytes | None:
        return self._store.read(f"{self._folders[step]}/{STATE}") if step in self._folders else None

    def mark(self, step: int | None) -> str | None:
        return None if (state := self.state(step)) is None else mark(state)

    def fetch(self, step: int, into: Path, tensors: Collection[str] = TENSORS) -> None:
        for name in (*tensors, STATE):
            self._store.get(f"{self._folders[step]}/{name}", into / name)

    def add(self, step: int, source: Path) -> None:
        """Upload a checkpoint. If that step is there already, one of the two is complete at every moment."""
        own = _folder(step)
        if self._folders.get(step) == own:
            self._fill(own + _SPARE, source)
            self._folders = self._folders | {step: own + _SPARE}
        self._fill(own, source)
        self._folders = self._folders | {step: own}
        self._empty(own + _SPARE)

    def remove(self, step: int) -> None:
        self._folders = {other: folder for other, folder in self._folders.items() if other != step}
        for folder in (_folder(step) + _SPARE, _folder(step)):
            self._empty(folder)

    def tidy(self) -> None:
        """Clear up after uploads and deletions that were cut short."""
        for folder in self._files.keys() - self._folders.values() - self._shared:
            self._empty(folder)

    def _fill(self, folder: str, source: Path) -> None:
        self._empty(folder)
        for name in (*TENSORS, STATE):
            self._check()
            self._files.setdefault(folder, set()).add(name)
            self._store.put(f"{folder}/{name}", source / name)

    def _empty(self, folder: str) -> None:
        if folder in self._files:
            self._check()
            for name in sorted(self._files.pop(folder), key=lambda name: name != STATE):
                self._store.delete(f"{folder}/{name}")
            self._store.delete_folder(folder)
