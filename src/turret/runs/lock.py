"""Let one run at a time hold a directory. The system frees the lock when its process dies."""

import errno
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from turret.errors import CheckpointError, logger
from turret.runs import files

_GRACE_SECONDS = 1.0  # for a killed holder to finish dying

# A POSIX lock is not inherited by forks, such as data loaders, but neither does it keep out its own process.
_held: set[Path] = set()


@contextmanager
def held(directory: Path) -> Iterator[None]:
    """Hold the lock, or raise at once if another run has it."""
    path = directory.resolve() / "lock"
    if path in _held:
        raise _taken(directory, "another trainer in this process")
    with files.writing(path):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    _held.add(path)
    try:
        _acquire(descriptor, directory)
        with suppress(OSError):  # only for the message that another run gets
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
        yield
    finally:
        _held.discard(path)
        os.close(descriptor)


def _acquire(descriptor: int, directory: Path) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    while True:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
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
