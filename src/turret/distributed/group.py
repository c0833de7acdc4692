"""One worker's handle on all the workers. Every worker calls a collective method, in the same order."""

import io
import marshal
import mmap
import os
import pickle
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar

import torch

from turret.disk import scratch
from turret.distributed import devices
from turret.distributed.clock import Clock
from turret.distributed.processes.liveness import Liveness
from turret.distributed.transport import collectives, memory, shipping, tree
from turret.distributed.transport.collectives import Collectives, PeerLostError
from turret.distributed.transport.mailbox import Mailbox, TreeMailbox, find_fence
from turret.distributed.transport.messages import Transport
from turret.distributed.transport.shipping import Serialized
from turret.distributed.transport.staging_buffers import StagingBuffers
from turret.errors import TurretError
from turret.seeding import CPU

T = TypeVar("T")
E = TypeVar("E", bound=BaseException)

_PIECE = 16 << 20  # bytes of a tensor that pass along a link at once
_LEAVING_SECONDS = 30.0
_CANONICAL = 2  # the last version of marshal that gives equal values the same bytes


def _manifest(serialized: Serialized) -> bytes:
    """Return a message that holds each storage's size and whether it is on a GPU or in a file, then the pickle."""
    heads = [(len(storage), storage.is_cuda, bool(scratch.folder_of(storage))) for storage in serialized.storages]
    return marshal.dumps(heads) + serialized.message


class WorkerGroup:
    """Worker `index` of `size`. The chief is worker 0, and a group of one needs no transport."""

    def __init__(self, device: torch.device, index: int = 0, size: int = 1, transport: Transport | None = None) -> None:
        self.device = device
        self.index = index
        self.size = size
        self.clock = Clock(device)
        self.one_host = True
        self.folder: Path | None = None  # where tensors arrive that the sender has in scratch files
        self.survives = False  # on the chief: whether the job goes on after a death
        self.lost = False  # set from another thread when a worker dies
        self.beats = 0  # rises whenever the workers are seen to make progress
        self.busy = False  # whether this worker is carrying out a command, and so should make progress
        self.signal = 0  # the signal that has asked this worker to stop
        self.shared_error: BaseException | None = None
        # While this is set, the chief needs nothing more of the others, and goes on alone if one of them is lost.
        self.finishing = False
        self.is_cut_off = False  # whether the chief has given up the others, by `go_alone`
        self._transport = transport
        self._mailbox: Mailbox | None = None
        self._tree: TreeMailbox | None = None
        self._barrier: Mailbox | TreeMailbox | None = None
        self._collectives: Collectives | None = None
        self._liveness: Liveness | None = None
        self.on_nccl = self._all_on_cpu = False

    @property
    def transport(self) -> Transport:
        if self._transport is None:
            raise PeerLostError
        return self._transport

    def connect(self) -> None:
        """Find out where the others are, and take the quickest way to them. Collective."""
        try:
            find_fence()
            fenced = True
        except OSError:
            fenced = False
        hosts, gpus, fences = zip(*self.exchange((memory.host(), devices.identity(self.device), fenced)), strict=True)
        self.one_host = len(set(hosts)) == 1
        self.on_nccl = "cpu" not in gpus and len(set(gpus)) == self.size
        self._all_on_cpu = set(gpus) == {"cpu"}
        kinds = (Mailbox, TreeMailbox) if all(fences) else ()
        flat, branched = [self.shared_memory(kind.bytes_needed(self.size)) for kind in kinds] or (None, None)
        if flat is not None and branched is not None:  # otherwise all waiting is on sockets, which close
            self._watch_peers()
            place = self.index, self.size, self.size > devices.cores(), self.check
            self._mailbox, self._tree = Mailbox(flat, *place), TreeMailbox(branched, *place)
            self._barrier = self._mailbox if self.size == 2 else self._tree

    def _watch_peers(self) -> None:
        segment = None if self.index else memory.Segment()
        path = self.transport.broadcast(segment.path.encode() if segment else b"").decode()
        liveness = Liveness(path, self.index, self.size, segment)
        self.transport.exchange(b"")
        self._liveness = liveness
        if segment:
            segment.hide()

    def check(self) -> None:
        """Raise if a worker has died."""
        if self.lost:
            raise PeerLostError
        if self._liveness and (absent := self._liveness.absent()):
            raise PeerLostError(f"Lost the connection to worker {absent[0]}, which has died or left.")

    def check_intact(self) -> None:
        """Raise if what the host has read from the GPU so far may have come out of an aborted collective."""
        if self._collectives and self._collectives.has_aborted:
            raise PeerLostError

    def intact(self) -> torch.Tensor | None:
        """Under NCCL, a flag on the device: whether no collective that is queued so far has been aborted."""
        return self._collectives.intact(self.device) if self._collectives else None

    def look_for_failure(self) -> None:
        """Abandon the group if NCCL has failed. Another thread polls this, since NCCL wakes nobody at an error."""
        if (under_way := self._collectives) and not self.lost and under_way.has_failed():
            self.abandon()

    def abandon(self) -> None:
        """Wake whatever waits for the others, and tell them. Safe on any thread."""
        self.lost, under_way, transport = True, self._collectives, self._transport
        if under_way:
            under_way.distrust()
        if transport:
            transport.hang_up()  # first, since NCCL's abort may wait until the others abort too
        if under_way:
            under_way.abort()

    def go_alone(self) -> None:
        """On the chief: give up the other workers. While it is `finishing`, it then acts as a group of one."""
        self.is_cut_off = True
        self.abandon()

    def await_departure(self) -> bool:
        """After `go_alone`: wait for the others to stop writing to shared memory, and return whether they have."""
        return self._liveness is not None and self._liveness.await_all_gone(_LEAVING_SECONDS)

    def leave_memory(self) -> None:
        """Say at once that this worker will write no more to shared memory."""
        if self._liveness:
            self._liveness.leave()

    def close(self) -> None:
        if self._collectives and (self.on_nccl or self.lost):
            self._collectives.abort()
        self._collectives = None  # before its store goes
        if self._transport:
            self._transport.close()
        self.leave_memory()
        self._transport = self._mailbox = self._tree = self._barrier = self._liveness = None

    def send(self, worker: int, value: Any) -> None:
        """Send any picklable value along one link. Large tensors follow the pickle, with no copy made."""
        serialized = shipping.pack(value, CPU)
        self.transport.send(worker, _manifest(serialized) if serialized.storages else serialized.message)
        for storage in serialized.storages:
            self._give(storage, partial(self.transport.send_memory, worker))

    def receive(self, worker: int) -> Any:
        """Receive a value that `send` has sent, or a bare pickle from the transport."""
        message = self.transport.receive(worker)
        self.beats += 1
        if message.startswith(pickle.PROTO):
            return pickle.loads(message)
        serialized = self._room_for(message)
        for storage in serialized.storages:
            self._take(storage, partial(self.transport.receive_memory, worker))
        return shipping.unpack(serialized)

    def gather(self, value: T) -> list[T]:
        """Return every worker's picklable value on the chief, and an empty list on the others. Collective."""
        if self.index:
            self.send(0, value)
            return []
        return [value, *(self.receive(worker) for worker in range(1, self.size))]

    def broadcast(self, serialized: Serialized | None = None) -> Serialized:
        """Return the chief's object on every worker. From GPU to GPU it does not pass through the host. Collective."""
        manifest = self.transport.broadcast(_manifest(serialized) if serialized else b"")
        self.beats += 1
        serialized = serialized or self._room_for(manifest)
        for storage in serialized.storages:
            if storage.is_cuda and self.device.type == "cuda":
                collectives.wait(self.collectives().start_broadcast(storage.to(self.device), 0))
                self.beats += 1
            else:
                (self._take if self.index else self._give)(storage, self.transport.broadcast_memory)
        return serialized

    def _room_for(self, manifest: bytes) -> Serialized:
        """Return a `Serialized` with empty storages of the sizes in `manifest`, to be filled."""
        file, gpu = io.BytesIO(manifest), self.device if self.device.type == "cuda" else "cuda"
        storages = [
            scratch.room_for(torch.empty(size, dtype=torch.uint8, device="meta"), self.folder)
            if in_file
            else torch.empty(size, dtype=torch.uint8, device=gpu if on_gpu else CPU)
            for size, on_gpu, in_file in marshal.load(file)
        ]
        return Serialized(file.read(), storages)

    def _give(self, storage: torch.Tensor, send: Callable[[torch.Tensor], None]) -> None:
        for piece in storage.split(_PIECE):
            send(piece.cpu())
            self.beats += 1

    def _take(self, storage: torch.Tensor, fill: Callable[[torch.Tensor], None]) -> None:
        for piece in storage.split(_PIECE):
            on_host = piece if piece.is_cpu else torch.empty_like(piece, device=CPU)
            fill(on_host)
            if on_host is not piece:
                piece.copy_(on_host)
            self.beats += 1

    def exchange(self, value: T, tally: tree.Tally | None = None) -> list[T]:
        """Return every worker's value, on every worker. Use only built-in types, and do not mutate them. Collective.

        What a worker reads grows with the number of different values, not with that of the workers.
        """
        if self.size == 1:
            return [value]
        self.clock.mark("exchange")
        values = self._unless_cut_off(self._exchange, value, tally) or [value]
        self.beats += 1
        self.clock.mark("waiting")
        return values

    def _exchange(self, value: Any, tally: tree.Tally | None) -> list[Any]:
        message, index = marshal.dumps(value, _CANONICAL), self.index
        if self.size > 2 and (values := tree.gathered((self._tree or self.transport).fold, message, tally)):
            values[index] = value
            return values
        messages = (self._mailbox or self.transport).exchange(message)
        return [value if worker == index else marshal.loads(text) for worker, text in enumerate(messages)]

    def _unless_cut_off(self, wait: Callable[..., T], *arguments: Any) -> T | None:
        try:
            if self.is_cut_off:
                raise PeerLostError
            return wait(*arguments)
        except PeerLostError:
            if not self.finishing:
                raise
            if not self.is_cut_off:
                self.go_alone()
            return None

    def arrive(self) -> None:
        """Enter a barrier without waiting. Work that needs no other worker can run before `catch_up`. Collective."""
        if self._barrier:
            self.catch_up()
            if not self.is_cut_off:
                self._barrier.arrive()
        else:
            self.exchange(None)

    def catch_up(self) -> None:
        """Wait at the barrier that `arrive` has entered, if one is pending."""
        if self._barrier and self._barrier.ahead:
            self._unless_cut_off(self._barrier.catch_up)
            self.clock.mark("waiting")

    def barrier(self) -> None:
        """Wait for every worker. Collective."""
        self.arrive()
        self.catch_up()

    def await_chief(self) -> None:
        """A barrier that no worker passes unless the chief does. Collective."""
        self.catch_up()
        (self._tree or self.transport).fold(b"", b"".join)
        self.clock.mark("waiting")

    def agree(self, action: Callable[[], T]) -> T:
        """Run `action`. If it raises a TurretError on any worker, raise that on all. Collective."""
        try:
            result = action()
        except TurretError as error:
            self.exchange(pickle.dumps(error))
            self.together(error)
            raise
        for failure in self.exchange(b""):
            if failure:
                raise self.together(pickle.loads(failure))
        return result

    def together(self, error: E) -> E:
        """Note that every worker is leaving its command with this error, so the group is still in step."""
        self.shared_error = error
        return error

    def shared_memory(self, size: int) -> mmap.mmap | None:
        """Return zeroed memory that all workers map, or None on all of them if there is none. Collective."""
        if not self.one_host:
            return None
        path, mapped = "", None
        if self.index == 0:
            try:
                segment = memory.Segment()
                os.ftruncate(segment.fd, max(size, 1))
                path = segment.path
            except OSError:
                pass
        path = self.exchange(path)[0]
        try:
            mapped = memory.map_file(path) if path else None
        except OSError:
            mapped = None
        return mapped if all(self.exchange(mapped is not None)) else None

    def collectives(self) -> Collectives:
        """Return the collectives: NCCL if every worker has a GPU to itself, else Gloo. Collective on the first call."""
        if self.size == 1:
            return collectives.Alone()
        if self._collectives is None:
            connect = collectives.gloo
            if self.on_nccl:
                connect = partial(collectives.nccl, device=self.device, blocking=not self.exchange(self.survives)[0])
            with self.transport.meeting_point(lasting=self.on_nccl) as store:  # NCCL keeps polling its store
                group = self._unless_lost(lambda: connect(store, self.index, self.size, loopback=self.one_host))
            shared = self.shared_memory(StagingBuffers.bytes_needed(self.size)) if self._all_on_cpu else None
            staging_buffers = (
                None if shared is None else StagingBuffers(shared, self.index, self.size, self._after_copying)
            )
            self._collectives = Collectives(group, self.index, staging_buffers, on_gloo=not self.on_nccl)
        return self._collectives

    def _after_copying(self) -> None:
        self.clock.mark("exchange")
        self.barrier()

    def _unless_lost(self, connect: Callable[[], T]) -> T:
        """Run `connect` on another thread, since it cannot be interrupted and does not notice a dead peer."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(connect())
            except Exception as error:
                future.set_exception(error)

        Thread(target=run, name="turret-connect", daemon=True).start()
        while not wait([future], 0.1).done:
            self.check()
        try:
            return future.result()
        except RuntimeError as error:
            raise PeerLostError(f"Worker {self.index} could not connect to the other workers: {error}") from error
