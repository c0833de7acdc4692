"""Let one run at a time hold a directory. The system frees the lock when its process dies."""

import errno
import fcntl
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from turret.checkpoint import files, lease
from turret.errors import CheckpointError

_GRACE_SECONDS = 1.0  # for a killed holder to finish dying

_held: dict[Path, int] = {}  # the descriptor of each lock file


def _leave_to_parent() -> None:
    """Close the lock files in a forked child, such as a data loader, which could keep a dead run's lock alive."""
    while _held:
        os.close(_held.popitem()[1])


os.register_at_fork(after_in_child=_leave_to_parent)


@contextmanager
def held(directory: Path) -> Iterator[Callable[[], None]]:
    """Hold the lock, or raise if another run has it. On a file system without locks, hold a lease instead.

    A lease can be lost, so this yields a function to call before each write, which then raises.
    """
    path = directory.resolve() / "lock"
    if path in _held:
        raise lease.in_use(directory, "another trainer in this process")
    with files.writing(path):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    _held[path] = descriptor
    try:
        is_locked, folder = _acquire(descriptor, directory), lease.Folder(directory)
        lease.await_vacancy(folder, dead=())  # the holder may be on a host that has no locks
        if is_locked:
            with suppress(OSError):  # only for the message that another run gets
                if re.fullmatch(rb"(process \d+ on \S*)?", os.pread(descriptor, 400, 0)):  # or it is the user's file
                    os.ftruncate(descriptor, 0)
                    os.write(descriptor, lease.this_process().encode())
            yield lambda: None
        else:
            with _leased(folder) as check:
                yield check
    finally:
        if path in _held:
            os.close(_held.pop(path))


@contextmanager
def _leased(folder: lease.Folder) -> Iterator[Callable[[], None]]:
    own = lease.Lease(folder, folder)
    own.take(on_loss=lambda _: None)  # the next write finds out
    try:
        yield own.check
    finally:
        own.fall_silent()
        with suppress(CheckpointError):  # at worst the next run waits a little
            own.check()
            own.release()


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
    return lease.holder(lease.Folder(directory))


def _acquire(descriptor: int, directory: Path) -> bool:
    """Lock the file, and return True; or return False if the file system has no locks."""
    deadline = time.monotonic() + _GRACE_SECONDS
    while True:
        try:
            # lockf's kind of lock is lost when anything in the process closes the file, as a backup copy does.
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                return False
            if time.monotonic() > deadline:
                other = os.pread(descriptor, 200, 0).decode(errors="replace") or "another process"
                raise lease.in_use(directory, other) from None
            time.sleep(0.05)
        else:
            return True
