"""Durable writes, and errors that name the file."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from turret.errors import CheckpointError

_ADVICE = {
    errno.ENOSPC: "Free some disk space",
    errno.EDQUOT: "Free some disk space",
    errno.EFBIG: "Raise the limit on file size",
}


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write into a CheckpointError."""
    try:
        yield
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0, "Make `run_dir` a directory that you can write to")
        raise CheckpointError(
            f"Could not write {path}: {error.strerror or error}. Nothing that was saved is lost. "
            f"{advice}, then call fit or start the script again."
        ) from error


def sync(path: Path) -> None:
    """Wait until a file, or a directory's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace(path: Path, content: bytes) -> None:
    """Write a whole file, so that a reader or a crash finds the old one or the new."""
    draft = path.with_name(path.name + ".tmp")
    with writing(path):
        try:
            draft.write_bytes(content)
            sync(draft)
            draft.replace(path)
        finally:
            with suppress(OSError):
                draft.unlink()


def damaged_name(path: Path) -> Path:
    """A name under which to keep a damaged file or folder, that no earlier one has."""
    names = (path.with_name(f"{path.name}.damaged{number or ''}") for number in count())
    return next(name for name in names if not name.exists())
