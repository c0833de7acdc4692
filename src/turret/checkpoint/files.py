"""Durable writes, and errors that name the file."""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from turret.errors import CheckpointError

DRAFT = ".turret-tmp"  # ends the name of a file that is being written
_ADVICE = {
    errno.ENOSPC: "Free some disk space",
    errno.EDQUOT: "Free some disk space",
    errno.EFBIG: "Raise the limit on file size",
}
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EBADF, errno.EPERM, errno.EACCES)  # varies by mount


def read(path: Path, limit: int) -> bytes:
    """Return a file's content. Raises ValueError if it exceeds `limit` bytes, or is a folder, a pipe or a device."""
    if not stat.S_ISREG((status := path.stat()).st_mode) or status.st_size > limit:
        raise ValueError(f"is not a file of at most {limit >> 20} MB")
    return path.read_bytes()


@contextmanager
def writing(
    path: Path,
    advice: str = "Make `run_dir` a directory that you can write to",
    then: str = "call fit or start the script again",
) -> Iterator[None]:
    """Turn a failure to write into a CheckpointError."""
    try:
        yield
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0, advice)
        raise CheckpointError(
            f"Could not write {path}: {error.strerror or error}. Nothing that was saved is lost. {advice}, then {then}."
        ) from error


def sync(path: Path) -> None:
    """Wait until a file, or a directory's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (error.errno in _UNSUPPORTED and stat.S_ISDIR(os.fstat(descriptor).st_mode)):
            raise
    finally:
        os.close(descriptor)


def replace(path: Path, content: bytes, keep_as: Path | None = None) -> None:
    """Write a file atomically, so that no reader or crash finds a part of it. `keep_as` renames the old file."""
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}{DRAFT}")
    with writing(path):
        try:
            draft.write_bytes(content)
            sync(draft)
            if keep_as or path.is_dir():
                path.rename(keep_as or damaged_name(path))
            draft.replace(path)
        finally:
            with suppress(OSError):
                draft.unlink()


def damaged_name(path: Path) -> Path:
    """Return an unused name under which to keep a damaged file or folder."""
    return unused_name(path.with_name(f"{path.name}.damaged"))


def unused_name(path: Path) -> Path:
    """Return `path`, with a number after it if it exists."""
    names = (path.with_name(f"{path.name}{number or ''}") for number in count())
    return next(name for name in names if not name.exists())
