"""The connections between the chief and each other worker: sockets, or Gloo under a launcher."""

import marshal
import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, Protocol

import torch
import torch.distributed as dist

from turret.distributed.transport import collectives, tree
from turret.distributed.transport.collectives import FOREVER, PeerLostError
from turret.distributed.transport.shared_pool import bytes_at
from turret.seeding import CPU

_HEAD = 504  # bytes of a broadcast that travel with its length
_PLAIN, _FOLDING, _BEATING = range(3)  # Gloo's tags


class Transport(Protocol):
    """Messages between the chief and the others. Each link keeps its order."""

    def send(self, worker: int, message: bytes) -> None: ...

    def receive(self, worker: int) -> bytes: ...

    def broadcast(self, message: bytes) -> bytes:
        """Return the chief's message, on every worker."""

    def exchange(self, message: bytes) -> list[bytes]:
        """Return every worker's message, on every worker."""

    def fold(self, message: bytes, merge: tree.Merge) -> bytes:
        """Merge all workers' messages, and return the result on every worker."""

    def send_memory(self, worker: int, memory: torch.Tensor) -> None:
        """Send a flat CPU tensor of bytes, without copying it first."""

    def receive_memory(self, worker: int, memory: torch.Tensor) -> None:
        """Fill a tensor of the size that was sent."""

    def broadcast_memory(self, memory: torch.Tensor) -> None:
        """Fill every other worker's tensor with the chief's."""

    def meeting_point(self, lasting: bool) -> Any:
        """A context in which every worker holds the same fresh `torch.distributed` store, `lasting` until `close`."""

    def hang_up(self) -> None:
        """Break the links, which wakes whoever waits at either end. Safe on any thread."""

    def close(self) -> None: ...


class SocketTransport:
    """Messages over socket pairs, which have no address for anyone else to reach."""

    def __init__(self, index: int, links: dict[int, socket.socket]) -> None:
        self._index = index
        self._links = links
        self._connections = {worker: Connection(os.dup(link.fileno())) for worker, link in links.items()}
        self._folder = ""

    def send(self, worker: int, message: bytes) -> None:
        try:
            self._connections[worker].send_bytes(message)
        except OSError as error:
            raise PeerLostError from error

    def receive(self, worker: int) -> bytes:
        try:
            return self._connections[worker].recv_bytes()
        except (OSError, EOFError) as error:
            raise PeerLostError from error

    def broadcast(self, message: bytes) -> bytes:
        if self._index:
            return self.receive(0)
        for worker in self._connections:
            self.send(worker, message)
        return message

    def exchange(self, message: bytes) -> list[bytes]:
        if self._index:
            self.send(0, message)
        else:
            message = marshal.dumps([message, *(self.receive(worker) for worker in self._connections)])
        return marshal.loads(self.broadcast(message))

    def fold(self, message: bytes, merge: tree.Merge) -> bytes:
        if self._index:
            self.send(0, message)
            return self.receive(0)
        return self.broadcast(merge([message, *map(self.receive, self._connections)]))

    def send_memory(self, worker: int, memory: torch.Tensor) -> None:
        self._stream(os.writev, worker, memory)

    def receive_memory(self, worker: int, memory: torch.Tensor) -> None:
        self._stream(os.readv, worker, memory)

    def _stream(self, move: Callable[[int, list[memoryview]], int], worker: int, memory: torch.Tensor) -> None:
        rest = bytes_at(memory.data_ptr(), len(memory)).data
        try:
            while rest and (moved := move(self._connections[worker].fileno(), [rest])):
                rest = rest[moved:]
        except OSError as error:
            raise PeerLostError from error
        if rest:
            raise PeerLostError

    def broadcast_memory(self, memory: torch.Tensor) -> None:
        for worker in self._connections:
            (self.receive_memory if self._index else self.send_memory)(worker, memory)

    @contextmanager
    def meeting_point(self, lasting: bool) -> Iterator[dist.Store]:
        # A file, because TCPStore listens on every interface.
        self._folder = folder = "" if self._index else tempfile.mkdtemp(prefix="turret-")
        try:
            yield dist.FileStore(self.exchange(folder.encode())[0].decode() + "/store", -1)
            self.exchange(b"")
        finally:
            if not lasting:  # so that not even a kill leaves it behind
                self._remove_folder()

    def _remove_folder(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def hang_up(self) -> None:
        for link in self._links.values():
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._remove_folder()
        self.hang_up()  # a fork may hold a link too
        for each in (*self._connections.values(), *self._links.values()):
            each.close()  # type: ignore[attr-defined]


class GlooTransport:
    """Messages over a Gloo group of their own, so that they never queue behind gradients."""

    def __init__(self, store: dist.Store, index: int, size: int) -> None:
        self._store = store
        self._index, self._size = index, size
        self._branch = tree.branch_of(index, size)
        self._staging_buffers = [
            torch.empty(8 + tree.CAPACITY, dtype=torch.uint8, device=CPU) for _ in range(tree.FAN_OUT)
        ]
        self._group = collectives.gloo(dist.PrefixStore("links", store), index, size, loopback=False)
        self._room = 1024  # bytes per worker that `exchange` tries first

    def send(self, worker: int, message: bytes) -> None:
        for tensor in (torch.tensor([len(message)], device=CPU), _padded(message, len(message) + 1)):
            self._transfer(self._group.send, tensor, worker)

    def receive(self, worker: int) -> bytes:
        length = torch.zeros(1, dtype=torch.int64, device=CPU)
        self._transfer(self._group.recv, length, worker)
        body = torch.empty(int(length) + 1, dtype=torch.uint8, device=CPU)
        self._transfer(self._group.recv, body, worker)
        return body[:-1].numpy().tobytes()

    def send_memory(self, worker: int, memory: torch.Tensor) -> None:
        self._transfer(self._group.send, memory, worker)

    def receive_memory(self, worker: int, memory: torch.Tensor) -> None:
        self._transfer(self._group.recv, memory, worker)

    def broadcast_memory(self, memory: torch.Tensor) -> None:
        collectives.wait(self._group.broadcast([memory]))

    def _transfer(self, operation: Any, tensor: torch.Tensor, worker: int) -> None:
        self._transfer_all(operation, [tensor], [worker], _PLAIN)

    @staticmethod
    def _transfer_all(operation: Any, tensors: list[torch.Tensor], workers: list[int], tag: int) -> None:
        try:
            works = [operation([tensor], worker, tag) for tensor, worker in zip(tensors, workers, strict=False)]
        except RuntimeError as error:  # the peer has closed already
            raise PeerLostError from error
        for work in works:
            collectives.wait(work, FOREVER)

    def fold(self, message: bytes, merge: tree.Merge) -> bytes:
        parent, children = self._branch
        if children:
            message = merge([message, *self._collect(children)])
        if self._index:
            self._post(message, [parent])
            (message,) = self._collect([parent])
        self._post(message, children)
        return message

    def _post(self, message: bytes, workers: list[int]) -> None:
        framed = _padded(len(message).to_bytes(8, "little") + message, 8 + len(message))
        self._transfer_all(self._group.send, [framed] * len(workers), workers, _FOLDING)

    def _collect(self, workers: list[int]) -> list[bytes]:
        """Receive a message from each of `workers`. Gloo accepts one that is shorter than its buffer."""
        self._transfer_all(self._group.recv, self._staging_buffers, workers, _FOLDING)
        staging_buffers = [staging_buffer.numpy() for staging_buffer in self._staging_buffers[: len(workers)]]
        return [
            staging_buffer[8 : 8 + int.from_bytes(staging_buffer[:8], "little")].tobytes()
            for staging_buffer in staging_buffers
        ]

    def beat(self, is_last: bool) -> bool:
        """Ping each worker from the chief and back, beside any other traffic. Return the chief's `is_last`."""
        group, others = self._group, [0] if self._index else list(range(1, self._size))
        if group is None:
            raise PeerLostError
        words = [torch.tensor([is_last], dtype=torch.uint8, device=CPU) for _ in others]
        for operation in (group.recv, group.send) if self._index else (group.send, group.recv):
            self._transfer_all(operation, words, others, _BEATING)
        return bool(words[0])

    def broadcast(self, message: bytes) -> bytes:
        head = _padded(len(message).to_bytes(8, "little") + message[:_HEAD], 8 + _HEAD)
        collectives.wait(self._group.broadcast([head]))
        start = head.numpy().tobytes()
        length = int.from_bytes(start[:8], "little")
        if length <= _HEAD:
            return start[8 : 8 + length]
        whole = _padded(message, length)
        collectives.wait(self._group.broadcast([whole]))
        return whole.numpy().tobytes()

    def exchange(self, message: bytes) -> list[bytes]:
        framed = len(message).to_bytes(8, "little") + message
        while True:
            rows = torch.empty(self._size, self._room, dtype=torch.uint8, device=CPU)
            collectives.wait(self._group.allgather([list(rows)], [_padded(framed, self._room)]))
            frames = [row.tobytes() for row in rows.numpy()]
            ends = [8 + int.from_bytes(frame[:8], "little") for frame in frames]
            fitted = max(ends) <= self._room
            # Shrinking slowly lets long and short messages alternate without a second round each time.
            self._room = max(max(ends) + 256, min(self._room * 7 // 8, 1 << 16))
            if fitted:
                return [frame[8:end] for frame, end in zip(frames, ends, strict=True)]

    @contextmanager
    def meeting_point(self, lasting: bool) -> Iterator[dist.Store]:
        yield dist.PrefixStore("tensors", self._store)

    def hang_up(self) -> None:
        if (group := self._group) is not None:
            collectives.sever(group)

    def close(self) -> None:
        self._group = None  # dropping the group closes its sockets, which the peers notice


def _padded(message: bytes, length: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(message[:length].ljust(length, b"\0")), dtype=torch.uint8)
