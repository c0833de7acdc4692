"""Barriers and exchanges of bytes in shared memory, with no system call while workers keep pace."""

import ctypes
import mmap
import os
import platform
import sys
import time
from collections.abc import Callable
from functools import partial

from turret.distributed.transport import tree

_LINE = 16  # 8-byte words between two workers' counters, so that they share no cache line
_CAPACITY = 1 << 18  # bytes that a worker posts per round; longer messages take several rounds
_SPINS = 1500  # looks at a counter before the first yield: about 50 µs
_YIELD_SECONDS = 0.004  # after this long, a sleep's late wake-up is small beside the wait
_NAP_SECONDS = 0.00005


def find_fence(machine: str = platform.machine()) -> Callable[[], object] | None:
    """A memory fence, or None where the processor keeps stores in order. Raises OSError if there is none."""
    if machine.lower() in ("x86_64", "amd64"):
        return None
    if sys.platform == "darwin":
        return ctypes.CDLL(None).OSMemoryBarrier
    sequentially_consistent = 5
    return partial(ctypes.CDLL("libatomic.so.1").atomic_thread_fence, sequentially_consistent)


class _Counters:
    """Each worker has a line of 8-byte words in shared memory. The first counts the rounds that it has entered."""

    def __init__(self, memory: mmap.mmap, index: int, size: int, crowded: bool, check: Callable[[], None]) -> None:
        """`crowded` says that workers outnumber cores. `check` raises if a peer has died."""
        self._words = memoryview(memory)[: size * _LINE * 8].cast("q")
        self._room = memoryview(memory)[size * _LINE * 8 :]
        self._index = index
        self._round = 0
        self.ahead = False  # whether this worker has arrived in a round, and not yet waited for the others
        self._spins = range(1 if crowded else _SPINS)
        self._fence = find_fence()
        self._check = check

    def _enter(self) -> None:
        if self._fence:
            self._fence()
        self._words[self._index * _LINE] = self._round

    def _await(self, workers: list[int]) -> None:
        """Wait until `workers` have entered this round. All that they wrote before is then visible."""
        words, now = self._words, self._round
        for worker in workers:
            counter = worker * _LINE
            for _ in self._spins:
                if words[counter] >= now:
                    break
            else:
                self._wait(counter, now)
        if self._fence:
            self._fence()

    def _wait(self, counter: int, now: int) -> None:
        began = time.perf_counter()
        while self._words[counter] < now:
            waited = time.perf_counter() - began
            if waited < _YIELD_SECONDS:
                os.sched_yield()
            else:
                self._check()
                time.sleep(min(max(waited / 200, _NAP_SECONDS), 0.01))


class TreeMailbox(_Counters):
    """Messages go up the tree, and all read the chief's. Nobody leaves a round unless the chief has finished it."""

    def __init__(self, memory: mmap.mmap, index: int, size: int, crowded: bool, check: Callable[[], None]) -> None:
        super().__init__(memory, index, size, crowded, check)
        self._children = tree.branch_of(index, size).children

    @staticmethod
    def bytes_needed(size: int) -> int:
        return size * (_LINE * 8 + tree.CAPACITY)

    def arrive(self) -> None:
        """Enter a round without waiting. A worker with children signals its arrival only in `catch_up`."""
        self._round += 1
        self.ahead = True
        if not self._children:
            self._enter()

    def catch_up(self) -> None:
        if self._children:
            self._await(self._children)
            self._enter()
        if self._index:
            self._await([0])
        self.ahead = False

    def fold(self, message: bytes, merge: tree.Merge) -> bytes:
        """Merge all workers' messages along the tree, and return the result."""
        if self.ahead:
            self.catch_up()
        self._round += 1
        if self._children:
            self._await(self._children)
            message = merge([message, *map(self._read, self._children)])
        start = self._index * tree.CAPACITY
        self._room[start : start + len(message)] = message
        self._words[self._index * _LINE + 1] = len(message)
        self._enter()
        if not self._index:
            return message
        self._await([0])
        return self._read(0)

    def _read(self, worker: int) -> bytes:
        start = worker * tree.CAPACITY
        return bytes(self._room[start : start + self._words[worker * _LINE + 1]])


class Mailbox(_Counters):
    """Each worker reads every other's message, which is quickest for two, and for long messages.

    Each fills two staging buffers in turn, and stores their lengths after its counter. Two are enough: nobody enters
    round n + 2 before everybody has entered round n + 1, and so has read round n.
    """

    def __init__(self, memory: mmap.mmap, index: int, size: int, crowded: bool, check: Callable[[], None]) -> None:
        super().__init__(memory, index, size, crowded, check)
        starts = [[(2 * worker + side) * _CAPACITY for worker in range(size)] for side in (0, 1)]
        self._staging_buffers = [[self._room[start : start + _CAPACITY] for start in side] for side in starts]
        self._peers = [worker for worker in range(size) if worker != index]

    @staticmethod
    def bytes_needed(size: int) -> int:
        """The size of the memory for `size` workers."""
        return size * (_LINE * 8 + 2 * _CAPACITY)

    def arrive(self) -> None:
        """Enter a round without waiting for the others, so that they need not wait for this worker."""
        self._round += 1
        self._enter()
        self.ahead = True

    def catch_up(self) -> None:
        """Wait until every worker has entered this round."""
        self._await(self._peers)
        self.ahead = False

    def exchange(self, message: bytes) -> list[bytes]:
        """Return every worker's message, in worker order."""
        if self.ahead:
            self.catch_up()
        words, index = self._words, self._index
        received = [message] * (len(self._peers) + 1)
        pieces: dict[int, list[bytes]] = {}
        sent, longest = 0, len(message)
        while True:
            side = self._round & 1
            staging_buffers = self._staging_buffers[side]
            piece = message[sent : sent + _CAPACITY]
            staging_buffers[index][: len(piece)] = piece
            words[index * _LINE + 1 + side] = len(message)
            self.arrive()
            self.catch_up()
            for peer in self._peers:
                length = words[peer * _LINE + 1 + side]
                if length > _CAPACITY:
                    longest = max(longest, length)
                    pieces.setdefault(peer, []).append(bytes(staging_buffers[peer][: max(length - sent, 0)]))
                elif not sent:
                    received[peer] = bytes(staging_buffers[peer][:length])
            sent += _CAPACITY
            if sent >= longest:
                break
        for peer, parts in pieces.items():
            received[peer] = b"".join(parts)
        return received
