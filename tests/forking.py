"""Start workers as forks of a process that has imported torch, which takes milliseconds instead of seconds.

Each is a real process, and a child of its chief, so it is killed and waited for as usual. Linux only.
"""

import ctypes
import fcntl
import gc
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from functools import cache
from types import ModuleType

_PR_SET_CHILD_SUBREAPER = 36
_READ_AT_THE_START = ("PYTHON", "OMP_", "MALLOC_", "STANDIN_")  # variables, of which each choice gets its own server
_one_at_a_time = threading.Lock()
servers = []


class ForkedPopen(subprocess.Popen):
    """In place of the Popen of `python [flags] -c code arguments`."""

    def __init__(self, args, *, stdin, pass_fds, env):
        assert stdin == subprocess.DEVNULL
        self._python, self._descriptors = tuple(args[: args.index("-c")]), [1, 2, *pass_fds]
        self._request = pickle.dumps((args[args.index("-c") + 1 :], env, os.getcwd(), self._descriptors))
        super().__init__(args)

    def _execute_child(self, *_arguments):
        prctl = ctypes.CDLL(None).prctl
        with _one_at_a_time:
            variables = frozenset(item for item in os.environ.items() if item[0].startswith(_READ_AT_THE_START))
            link = _server(self._python, variables)
            prctl(_PR_SET_CHILD_SUBREAPER, 1)  # the worker is orphaned at once, and so becomes this process's child
            try:
                socket.send_fds(link, [self._request], self._descriptors)
                self.pid, self._child_created = int(link.recv(32)), True
            finally:
                prctl(_PR_SET_CHILD_SUBREAPER, 0)


@cache
def _server(python, _variables):
    """The link to a process that ends when the link does."""
    own, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    own.setblocking(True)
    with theirs:
        servers.append(subprocess.Popen([*python, __file__], stdin=theirs))
    return own


def _serve():
    """Returns only in a new worker, with the request for it and the descriptors that came with that."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGUSR2])  # as a chief does
    del sys.path[0]  # this folder
    for name in ("turret.worker.commands", "torch._dynamo"):  # an optimizer's first step imports the latter
        importlib.import_module(name)
    gc.freeze()
    link, nothing = socket.socket(fileno=os.dup(0)), os.open(os.devnull, os.O_RDWR)
    link.setblocking(True)
    for descriptor in range(3):
        os.dup2(nothing, descriptor)
    while True:
        request, received, _, _ = socket.recv_fds(link, 1 << 18, 8)
        if not request:
            os._exit(0)
        pids, pids_in = os.pipe()
        if not (parent := os.fork()):
            parent = os.getpid()
            if worker := os.fork():
                os.write(pids_in, b"%d" % worker)
                os._exit(0)
            while os.getppid() == parent:  # a worker whose parent is not its chief takes that for dead
                os.sched_yield()
            for descriptor in (link.detach(), nothing, pids, pids_in):
                os.close(descriptor)
            return pickle.loads(request), received
        os.waitpid(parent, 0)
        link.send(os.read(pids, 32))
        for descriptor in (pids, pids_in, *received):
            os.close(descriptor)


def _become_worker(request, received):
    """Returns the code to run."""
    (code, *arguments), variables, folder, descriptors = request
    spare = [fcntl.fcntl(each, fcntl.F_DUPFD, max(descriptors + received) + 1) for each in received]
    for each in received:
        os.close(each)
    for each, descriptor in zip(spare, descriptors, strict=True):
        os.dup2(each, descriptor)
        os.close(each)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    sys.argv[:], sys.modules["__main__"] = ["-c", *arguments], ModuleType("__main__")
    sys.modules["numpy"].random.seed()
    return code


if __name__ == "__main__":
    exec(_become_worker(*_serve()), vars(sys.modules["__main__"]))
