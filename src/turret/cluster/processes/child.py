"""The start of a worker process. It ties itself to the chief before the slow import of torch."""

import faulthandler
import importlib
import json
import os
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from turret.cluster.processes.lifeline import die_with

PEER_LOST = 75  # the exit status of a worker that only noticed another's death
STACK_SIGNAL = signal.SIGUSR2
MARKER = "TURRET_WORKER"


def _refuse_breakpoint(*_arguments: object, **_options: object) -> None:
    raise RuntimeError(
        f"breakpoint() was reached on worker {os.environ[MARKER]}, which has no terminal. Debug with devices=1: with "
        "the same `towers` it makes the same run, all in your own process."
    )


def main(arguments: str) -> None:
    """Join the group, and hand it to the function named in `arguments`."""
    given = json.loads(arguments)
    die_with(given["chief"])
    for descriptor in (given["link"], given["notes"]):
        os.set_inheritable(descriptor, False)
    faulthandler.enable(given["notes"])
    faulthandler.register(STACK_SIGNAL, given["notes"])
    # The chief started this process with these blocked. Ctrl-C reaches the chief too, which decides.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])

    if os.environ.get("PYTHONBREAKPOINT", "") == "":
        sys.breakpointhook = _refuse_breakpoint

    import torch

    from turret.cluster.group import WorkerGroup
    from turret.cluster.transport.collectives import PeerLostError
    from turret.cluster.transport.messages import SocketTransport

    status = 0
    try:
        device, index = torch.device(given["device"]), given["index"]
        if device.type == "cuda":
            torch.cuda.set_device(device)
        group = WorkerGroup(device, index, given["size"], SocketTransport(index, {0: Connection(given["link"])}))
        signal.signal(signal.SIGTERM, lambda number, _: setattr(group, "signal", number))
        module, function = given["entry"]
        serve = getattr(importlib.import_module(module), function)
        group.connect()
        serve(group)
    except BaseException as error:
        with suppress(OSError):
            os.write(given["notes"], traceback.format_exc().encode(errors="replace"))
        status = PEER_LOST if isinstance(error, PeerLostError) else 1
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(status)  # a thread stuck in a collective must not keep the process alive
