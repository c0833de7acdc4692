"""Write sharded tensors into a checkpoint's files, in which the chief has left room for them.

A worker that sees those files writes its own pieces. Any other sends them to the chief, one at a time.
"""

import os
import secrets
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from turret.checkpoint import files, tensor_files
from turret.distributed.group import WorkerGroup
from turret.distributed.transport.shared_pool import bytes_at
from turret.errors import CheckpointError
from turret.strategies.moving import to_host
from turret.strategies.weights import Address, Run, Weights


class Target(NamedTuple):
    address: Address
    file: str
    offset: int


class Order(NamedTuple):
    marker: Path  # an empty file beside the others, whose random name tells this folder from one on another disk
    targets: list[Target]


class Receipt(NamedTuple):
    """Bytes that a worker on another host has written."""

    file: str
    offset: int
    length: int
    crc32: int


@contextmanager
def ordering(folder: Path, targets: list[Target]) -> Iterator[Order]:
    (marker := folder / secrets.token_hex(16)).touch()
    yield Order(marker, targets)
    marker.unlink()


class _Writer:
    """Keeps an error until the end, since the workers have to stay in step."""

    def __init__(self, order: Order, undo: ExitStack, *, keeps_receipts: bool) -> None:
        self.receipts: list[Receipt] = []
        self._folder, self._keeps_receipts = order.marker.parent, keeps_receipts
        self._descriptors: dict[str, int] = {}
        self._error: OSError | None = None
        self.sees_files = False
        try:
            for name in {target.file for target in order.targets}:
                self._descriptors[name] = os.open(self._folder / name, os.O_WRONLY)
                undo.callback(_close, self._descriptors[name])
            self.sees_files = bool(order.marker.stat())
        except OSError as error:
            self._error = error

    def write(self, target: Target, run: Run | None) -> None:
        if run is None or self._error:
            return
        offset = target.offset + run.first * run.values.itemsize
        try:
            for chunk in tensor_files.chunks(run.values):
                tensor_files.write(self._descriptors[target.file], offset, chunk)
                if self._keeps_receipts:
                    crc32 = zlib.crc32(bytes_at(chunk.data_ptr(), chunk.nbytes).data)
                    self.receipts.append(Receipt(target.file, offset, chunk.nbytes, crc32))
                offset += chunk.nbytes
        except OSError as error:
            self._error = error

    def finish(self) -> None:
        with files.writing(self._folder.with_suffix("")):
            if self._error:
                raise self._error
            for descriptor in self._descriptors.values() if self._keeps_receipts else ():
                os.fsync(descriptor)  # the chief syncs only what its own host has cached


def _close(descriptor: int) -> None:
    with suppress(OSError):  # `fsync` reports the same
        os.close(descriptor)


def write(group: WorkerGroup, weights: Weights, order: Order) -> list[Receipt]:
    """Carry out the order, and return, on the chief, the receipts to `check`. Collective."""
    with ExitStack() as undo:
        writer = _Writer(order, undo, keeps_receipts=group.index > 0 and not group.one_host)
        senders = [worker for worker, sees in enumerate(group.exchange(writer.sees_files)) if worker and not sees]
        for target in order.targets:
            run = weights.own_run(target.address)
            group.beats += 1
            if group.index in senders:
                group.send(0, run and (run.first, to_host(run.values)))
                continue
            writer.write(target, run)
            for worker in () if group.index else senders:
                writer.write(target, (theirs := group.receive(worker)) and Run(*theirs))
        group.agree(lambda: None if group.index in senders else writer.finish())
    return [receipt for receipts in group.gather(writer.receipts) for receipt in receipts]


def check(receipts: list[Receipt], folder: Path) -> None:
    """Raise unless the chief reads what the other hosts have written. Some mounts keep only the last host's writes."""
    for file_name, offset, length, crc32 in receipts:
        with (folder / file_name).open("rb") as file:
            if zlib.crc32(os.pread(file.fileno(), length, offset)) != crc32:
                raise CheckpointError(
                    f"The file system of {folder.parent} lost data when several hosts wrote to one file, so this "
                    "checkpoint was dropped. Put `run_dir` on another file system, or give it as a URL."
                )
