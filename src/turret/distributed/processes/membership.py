"""A worker process outlasts its group: when that breaks up, it reports back, and is given a place in the next."""

import os
import select
import signal
import socket
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

import torch

from turret.distributed.environment import MARKER
from turret.distributed.group import WorkerGroup
from turret.distributed.transport.collectives import PeerLostError
from turret.distributed.transport.messages import SocketTransport

_LOOK_MILLISECONDS = 1000


def serve_groups(control: Connection, device_name: str, notes: int, serve: Callable[[WorkerGroup], None]) -> None:
    """Take part in one group after another. This ends only with an error of this worker's own."""
    device = torch.device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.zeros(1, device=device).item()  # a GPU that is out of order shows before anyone counts on it
    while True:
        control.send(None)
        index, size = control.recv()
        link = socket.socket(fileno=recv_handle(control))
        link.setblocking(True)
        link.set_inheritable(False)
        os.environ[MARKER] = str(index)
        _take_part(WorkerGroup(device, index, size, SocketTransport(index, {0: link})), link, notes, serve)


def _take_part(group: WorkerGroup, link: socket.socket, notes: int, serve: Callable[[WorkerGroup], None]) -> None:
    def watch() -> None:
        hang_up = select.poll()
        hang_up.register(link, 0)
        while not hang_up.poll(_LOOK_MILLISECONDS):
            group.look_for_failure()
        group.abandon()

    signal.signal(signal.SIGTERM, lambda number, _: setattr(group, "signal", number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    watcher = threading.Thread(target=watch, name="turret-link", daemon=True)
    watcher.start()
    try:
        group.connect()
        serve(group)
    except Exception as error:
        if not (group.lost or isinstance(error, PeerLostError)):
            raise
        os.write(notes, traceback.format_exc().encode(errors="replace"))
    group.transport.hang_up()
    watcher.join()
    group.close()
