"""One worker process, as the chief sees it."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from subprocess import Popen

import torch

from turret.distributed.environment import MARKER
from turret.distributed.group import WorkerGroup
from turret.distributed.processes import child

KEEPER = "turret-keeper"
_POLL_SECONDS = 0.1
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "import turret.distributed.processes.child as child; child.main(sys.argv[2])"
)


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
    return pair


class WorkerProcess:
    """A process that imports `modules`, and then runs `entry` in each group that it is given a place in.

    `on_news` is called on another thread when it has become ready for a group, or has died.
    """

    def __init__(
        self,
        index: int,
        device: torch.device,
        entry: Callable[[WorkerGroup], None],
        modules: list[str],
        on_news: Callable[["WorkerProcess"], None],
    ) -> None:
        self.index = index  # in its latest group
        self.device = device
        self.is_dead = self.is_dismissed = False
        self._places = self._reports = 0  # how often it was given a place, and has reported being ready for one
        self._notes = tempfile.TemporaryFile()  # noqa: SIM115 - for its stacks and tracebacks, as long as it lives
        self._read = 0
        own, theirs = _socket_pair()
        self._control = Connection(own.detach())
        started: Future[Popen[bytes]] = Future()
        arguments = theirs, entry, modules, on_news, started
        self._keeper = threading.Thread(target=self._keep, args=arguments, name=KEEPER, daemon=True)
        self._keeper.start()
        self.popen = started.result()

    def _keep(
        self,
        theirs: socket.socket,
        entry: Callable[[WorkerGroup], None],
        modules: list[str],
        on_news: Callable[["WorkerProcess"], None],
        started: Future[Popen[bytes]],
    ) -> None:
        """Start the process and watch it until it dies, since Linux ties its life to the thread that started it."""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, child.STACK_SIGNAL])
        try:
            with theirs:
                popen = self._start(theirs.fileno(), entry)
        except BaseException as error:
            started.set_exception(error)
            return
        with suppress(OSError):
            self._control.send(modules)
        started.set_result(popen)
        with suppress(OSError, EOFError):
            while popen.poll() is None:  # a fork of it may hold the socket open
                if self._control.poll(_POLL_SECONDS):
                    self._control.recv()
                    self._reports += 1
                    on_news(self)
        popen.wait()
        self.is_dead = True
        on_news(self)

    def _start(self, control: int, entry: Callable[[WorkerGroup], None]) -> Popen[bytes]:
        arguments = {
            "chief": os.getpid(),
            "device": str(self.device),
            "control": control,
            "notes": self._notes.fileno(),
            "entry": (entry.__module__, entry.__name__),
        }
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]  # such as -O
        return Popen(
            [sys.executable, *flags, "-u", "-c", _BOOT, json.dumps(list(map(str, sys.path))), json.dumps(arguments)],
            stdin=subprocess.DEVNULL,
            pass_fds=(control, self._notes.fileno()),
            env={**os.environ, MARKER: str(self.index)},
        )

    @property
    def has_started(self) -> bool:
        return self._reports > 0

    @property
    def is_ready(self) -> bool:
        return self._reports > self._places and not self.is_dead

    def give_place(self, index: int, size: int) -> socket.socket:
        """Make the process worker `index` of `size`, and return the socket to it. It need not be ready yet."""
        own, theirs = _socket_pair()
        if self.has_started:
            self.new_notes()
        self.index, self._places = index, self._places + 1
        with theirs, suppress(OSError):  # if it has died, the link will say so
            self._control.send((index, size))
            send_handle(self._control, theirs.fileno(), self.popen.pid)
        return own

    def new_notes(self) -> str:
        text = os.pread(self._notes.fileno(), 1 << 20, self._read)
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

    def dismiss(self) -> None:
        """Kill the process without counting that as a failure. It holds nothing that the chief needs."""
        self.is_dismissed |= not self.is_dead
        self.popen.kill()

    def close(self) -> None:
        self.dismiss()
        if threading.current_thread().name != KEEPER:  # the collector may run a finalizer on a keeper thread
            self._keeper.join()
            self._control.close()
            self._notes.close()
