"""Let one run at a time hold a directory. The system frees the lock when its process dies."""

import errno
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from turret.checkpoint import files
from turret.errors import CheckpointError, logger

_GRACE_SECONDS = 1.0  # for a killed holder to finish dying

_held: dict[Path, int] = {}  # the descriptor of each lock file


def _leave_to_parent() -> None:
    """Close the lock files in a forked child, such as a data loader, which could keep a dead run's lock alive."""
    while _held:
        os.close(_held.popitem()[1])


os.register_at_fork(after_in_child=_leave_to_parent)


@contextmanager
def held(directory: Path) -> Iterator[None]:
    """Hold the lock, or raise at once if another run has it."""
    path = directory.resolve() / "lock"
    if path in _held:
        raise _taken(directory, "another trainer in this process")
    with files.writing(path):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    _held[path] = descriptor
    try:
        _acquire(descriptor, directory)
        with suppress(OSError):  # only for the message that another run gets
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
        yield
    finally:
        if path in _held:
            os.close(_held.pop(path))


def holder(directory: Path) -> str | None:
    """Return who holds the lock, or None. This probe locks briefly, which a run that is starting waits out."""
    path = directory.resolve() / "lock"
    if path in _held:
        return "this process"
    with suppress(OSError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (PermissionError, BlockingIOError):
            return file.read(200).decode(errors="replace") or "another process"
    return None


def _acquire(descriptor: int, directory: Path) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    while True:
        try:
            # lockf's kind of lock is lost when anything in the process closes the file, as a backup copy does.
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                logger.warning(
                    "%s cannot be locked (%s), so nothing keeps a second run out.", directory, error.strerror
                )
                return
            if time.monotonic() > deadline:
                raise _taken(
                    directory, os.pread(descriptor, 200, 0).decode(errors="replace") or "another process"
                ) from None
            time.sleep(0.05)
        else:
            return


def _taken(directory: Path, holder: str) -> CheckpointError:
    return CheckpointError(f"{directory} is in use by {holder}. Stop that run, or choose another `run_dir`.")
