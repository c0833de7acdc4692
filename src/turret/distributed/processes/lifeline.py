"""End a child process when its parent ends, however that happens."""

import ctypes
import multiprocessing.connection
import os
import secrets
import signal
import sys
import threading
import time

_PR_SET_PDEATHSIG = 1


def die_with(parent: int) -> None:
    """End this process with `parent`. On Linux the kernel kills it, even if stuck, when its starting thread ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    else:
        threading.Thread(target=_poll, args=(parent,), daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


def leave_no_sockets() -> None:
    """Hand tensors over through a socket that is no file, since a killed fork could not remove its folder.

    Peers still have to know the process's key.
    """
    if sys.platform == "linux":
        vars(multiprocessing.connection)["arbitrary_address"] = lambda _family: f"\0turret-{secrets.token_hex(8)}"


def _poll(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
