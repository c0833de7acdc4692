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

from turret.distributed.environment import MARKER
from turret.distributed.processes.lifeline import die_with

STACK_SIGNAL = signal.SIGUSR2


def _refuse_breakpoint(*_arguments: object, **_options: object) -> None:
    raise RuntimeError(
        f"breakpoint() was reached on worker {os.environ[MARKER]}, which has no terminal. Debug with devices=1: with "
        "the same `towers` it makes the same run, all in your own process."
    )


def main(arguments: str) -> None:
    """Join one group after another, as the chief says, and hand each to the function named in `arguments`."""
    given = json.loads(arguments)
    die_with(given["chief"])
    for descriptor in (given["control"], given["notes"]):
        os.set_inheritable(descriptor, False)
    faulthandler.enable(given["notes"])
    faulthandler.register(STACK_SIGNAL, given["notes"])
    # The chief started this process with these signals blocked. A terminal's reach the chief too, which decides.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGTERM])  # that one waits until there is a group to tell

    if os.environ.get("PYTHONBREAKPOINT", "") == "":
        sys.breakpointhook = _refuse_breakpoint

    try:
        control, environment = Connection(given["control"]), dict(os.environ)
        del environment[MARKER]
        modules = control.recv()

        from turret.distributed.processes import interpreter_state, membership

        interpreter_state.chiefs_environment.update(environment)
        module, function = given["entry"]
        serve = getattr(importlib.import_module(module), function)
        for name in modules:  # now, rather than while the others wait
            with suppress(Exception):
                importlib.import_module(name)
        membership.serve_groups(control, given["device"], given["notes"], serve)
    except BaseException:
        with suppress(OSError):
            os.write(given["notes"], traceback.format_exc().encode(errors="replace"))
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(1)  # a thread stuck in a collective must not keep the process alive
