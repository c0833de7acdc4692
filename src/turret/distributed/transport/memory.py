"""Memory that several processes map, and that vanishes with the last of them."""

import mmap
import os
import socket
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # lets a private map exceed the machine's memory


class Segment:
    """An anonymous file that other processes on this host can open at `path`.

    On Linux it is a memfd: the size of /dev/shm does not limit it, and no kill can leave it behind.
    Elsewhere it is a temporary file, which `hide` unlinks once everyone has it open.
    """

    def __init__(self) -> None:
        self.named = not hasattr(os, "memfd_create")
        if self.named:
            self.fd, self.path = tempfile.mkstemp(prefix="turret-")
        else:
            self.fd = os.memfd_create("turret")
            self.path = f"/proc/{os.getpid()}/fd/{self.fd}"
        weakref.finalize(self, os.close, self.fd)
        self.hide = weakref.finalize(self, _unlink, self.path if self.named else None)


def _unlink(path: str | None) -> None:
    if path:
        with suppress(OSError):
            os.unlink(path)


class Map(mmap.mmap):
    """A mapping that can keep its segment open."""

    segment: Segment | None = None


def map_file(path: str, *, private: bool = False) -> Map:
    """Map a whole file. Writes to a `private` map stay in this process."""
    fd = os.open(path, os.O_RDONLY if private else os.O_RDWR)
    try:
        return Map(fd, 0, flags=mmap.MAP_PRIVATE | _NORESERVE if private else mmap.MAP_SHARED)
    finally:
        os.close(fd)


def host() -> str:
    """A name that two processes share when they can open each other's segments and use loopback."""
    parts = [socket.gethostname(), str(os.getuid())]
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        parts += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net")]
    return " ".join(parts)
