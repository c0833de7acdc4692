"""Pass tensors among CPU workers on one host through shared memory, which spares each the latency of a socket."""

import mmap
from collections.abc import Callable, Iterator, Sequence

import torch

_BUFFER_BYTES = 1 << 20  # small enough to stay in cache between being written and being read


class StagingBuffers:
    """Two shared buffers per worker, which it fills in turn: nobody writes to one again before all have read it."""

    def __init__(self, memory: mmap.mmap, index: int, size: int, barrier: Callable[[], None]) -> None:
        self._staging_buffers = torch.frombuffer(memory, dtype=torch.uint8).view(2, size, _BUFFER_BYTES)
        self._index, self._barrier, self._turn = index, barrier, 0
        self._peers = [worker for worker in range(size) if worker != index]
        self._slot = _BUFFER_BYTES // size // 64 * 64  # the part of a staging buffer that is for one worker

    @staticmethod
    def bytes_needed(size: int) -> int:
        return 2 * size * _BUFFER_BYTES

    def _next(self, dtype: torch.dtype) -> torch.Tensor:
        self._turn ^= 1
        return self._staging_buffers[self._turn].view(dtype)

    def share(self, stretches: Sequence[torch.Tensor]) -> None:
        """All-gather in place: fill each worker's slice in `stretches` with that worker's values. Collective."""
        dtype = stretches[0].dtype
        step = _BUFFER_BYTES // dtype.itemsize
        for start in range(0, max(map(len, stretches)), step):
            staging_buffers, pieces = self._next(dtype), [stretch[start : start + step] for stretch in stretches]
            staging_buffers[self._index, : len(pieces[self._index])] = pieces[self._index]
            self._barrier()
            for peer in self._peers:
                pieces[peer].copy_(staging_buffers[peer, : len(pieces[peer])])

    def add_up(self, stretches: Sequence[torch.Tensor]) -> None:
        """Reduce-scatter in place: add to this worker's slice the same slice of every other worker. Collective."""
        me = self._index
        for piece, arrived in self._scatter(stretches, [stretches[me]] * len(stretches), max(map(len, stretches))):
            piece.add_(arrived)

    def all_to_all(self, sent: Sequence[torch.Tensor], received: Sequence[torch.Tensor], longest: int) -> None:
        """Send `sent[i]` to worker i, and fill `received[i]` from it. Collective.

        `longest` bounds the length of every worker's slices, and must be the same on all workers.
        """
        received[self._index].copy_(sent[self._index])
        for piece, arrived in self._scatter(sent, received, longest):
            piece.copy_(arrived)

    def _scatter(
        self, sent: Sequence[torch.Tensor], targets: Sequence[torch.Tensor], longest: int
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Scatter `sent` in pieces, and yield each piece of `targets[peer]` with what that peer has sent for it."""
        me, dtype = self._index, sent[0].dtype
        step = self._slot // dtype.itemsize
        for start in range(0, longest, step):
            staging_buffers = self._next(dtype)
            for peer in self._peers:
                piece = sent[peer][start : start + step]
                staging_buffers[me, peer * step : peer * step + len(piece)] = piece
            self._barrier()
            for peer in self._peers:
                piece = targets[peer][start : start + step]
                yield piece, staging_buffers[peer, me * step : me * step + len(piece)]
