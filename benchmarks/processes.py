"""Starting, watching and ending the processes that a benchmark measures."""

import contextlib
import multiprocessing
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil

T = TypeVar("T")

# Importing torch, and the compiler that the first optimizer pulls in, takes seconds. Children are forked
# from a server that has done both and nothing else, so each starts at once, without a past.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["torch", "torch._dynamo"])


def _run(function: Callable[..., None], *args: Any) -> None:
    def die_with_parent() -> None:
        multiprocessing.parent_process().join()
        os._exit(1)

    threading.Thread(target=die_with_parent, daemon=True).start()
    function(*args)


class Child:
    """Runs `function(pipe, *args)` in a new process. Leaving the `with` block ends its whole family."""

    def __init__(self, function: Callable[..., None], *args: Any, name: str | None = None) -> None:
        self.pipe, other_end = FORKS.Pipe()
        self.process = FORKS.Process(target=_run, args=(function, other_end, *args), name=name)
        self.process.start()
        other_end.close()
        self.handle = psutil.Process(self.process.pid)

    def receive(self) -> Any:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(10)
            raise RuntimeError(f"{self.process.name} ended with status {self.process.exitcode}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self.process.join(0 if error else 30)
        kill(family(self.handle))
        self.process.join()
        self.pipe.close()


def _answer(pipe: Connection, function: Callable[..., object], *args: Any) -> None:
    pipe.send(function(*args))


def call(function: Callable[..., T], *args: Any) -> T:
    """The result of `function(*args)`, computed in a new process."""
    with Child(_answer, function, *args, name=function.__name__) as child:
        return child.receive()


def family(process: psutil.Process) -> list[psutil.Process]:
    """A process and all its descendants."""
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def pss(processes: Iterable[psutil.Process]) -> int:
    """Proportional set size in bytes: a page that n processes share counts 1/n in each.

    PSS misses the pages of a shared-memory file that nobody has touched since they were written, which would
    flatter Turret, so such files count in full. Outside Linux, only a process's private pages count.
    """
    total, shared, files = 0, 0, {}
    for process in processes:
        with contextlib.suppress(OSError, psutil.Error):
            if not psutil.LINUX:
                total += process.memory_full_info().uss
                continue
            root = Path(f"/proc/{process.pid}")
            fields = dict(re.findall(r"(\w+): +(\d+) kB", (root / "smaps_rollup").read_text()))
            total += 1024 * int(fields.get("Pss", 0))
            shared += 1024 * int(fields.get("Pss_Shmem", 0))
            files.update(_memory_files(root))
    return total + max(0, sum(files.values()) - shared)


def _memory_files(root: Path) -> dict[int, int]:
    stats = (fd.stat() for fd in (root / "fd").iterdir() if str(fd.resolve()).startswith("/memfd:"))
    return {stat.st_ino: 512 * stat.st_blocks for stat in stats}


def unevictable(processes: Iterable[psutil.Process]) -> int:
    """Anonymous and shared memory in bytes, on Linux. That leaves out cached files, which the system can drop."""
    anonymous, shared, files = 0, 0, {}
    for process in processes:
        with contextlib.suppress(OSError):
            root = Path(f"/proc/{process.pid}")
            fields = dict(re.findall(r"(\w+):\s+(\d+) kB", (root / "status").read_text()))
            anonymous += 1024 * int(fields.get("RssAnon", 0))
            shared = max(shared, 1024 * int(fields.get("RssShmem", 0)))
            files.update(_memory_files(root))
    return anonymous + max(shared, sum(files.values()))


@contextlib.contextmanager
def sampling(measure: Callable[[], T], interval: float = 0.1) -> Iterator[list[T]]:
    """Fills a list with `measure()` until the block ends. That takes CPU time: time nothing meanwhile."""
    samples, done = [measure()], threading.Event()

    def sample() -> None:
        while not done.wait(interval):
            samples.append(measure())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()
