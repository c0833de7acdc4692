"""Read a run directory that a trainer may be writing."""

import shutil
import weakref
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from turret.checkpoint import checkpoints, lease, lock, log, settings
from turret.checkpoint.history import History
from turret.checkpoint.places import Url, guarded, place
from turret.errors import CheckpointError, TurretError, listed
from turret.integrations.object_storage.downloads import RemoteRun
from turret.integrations.object_storage.store import Store


class Run:
    """A run, whose log is read as far as it reached at first. For a URL, `path` holds the downloads."""

    def __init__(self, name: str) -> None:
        self.name = guarded(name)
        self.remote = RemoteRun(where) if isinstance(where := place("RUN", name), Url) else None
        if self.remote:
            weakref.finalize(self, self.remote.store.close)
            self.path, self.holder = self.remote.path, _download(self.remote)
        else:
            self.path = Path(where if isinstance(self.name, Url) else name).expanduser()
            if not _is_run(self.path):
                raise TurretError(_why_no_run(self.path))
            self.holder = lock.holder(self.path)
        self._size = max(0, log.Log(self.path / log.NAME).size())

    def _blocks(self) -> Iterator[bytes]:
        return log.read(self.path / log.NAME, min(self._size, log.FILE_BYTES))

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, intact or not."""
        return self.remote.steps() if self.remote else list(checkpoints.listing(self.path))

    def checkpoint(self, step: int) -> Path:
        """Return a checkpoint's local folder, which a live run may have pruned. A download replaces the last one."""
        if self.remote:
            shutil.rmtree(self.path / checkpoints.FOLDER, ignore_errors=True)
            return self.remote.fetch(step)
        return checkpoints.path_of(self.path, step)

    def best_step(self) -> int | None:
        """Return the best step, as the newest readable checkpoint records it. No tensor is read."""
        for step in reversed(self.steps()):
            if self.remote:
                self.remote.fetch(step, tensors=())
            with suppress(CheckpointError):
                return checkpoints.verify(checkpoints.path_of(self.path, step), tensors=()).state["best"]
        return None

    def damage(self) -> str | None:
        """Describe what had to be skipped in the log, if anything. A live run's last line may be half written."""
        lines, unread, unfinished = 0, self._size, False
        for block in self._blocks():
            lines, unread = lines + len(log.lines_of(block)), unread - len(block)
            unfinished = bool(self.holder) and not block.endswith(b"\n")
        passed = lines - sum(1 for _ in self.rows()) - unfinished
        found = [f"{passed:,} damaged line(s)"] if passed > 0 else []
        if (self.path / log.NAME).exists() and not (self.path / log.NAME).is_file():
            found.append("all")
        elif unread and not self.holder:
            limits = f"a line may have {log.LINE_BYTES >> 20} MB and the file {log.FILE_BYTES >> 30} GB"
            found.append(f"its last {unread:,} bytes ({limits})")
        file = f"{self.name}/{log.NAME}" if self.remote else self.path / log.NAME
        return f"Passed over {' and '.join(found)} of {file}." if found else None

    def rows(self) -> Iterator[tuple[int, dict[str, float]]]:
        return log.rows(self._blocks())

    def history(self) -> History:
        return log.history_of(self._blocks())

    def settings(self) -> dict[str, Any]:
        """Return the settings of the latest `fit`, or an empty dict if they are missing or damaged."""
        return settings.read(self.path)


def expanded(names: list[str]) -> list[str]:
    """Expand a `*` in the last part of each URL, which a shell cannot do."""
    found: list[str] = []
    for name in map(guarded, names):
        parent, _, last = name.whole.rstrip("/").rpartition("/") if isinstance(name, Url) else ("", "", "")
        if "*" in last and isinstance(where := place("RUN", parent), Url):
            with Store(where) as store:
                found += [Url(f"{parent}/{each}") for each in store.folders() if fnmatchcase(each, last)] or [name]
        else:
            found.append(name)
    return found


def _download(remote: RemoteRun) -> str | None:
    """Fetch the log and the settings, and return who is writing."""
    holder = lease.holder(remote.store)
    if not remote.get(log.NAME) and not remote.steps():
        raise TurretError(f"{remote.url} is no run directory: it has no {log.NAME}. Pass a trainer's `run_dir`.")
    for name in settings.NAMES:
        if not settings.read(remote.path):
            remote.get(name)
    return holder


def _is_run(path: Path) -> bool:
    return (path / log.NAME).is_file() or (path / checkpoints.FOLDER).is_dir()


def _why_no_run(path: Path) -> str:
    if not path.exists():
        return f"{path} does not exist. Pass a trainer's `run_dir`."
    near = [*list(path.absolute().parents)[:2], *(sorted(path.iterdir()) if path.is_dir() else ())]
    runs = [str(other) for other in near if _is_run(other)]
    advice = f"Did you mean {listed(runs)}?" if runs else "Pass a trainer's `run_dir`."
    return f"{path} is no run directory: it has no {log.NAME}. {advice}"
