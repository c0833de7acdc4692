"""run.json: the settings of the latest `fit`. If that name is taken by a file of the user's, they go beside it."""

import json
from pathlib import Path
from typing import Any

from turret.checkpoint import files

NAMES = "run.json", "run.turret.json"
_BYTES = 1 << 20
_ALWAYS = {"tower", "towers", "torch", "steps", "epochs"}  # every release has written these


def _own(path: Path) -> dict[str, Any]:
    """Return the file's settings if Turret has written it, and otherwise an empty dict."""
    try:
        found = json.loads(files.read(path, _BYTES))
    except (OSError, ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) and found.keys() >= _ALWAYS else {}


def read(run: Path) -> dict[str, Any]:
    """Return a run's settings, or an empty dict if they are missing or damaged."""
    return _own(run / NAMES[0]) or _own(run / NAMES[1])


def write(run: Path, settings: dict[str, Any]) -> None:
    usual, other = (run / name for name in NAMES)
    free = [path for path in (usual, other) if not path.exists() or _own(path)]
    content = json.dumps(settings, indent=1).encode()
    files.replace(free[0] if free else other, content, keep_as=None if free else files.damaged_name(other))
