"""End a child process when its parent ends, however that happens."""

import ctypes
import multiprocessing
import os
import shutil
import signal
import sys
import threading
import time

_PR_SET_PDEATHSIG = 1


def die_with(parent: int) -> None:
    """On Linux the kernel does it, even if this process is stuck, when the thread that started it ends."""
    if sys.platform != "linux":
        leave_after(parent)
        return
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def leave_after(parent: int) -> None:
    """For a fork, which may outlive the thread that made it, and has a temporary folder to remove."""
    threading.Thread(target=_poll, args=(parent,), name="turret-lifeline", daemon=True).start()


def _poll(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    # It holds the socket through which tensors were handed over.
    if folder := multiprocessing.current_process()._config.get("tempdir"):  # type: ignore[attr-defined]
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
