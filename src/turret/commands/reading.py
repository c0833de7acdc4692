"""Read a run directory that a trainer may be writing."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from turret.errors import TurretError, listed
from turret.runs import checkpoints, lock, log
from turret.runs.directory import SETTINGS
from turret.runs.history import History


class Run:
    """The log is read once, so all that is said of it fits together."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.path = Path(name).expanduser()
        if not _is_run(self.path):
            raise TurretError(_why_no_run(self.path))
        self.holder = lock.holder(self.path)
        self._log = (self.path / log.NAME).read_bytes() if (self.path / log.NAME).exists() else b""

    def rows(self) -> Iterator[tuple[int, dict[str, float]]]:
        return log.rows(self._log)

    def history(self) -> History:
        return log.history_of(self._log)

    def settings(self) -> dict[str, Any]:
        """Those of the latest `fit`; none if they are missing or damaged."""
        try:
            return dict(json.loads((self.path / SETTINGS).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return {}


def _is_run(path: Path) -> bool:
    return (path / log.NAME).is_file() or (path / checkpoints.FOLDER).is_dir()


def _why_no_run(path: Path) -> str:
    if not path.exists():
        return f"{path} does not exist. Pass a trainer's `run_dir`."
    near = [*list(path.absolute().parents)[:2], *(sorted(path.iterdir()) if path.is_dir() else ())]
    runs = [str(other) for other in near if _is_run(other)]
    advice = f"Did you mean {listed(runs)}?" if runs else "Pass a trainer's `run_dir`."
    return f"{path} is no run directory: it has no {log.NAME}. {advice}"
