"""Turret's private `torch.distributed` groups. They are never the default group, nor visible to it."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from turret import torch_internals
from turret.cuda_graphs import graph_capture
from turret.distributed.environment import variables_set
from turret.distributed.transport.staging_buffers import StagingBuffers
from turret.errors import WorkerError

# Nothing times out here: a callback may take any time, and stalls are the watchdog's job.
FOREVER = timedelta(days=365)
CONNECTING = timedelta(minutes=30)
_NEVER_SENT = 1 << 20  # a tag
_SHORT = 4 << 20  # bytes, up to which Gloo's latency costs more than a copy

# Turret turns all of this off, since it handles NCCL's errors itself, and still has to save after one.
_TORCHS_ERROR_HANDLING = (
    # It ends the process, or aborts collectives unannounced, so that later kernels take their garbage for a result.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING",
    # These end the process too.
    "TORCH_NCCL_ENABLE_MONITORING",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS",
    # After an error, torch's threads would sleep for minutes while they wait for a dump.
    "TORCH_NCCL_DUMP_ON_TIMEOUT",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC",
)


class PeerLostError(WorkerError):
    """The connection to another worker broke."""

    def __init__(self, message: str = "Lost the connection to another worker, which has died.") -> None:
        super().__init__(message)


def gloo(store: dist.Store, index: int, size: int, *, loopback: bool) -> Any:
    """Connect a Gloo group. Off loopback, GLOO_SOCKET_IFNAME picks the interface."""
    interface = "lo" if sys.platform == "linux" else "lo0"
    return torch_internals.gloo_group(store, index, size, interface if loopback else None, CONNECTING, FOREVER)


def sever(group: Any) -> None:
    """Close a Gloo group's connections, and so wake all who wait on them. Gloo does that when a receive times out."""
    for peer in range(group.size()):
        with suppress(RuntimeError):  # at once, for a connection that is closed already
            if peer != group.rank():
                group.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT).wait(timedelta(milliseconds=1))


def nccl(store: dist.Store, index: int, size: int, device: torch.device, *, loopback: bool, blocking: bool) -> Any:
    """Connect an NCCL group. Unless it is `blocking`, each call costs a thread, and can safely be aborted."""
    variables = dict.fromkeys(_TORCHS_ERROR_HANDLING, "0")
    if loopback and "NCCL_SOCKET_IFNAME" not in os.environ:
        variables["NCCL_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(device)
    with variables_set(variables):
        group = torch_internals.nccl_group(store, index, size, FOREVER, blocking=blocking)
        group.allreduce([torch.zeros(1, device=device)]).wait()  # NCCL reads the store at its first use
    return group


def wait(work: Any, *timeout: timedelta) -> None:
    """Wait for a collective. Under NCCL only the stream waits, not the host."""
    try:
        work.wait(*timeout)
    except RuntimeError as error:
        raise PeerLostError(f"Lost the connection to another worker, which has died: {error}") from error


class _CapturedWork:
    """Stands for a collective during a graph capture. It starts, and is waited for, whenever that is played."""

    def __init__(self, recording: graph_capture.GraphCapture, start: Callable[[], Any]) -> None:
        works: list[Any] = []
        recording.later(lambda: works.append(start()))
        self.wait = partial(recording.now, partial(wait_for_all, works))


def _start(collective: Callable[..., Any], *arguments: Any) -> Any:
    def launch() -> Any:
        try:
            return collective(*arguments)
        except dist.DistError as error:  # NCCL has noticed a death before Turret has, or has been aborted
            raise PeerLostError(f"A collective failed, as it does when another worker has died: {error}") from error

    return _CapturedWork(graph_capture.current, launch) if graph_capture.current else launch()


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _are_equal(sizes: list[int]) -> bool:
    return min(sizes) == max(sizes) > 0


def wait_for_all(works: list[Any]) -> None:
    """Wait for each work, and remove it from the list, since a work holds on to its tensors."""
    while works:
        wait(works.pop(0))


class Collectives:
    """The operations that carry gradients and weights. A `start_` method returns the work to `wait` for.

    Methods that take `sizes` make one NCCL call if the sizes are equal, and otherwise may make one per worker. With
    `staging_buffers` they do all their work at once, so they wait for every worker.
    """

    def __init__(self, group: Any, index: int, staging_buffers: StagingBuffers | None, *, on_gloo: bool) -> None:
        self.staging_buffers = staging_buffers
        self._index = index
        self._group = group
        self.on_gloo = on_gloo
        self.are_immediate = staging_buffers is not None  # whether they do their work at once, and return no works
        self.has_aborted = False  # whether collectives may have ended without their results
        self._intact = None if on_gloo else torch.ones((), dtype=torch.bool, device="cpu").pin_memory()

    def start_sum(self, tensor: torch.Tensor) -> Any:
        """Start an all-reduce that sums `tensor` in place, on every worker."""
        return _start(self._group.allreduce, [_real(tensor)])

    def start_sums(self, flat: torch.Tensor, sizes: list[int]) -> list[Any]:
        """Start a reduce-scatter: `flat` has a slice per worker, which is summed in place on that worker alone."""
        works, stretches = [], flat.split_with_sizes(sizes)
        if self.staging_buffers:
            self.staging_buffers.add_up(stretches)
            return []
        if not self.on_gloo and _are_equal(sizes):  # Gloo's reduce-scatter is an all-reduce
            own = stretches[self._index]
            return [_start(torch_internals.reduce_scatter, self._group, _real(own), _real(flat))]
        for worker, stretch in enumerate(stretches):
            if len(stretch):
                options = dist.ReduceOptions()
                options.rootRank = worker
                works.append(_start(self._group.reduce, [_real(stretch)], options))
        return works

    def start_broadcast(self, tensor: torch.Tensor, source: int) -> Any:
        """Start broadcasting `tensor` from worker `source`, in place."""
        options = dist.BroadcastOptions()
        options.rootRank = source
        return _start(self._group.broadcast, [_real(tensor)], options)

    def all_gather(self, rows: torch.Tensor, own: torch.Tensor) -> None:
        """Fill each of `rows` with that worker's `own`."""
        wait(_start(self._group.allgather, [list(rows)], [own]))

    def gather(self, rows: torch.Tensor | None, own: torch.Tensor) -> None:
        """Like `all_gather`, but only the chief has `rows`."""
        options = dist.GatherOptions()
        options.rootRank = 0
        wait(_start(self._group.gather, [] if rows is None else [list(rows)], [own], options))

    def start_sharing(self, flat: torch.Tensor, sizes: list[int]) -> list[Any]:
        """Start an all-gather in place: `flat` has a slice per worker, which that worker sends to all others."""
        stretches = flat.split_with_sizes(sizes)
        if self.staging_buffers:
            self.staging_buffers.share(stretches)
            return []
        own = stretches[self._index]
        if _are_equal(sizes) and not self.on_gloo:
            return [_start(torch_internals.all_gather, self._group, _real(flat), _real(own))]
        if _are_equal(sizes) and flat.is_cpu and flat.nbytes <= _SHORT:  # Gloo's all-gather is slower than either way
            return self.start_all_to_all(own.repeat(len(sizes)), sizes, flat, sizes)
        return [self.start_broadcast(stretch, worker) for worker, stretch in enumerate(stretches) if len(stretch)]

    def start_all_to_all(
        self, sent: torch.Tensor | None, sizes: list[int], received: torch.Tensor, expected: list[int]
    ) -> list[Any]:
        """Scatter the slices of `sent`, whose `sizes` all workers know, and receive a slice from each sender."""
        scattered = sizes if sent is not None else [0] * len(sizes)
        sent = received[:0] if sent is None else sent
        if self.staging_buffers:
            self.staging_buffers.all_to_all(
                sent.split_with_sizes(scattered), received.split_with_sizes(expected), max(sizes)
            )
            return []
        if sent.is_cpu or not self.on_gloo:
            return [_start(self._group.alltoall_base, _real(received), _real(sent), expected, scattered)]
        graph_capture.run(partial(self._all_to_all_on_host, received, sent, expected, scattered))
        return []

    def _all_to_all_on_host(
        self, received: torch.Tensor, sent: torch.Tensor, expected: list[int], scattered: list[int]
    ) -> None:
        staged = torch.empty_like(received, device="cpu")
        wait(self._group.alltoall_base(_real(staged), _real(sent.cpu()), expected, scattered))
        received.copy_(staged)

    def intact(self, device: torch.device) -> torch.Tensor | None:
        """Return a device flag: whether no collective so far was aborted. Only the device will know that in time.

        The flag is cleared before an abort, and copied when the stream reaches it. Gloo raises instead, and gives None.
        """
        if self._intact is None:
            return None
        flag = torch.empty_like(self._intact, device=device)
        graph_capture.run(partial(flag.copy_, self._intact, non_blocking=True))
        return flag

    def has_failed(self) -> bool:
        """Whether NCCL has met an error, after which its kernels wait until they are aborted."""
        return not self.on_gloo and self._group.get_error().name != "SUCCESS"

    def distrust(self) -> None:
        """Mark all further NCCL results as invalid. Safe on any thread."""
        if self._intact is not None:
            self.has_aborted = True
            self._intact.numpy().fill(False)

    def abort(self) -> None:
        """Release whatever waits for a peer, on the host or on the GPU. Safe on any thread."""
        self.distrust()
        sever(self._group) if self.on_gloo else self._group.abort()


class Alone(Collectives):
    """The collectives of sharded weights on a single worker, which has every stretch already."""

    def __init__(self) -> None:
        self.staging_buffers, self.on_gloo, self.are_immediate = None, False, True

    def start_sums(self, flat: torch.Tensor, sizes: list[int]) -> list[Any]:
        return []

    def start_sharing(self, flat: torch.Tensor, sizes: list[int]) -> list[Any]:
        return []

    def start_all_to_all(
        self, sent: torch.Tensor | None, sizes: list[int], received: torch.Tensor, expected: list[int]
    ) -> list[Any]:
        assert sent is not None
        received.copy_(sent)
        return []
