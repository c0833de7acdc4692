"""The local copy of a run at a URL, and a ledger of which parts of it have been uploaded."""

import json
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from turret.checkpoint import checkpoints, files, lease
from turret.checkpoint.checkpoints import FILES, FOLDER, STATE, TENSORS
from turret.integrations.object_storage import operations, remote_checkpoints

_OWN = {"lock", lease.WRITER, lease.HEARTBEAT}
_TICK_SECONDS = 0.02  # two writes that are closer together may leave the same time on a file

Stamp = list[int]  # a file's size and time


def is_plain(name: str) -> bool:
    """Whether this file of a run is copied as it is: all but checkpoints, drafts and locks."""
    folder, _, rest = name.partition("/")
    is_step = folder == FOLDER and rest.startswith("step-") and ".damaged" not in rest
    is_saved = is_step and (rest.rpartition("/")[2] in FILES or ".tmp/" in rest)
    return not (is_saved or name in _OWN or name.endswith(files.DRAFT) or operations.is_draft(name))


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


class Staging:
    """The local copy `run` and its ledger. Only the holder of the lock on `run` may use it."""

    def __init__(self, run: Path) -> None:
        self.run = run
        self.transit = run.with_name(".transit")  # holds what is on its way up or down
        self._ledger = run.with_name(".ledger.json")
        self.tokens: list[str] = []  # lease tokens. The URL has one of them, unless another writer came since.
        self.heads: list[str | None] = []  # likewise, candidates for the mark of the URL's newest checkpoint
        self.sent_steps: dict[int, str] = {}  # the marks of the local checkpoints that have been at the URL
        self.sent_files: dict[str, Stamp] = {}
        with suppress(OSError, ValueError, KeyError, TypeError):
            found = json.loads(self._ledger.read_bytes())
            self.sent_steps, self.sent_files = dict(found["steps"]), dict(found["files"])
            self.tokens, self.heads = list(found["tokens"]), list(found["heads"])

    def record(self) -> None:
        steps = list(self.sent_steps.items())
        content = {"tokens": self.tokens, "heads": self.heads, "steps": steps, "files": self.sent_files}
        files.replace(self._ledger, json.dumps(content).encode())

    def marks(self) -> dict[int, str]:
        """Return the mark of each local checkpoint, by step, oldest first."""
        found = {}
        for step, path in checkpoints.listing(self.run).items():
            with suppress(FileNotFoundError):  # it has just been pruned
                found[step] = remote_checkpoints.mark((path / STATE).read_bytes())
        return found

    def unsent_steps(self) -> list[int]:
        return [step for step, mark in self.marks().items() if self.sent_steps.get(step) != mark]

    def stamps(self) -> dict[str, Stamp]:
        """Return the size and modification time of each plain file, by name."""
        found = {}
        for folder, _, names in os.walk(self.run):
            for path in (Path(folder, name) for name in names):
                with suppress(FileNotFoundError):
                    if is_plain(name := path.relative_to(self.run).as_posix()) and path.is_file():
                        found[name] = _stamp(path)
        return found

    def unsent_files(self) -> list[str]:
        return sorted(name for name, stamp in self.stamps().items() if self.sent_files.get(name) != stamp)

    def send_files(self, put: Callable[[str, Path], None], check: Callable[[], None]) -> None:
        """Upload each plain file that has changed. `check` runs before each, and raises if that is not allowed."""
        for name in (unsent := self.unsent_files()):
            if held := self._hold_file(name):
                check()
                put(name, held[0])
                self.sent_files[name] = held[1]
        if unsent:
            self.record()

    def fresh(self, name: str) -> Path:
        """Make and return an empty folder for a transfer."""
        shutil.rmtree(path := self.transit / name, ignore_errors=True)
        path.mkdir(parents=True)
        return path

    def _hold_file(self, name: str) -> tuple[Path, Stamp] | None:
        """Return a copy of a file that will not change during its upload, and its stamp; None if it has gone."""
        copy = self.fresh("file") / Path(name).name
        try:
            stamp = _stamp(self.run / name)
            if abs(time.time() - stamp[1] / 1e9) < _TICK_SECONDS:
                time.sleep(_TICK_SECONDS)
            shutil.copyfile(self.run / name, copy)
        except FileNotFoundError:
            return None
        return copy, stamp

    def hold_step(self, step: int) -> Path | None:
        """Return a folder of hard links to a checkpoint, which survive pruning; None if just pruned or replaced."""
        source, held = checkpoints.path_of(self.run, step), self.fresh(f"step-{step}")
        with suppress(FileNotFoundError):
            for name in (STATE, *TENSORS):
                try:
                    os.link(source / name, held / name)
                except OSError:
                    shutil.copyfile(source / name, held / name)
            if (source / STATE).read_bytes() == (held / STATE).read_bytes():
                return held
        return None

    def take_file(self, name: str, download: Path) -> None:
        (self.run / name).parent.mkdir(parents=True, exist_ok=True)
        files.sync(download)
        self.sent_files[name] = _stamp(download.replace(self.run / name))

    def take_step(self, step: int, download: Path) -> None:
        self.drop_step(step)
        if (download / STATE).exists():
            self.sent_steps[step] = remote_checkpoints.mark((download / STATE).read_bytes())
            self.record()
        download.rename(checkpoints.path_of(self.run, step))

    def drop_step(self, step: int) -> None:
        if (path := checkpoints.path_of(self.run, step)).exists():
            checkpoints.delete(path)

    def clear(self) -> Path | None:
        """Empty the copy. What was never uploaded is moved to a folder, which is returned."""
        unsent = [checkpoints.path_of(self.run, step) for step in self.unsent_steps()]
        unsent += [self.run / name for name in self.unsent_files()]
        aside = next(path for n in count(1) if not (path := self.run.with_name(f"superseded-{n}")).exists())
        for path in unsent:
            (target := aside / path.relative_to(self.run)).parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
        for path in self.run.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name != "lock":
                path.unlink()
        (self.run / FOLDER).mkdir()
        self.sent_steps, self.sent_files = {}, {}
        return aside if unsent else None
