"""Turret's private `torch.distributed` groups. They are never the default group, nor visible to it."""

import os
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from turret import torch_internals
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


class Collectives:
    """The operations that carry gradients and weights. A `start_` one returns the work to `wait` for."""

    def __init__(self, group: Any, *, on_gloo: bool) -> None:
        self._group = group
        self.on_gloo = on_gloo

    def start_sum(self, tensor: torch.Tensor, owner: int | None = None) -> Any:
        """In place: on every worker, or only on its `owner`."""
        if owner is None:
            return self._group.allreduce([_real(tensor)])
        options = dist.ReduceOptions()
        options.rootRank = owner
        return self._group.reduce([_real(tensor)], options)

    def start_broadcast(self, tensor: torch.Tensor, source: int) -> Any:
        """In place."""
        options = dist.BroadcastOptions()
        options.rootRank = source
        return self._group.broadcast([_real(tensor)], options)

    def all_gather(self, rows: torch.Tensor, own: torch.Tensor) -> None:
        """Fill each of `rows` with that worker's `own`."""
        wait(self._group.allgather([list(rows)], [own]))

    def start_all_to_all(
        self, sent: torch.Tensor, sent_sizes: list[int], received: torch.Tensor, sizes: list[int]
    ) -> Any:
        """Deal consecutive stretches of `sent` to the workers, and receive a stretch from each."""
        if sent.is_cpu or not self.on_gloo:
            return self._group.alltoall_base(_real(received), _real(sent), sizes, sent_sizes)
        staged = torch.empty_like(received, device="cpu")
        wait(work := self.start_all_to_all(sent.cpu(), sent_sizes, staged, sizes))
        received.copy_(staged)
        return work

    def abort(self) -> None:
        """Release a GPU that waits for a dead peer. Gloo notices by itself, when the socket closes."""
        if not self.on_gloo:
            self._group.abort()
