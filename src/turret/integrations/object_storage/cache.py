"""The local folders that stand for URLs."""

import hashlib
import os
import re
import shutil
import tempfile
import time
import weakref
from contextlib import suppress
from pathlib import Path

from turret.checkpoint import files
from turret.checkpoint.places import Url

_ABANDONED_SECONDS = 24 * 3600


def _root() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "turret"
    return Path(os.environ.get("TURRET_CACHE") or usual).expanduser().absolute()


def _readable(url: Url) -> str:
    return re.sub(r"[^A-Za-z0-9_.]+", "-", url)[-100:].strip("-.")


def copy_of(url: Url) -> Path:
    """The folder for the run that is written to `url`, whatever its credentials. It has the run's own name."""
    home = _root() / "runs" / f"{_readable(url)}-{hashlib.sha256(os.fsencode(url.identity)).hexdigest()[:16]}"
    return home / (url.rpartition("/")[2].lstrip(".")[:60] or "run")


class Scratch:
    """A folder for downloads, which is deleted with this object. Its name shows the URL in messages."""

    def __init__(self, url: Url) -> None:
        parent = _root() / "downloads"
        with files.writing(parent, "Set TURRET_CACHE to a directory that you can write to"):
            parent.mkdir(parents=True, exist_ok=True)
            for left in parent.iterdir():  # left behind by a process that was killed
                with suppress(OSError):
                    if time.time() - left.stat().st_mtime > _ABANDONED_SECONDS:
                        shutil.rmtree(left)
            self.path = Path(tempfile.mkdtemp(prefix=f"{_readable(url)}-", dir=parent))
        weakref.finalize(self, _delete, self.path, os.getpid())


def _delete(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)
