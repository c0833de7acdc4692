"""Start worker processes, watch them, and end them."""

import json
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection

import torch

from turret.cluster.group import WorkerGroup
from turret.cluster.processes import child
from turret.cluster.transport.messages import SocketTransport
from turret.errors import TurretError, WorkerError

_POLL_SECONDS = 0.1
_ANSWER_SECONDS = 3.0  # for a worker to print its stack
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "import turret.cluster.processes.child as child; child.main(sys.argv[2])"
)


class _Process:
    """One worker process, its link, and the file in which it leaves stacks and tracebacks."""

    def __init__(self, index: int, devices: list[torch.device], entry: Callable[[WorkerGroup], None]) -> None:
        self.index = index
        self.socket, theirs = socket.socketpair()
        self.socket.setblocking(True)
        theirs.setblocking(True)
        self.notes = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process
        arguments = {
            "chief": os.getpid(),
            "index": index,
            "size": len(devices),
            "device": str(devices[index]),
            "link": theirs.fileno(),
            "notes": self.notes.fileno(),
            "entry": (entry.__module__, entry.__name__),
        }
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]  # such as -O
        path = json.dumps(list(map(str, sys.path)))
        with theirs:
            self.popen = subprocess.Popen(
                [sys.executable, *flags, "-u", "-c", _BOOT, path, json.dumps(arguments)],
                stdin=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), self.notes.fileno()),
                env={**os.environ, child.MARKER: str(index)},
            )
        self._read = 0

    def new_notes(self) -> str:
        text = os.pread(self.notes.fileno(), 1 << 20, self._read)
        self._read += len(text)
        return text.decode(errors="replace")

    def obituary(self) -> str:
        status = self.popen.returncode
        how = f"exited with status {status}"
        if status < 0:
            names = {int(known): known.name for known in signal.Signals}
            how = f"was killed by {names.get(-status, f'signal {-status}')}"
        if status == -signal.SIGKILL:
            how += " (if nobody killed it, the system ran out of memory: raise `towers` or lower `devices`)"
        return f"Worker {self.index} (pid {self.popen.pid}) {how}.\n{self.new_notes()}".rstrip()


class WorkerProcesses:
    """The processes of workers 1 and up. When one dies, the rest are killed and `group` is abandoned."""

    def __init__(self, devices: list[torch.device], entry: Callable[[WorkerGroup], None]) -> None:
        """Start the processes, each to run `entry`, and return without waiting for them."""
        if child.MARKER in os.environ:
            raise TurretError(
                "A worker tried to start workers of its own: it imported a module that trains when imported. "
                'Move that module\'s training under `if __name__ == "__main__":`.'
            )
        self.environment = dict(os.environ)  # as far as the workers know it
        self._processes: list[_Process] = []
        # Not an Event, whose lock a finalizer that the collector runs on the supervisor's thread would wait for.
        self._closing: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._cause: str | None = None
        self._connected = False
        started: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._supervise, args=(devices, entry, started), name="turret-supervisor", daemon=True
        )
        self._thread.start()
        try:
            started.result()
        except OSError as error:
            raise WorkerError(f"Could not start {len(devices) - 1} worker(s): {error}.") from error
        except BaseException:
            self._closing.put(None)
            raise

    def connect(self) -> None:
        """Wait until the workers are up."""
        if not self._connected:
            self.group.connect()
            self._connected = True

    def _supervise(
        self, devices: list[torch.device], entry: Callable[[WorkerGroup], None], started: Future[None]
    ) -> None:
        # Workers are started from this thread because Linux ties their lives to it, not to the process.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, child.STACK_SIGNAL])
        try:
            for index in range(1, len(devices)):
                self._processes.append(_Process(index, devices, entry))
            links = {process.index: Connection(os.dup(process.socket.fileno())) for process in self._processes}
            self.group = WorkerGroup(devices[0], 0, len(devices), SocketTransport(0, links))
        except BaseException as error:
            self._kill()
            started.set_exception(error)
            return
        started.set_result(None)
        while True:
            with suppress(queue.Empty):
                self._closing.get(timeout=_POLL_SECONDS)
                break
            dead = [process for process in self._processes if process.popen.poll() is not None]
            if dead:
                first = min(dead, key=lambda process: process.popen.returncode == child.PEER_LOST)
                self._cause = self._cause or first.obituary()
                break
        self._kill()
        self.group.abandon()

    def _kill(self) -> None:
        for process in self._processes:
            process.popen.kill()
        for process in self._processes:
            with suppress(OSError):
                process.socket.shutdown(socket.SHUT_RDWR)
            process.popen.wait()

    def cause_of_loss(self) -> str | None:
        """Why the group was lost. A link breaks a moment before its process can be seen to have died."""
        self._thread.join(2)
        return self._cause

    def stacks(self) -> dict[int, list[str]]:
        """The stack of each thread of each worker, the main one last; none for a worker that does not answer."""
        dumps = {process.index: "" for process in self._processes}
        deadline = time.monotonic() + _ANSWER_SECONDS
        try:
            for process in self._processes:
                process.new_notes()
                process.popen.send_signal(child.STACK_SIGNAL)
            while time.monotonic() < deadline and not all("in <module>\n" in dump[-12:] for dump in dumps.values()):
                time.sleep(_POLL_SECONDS)
                for process in self._processes:
                    dumps[process.index] += process.new_notes()
        except (OSError, ValueError):  # closed meanwhile
            return {}
        return {
            index: [block.partition("\n")[2] for block in dump.strip().split("\n\n") if block]
            for index, dump in dumps.items()
        }

    def give_up(self, cause: str) -> None:
        """Kill the workers, and wait until the group is abandoned. Safe on any thread."""
        self._cause = cause
        self._closing.put(None)
        self._thread.join()

    def close(self) -> None:
        """Kill the workers and wait for them. They hold nothing that the chief lacks."""
        self._closing.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()
            self.group.close()
            for process in self._processes:
                process.socket.close()
                process.notes.close()
