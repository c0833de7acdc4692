"""Turret's private `torch.distributed` groups. They are never the default group, nor visible to it."""

import os
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from turret import torch_internals
from turret.cluster.transport.trays import Trays
from turret.errors import WorkerError

# Nothing times out here: a callback may take any time, and stalls are the watchdog's job.
FOREVER = timedelta(days=365)
CONNECTING = timedelta(minutes=30)


class PeerLostError(WorkerError):
    """The connection to another worker broke."""

    def __init__(self, message: str = "Lost the connection to another worker, which has died.") -> None:
        super().__init__(message)


def gloo(store: dist.Store, index: int, size: int, *, loopback: bool) -> Any:
    """Connect a Gloo group. Off loopback, GLOO_SOCKET_IFNAME picks the interface."""
    interface = "lo" if sys.platform == "linux" else "lo0"
    return torch_internals.gloo_group(store, index, size, interface if loopback else None, CONNECTING, FOREVER)


def nccl(store: dist.Store, index: int, size: int, device: torch.device, *, loopback: bool) -> Any:
    """Connect an NCCL group."""
    if loopback:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")  # by default a dead peer aborts this process
    torch.cuda.set_device(device)
    group = torch_internals.nccl_group(store, index, size, FOREVER)
    group.allreduce([torch.zeros(1, device=device)]).wait()  # NCCL reads the store at its first use
    return group


def wait(work: Any, *timeout: timedelta) -> None:
    """Wait for a collective. Under NCCL only the stream waits, not the host."""
    try:
        work.wait(*timeout)
    except RuntimeError as error:
        raise PeerLostError(f"Lost the connection to another worker, which has died: {error}") from error


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def wait_for_all(works: list[Any]) -> None:
    """Empty the list, since a work holds on to its tensors."""
    while works:
        wait(works.pop(0))


class Collectives:
    """The operations that carry gradients and weights. A `start_` one returns the work to `wait` for.

    With `trays`, `start_sharing` and `start_all_to_all` do all their work at once, so they wait for every worker.
    """

    def __init__(self, group: Any, trays: Trays | None, *, on_gloo: bool) -> None:
        self.trays = trays
        self._group = group
        self.on_gloo = on_gloo

    def start_sum(self, tensor: torch.Tensor) -> Any:
        """In place, on every worker."""
        return self._group.allreduce([_real(tensor)])

    def start_sums(self, flat: torch.Tensor, sizes: list[int]) -> list[Any]:
        """`flat` has a stretch for each worker. Sum each in place, on that worker alone."""
        works = []
        for worker, stretch in enumerate(flat.split_with_sizes(sizes)):
            if len(stretch):
                options = dist.ReduceOptions()
                options.rootRank = worker
                works.append(self._group.reduce([_real(stretch)], options))
        return works

    def start_broadcast(self, tensor: torch.Tensor, source: int) -> Any:
        """In place."""
        options = dist.BroadcastOptions()
        options.rootRank = source
        return self._group.broadcast([_real(tensor)], options)

    def all_gather(self, rows: torch.Tensor, own: torch.Tensor) -> None:
        """Fill each of `rows` with that worker's `own`."""
        wait(self._group.allgather([list(rows)], [own]))

    def start_sharing(self, flat: torch.Tensor, sizes: list[int]) -> list[Any]:
        """`flat` has a stretch for each worker. Give every worker each worker's own."""
        stretches = flat.split_with_sizes(sizes)
        if self.trays:
            self.trays.share(stretches)
            return []
        return [self.start_broadcast(stretch, worker) for worker, stretch in enumerate(stretches) if len(stretch)]

    def start_all_to_all(
        self, sent: torch.Tensor | None, sizes: list[int], received: torch.Tensor, expected: list[int]
    ) -> list[Any]:
        """Deal out the stretches of `sent`, whose `sizes` all workers know, and receive a stretch from each sender."""
        dealt = sizes if sent is not None else [0] * len(sizes)
        sent = received[:0] if sent is None else sent
        if self.trays:
            self.trays.all_to_all(sent.split_with_sizes(dealt), received.split_with_sizes(expected), max(sizes))
            return []
        if sent.is_cpu or not self.on_gloo:
            return [self._group.alltoall_base(_real(received), _real(sent), expected, dealt)]
        staged = torch.empty_like(received, device="cpu")
        wait(self._group.alltoall_base(_real(staged), _real(sent.cpu()), expected, dealt))
        received.copy_(staged)
        return []

    def abort(self) -> None:
        """Release a GPU that waits for a dead peer. Gloo notices by itself, when the socket closes."""
        if not self.on_gloo:
            self._group.abort()
