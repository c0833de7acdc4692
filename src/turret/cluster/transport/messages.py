"""The connections between the chief and each other worker: sockets, or Gloo under a launcher."""

import marshal
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, Protocol

import torch
import torch.distributed as dist

from turret.cluster.transport import collectives, serialization
from turret.cluster.transport.arena import bytes_at
from turret.cluster.transport.collectives import FOREVER, PeerLostError
from turret.seeding import CPU

_HEAD = 504  # bytes of a broadcast that travel with its length


class Transport(Protocol):
    """Messages between the chief and the others. Each link keeps its order."""

    def send(self, worker: int, message: bytes) -> None: ...

    def receive(self, worker: int) -> bytes: ...

    def broadcast(self, message: bytes) -> bytes:
        """The chief's message, on every worker."""

    def exchange(self, message: bytes) -> list[bytes]:
        """Every worker's message, on every worker."""

    def send_memory(self, worker: int, memory: torch.Tensor) -> None:
        """Send a flat tensor of bytes on the host, from where it is."""

    def receive_memory(self, worker: int, memory: torch.Tensor) -> None:
        """Fill a tensor of the size that was sent."""

    def broadcast_memory(self, memory: torch.Tensor) -> None:
        """Fill every other worker's tensor with the chief's."""

    def meeting_point(self, lasting: bool) -> Any:
        """A context in which every worker holds the same fresh `torch.distributed` store, `lasting` until `close`."""

    def close(self) -> None: ...


class SocketTransport:
    """Messages over socket pairs, which have no address for anyone else to reach."""

    def __init__(self, index: int, connections: dict[int, Connection]) -> None:
        self._index = index
        self._connections = connections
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

    def close(self) -> None:
        self._remove_folder()
        for connection in self._connections.values():
            connection.close()


class GlooTransport:
    """Messages over a Gloo group of their own, so that they never queue behind gradients."""

    def __init__(self, store: dist.Store, index: int, size: int) -> None:
        self._store = store
        self._size = size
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

    @staticmethod
    def _transfer(operation: Any, tensor: torch.Tensor, worker: int) -> None:
        try:
            work = operation([tensor], worker, 0)
        except RuntimeError as error:  # the peer has closed already
            raise PeerLostError from error
        collectives.wait(work, FOREVER)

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

    def close(self) -> None:
        self._group = None  # dropping the group closes its sockets, which the peers notice


def _padded(message: bytes, length: int) -> torch.Tensor:
    return serialization.unpack(("uint8", (length,), message[:length].ljust(length, b"\0")))
