"""Where a worker's pieces of the weights, gradients and optimizer state rest: on its device, on the host, or in files.

All arithmetic is done on the device, so the place changes no bit.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from turret.disk import scratch
from turret.distributed import heap
from turret.gradients.summation import Gradients, add_gradients
from turret.strategies.fused import Fetch
from turret.tensors import is_dense
from turret.torch_internals import empty_pinned_cache


class Store:
    """A GPU's copies to and from the host are only queued. Call `wait` before the host uses a piece itself."""

    def __init__(self, device: torch.device, offload: bool | Path) -> None:
        self.device = device
        self.folder = offload if isinstance(offload, Path) else None
        self.offloads = bool(offload)
        self.is_off_device = self.offloads and device.type == "cuda"  # a CPU computes on the pieces where they are
        self._stream = torch.cuda.Stream(device) if self.is_off_device else None

    def empty(self, length: int, dtype: torch.dtype) -> torch.Tensor:
        if self.folder:
            return scratch.empty_like(torch.empty(length, dtype=dtype, device="meta"), self.folder)
        if self.is_off_device:
            return torch.empty(length, dtype=dtype, device="cpu", pin_memory=True)
        return heap.empty_apart(length, dtype=dtype, device=self.device)

    def empty_like(self, like: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        strides = torch.empty_like(like, device="meta").stride()
        return self.empty(like.numel(), dtype or like.dtype).as_strided(like.shape, strides).detach()

    def zeros_like(self, like: torch.Tensor) -> torch.Tensor:
        tensor = self.empty_like(like)
        return tensor if scratch.folder_of(tensor) else tensor.zero_()

    def fetch(self, tensor: torch.Tensor, *, copy: bool = False) -> torch.Tensor:
        """Return a piece on the device."""
        return tensor.to(self.device, non_blocking=not tensor.is_sparse, copy=copy)

    def put(self, piece: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Write `values`, which are on the device, to a piece, and return that."""
        return piece.copy_(values.to(piece.dtype) if self.is_off_device else values, non_blocking=True)

    def keep(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor as a piece at rest: itself if it is one, and otherwise a copy."""
        if not (self.offloads and is_dense(tensor)):
            return tensor.to(self.device)
        needs_file = self.folder and tensor.nbytes >= scratch.SMALLEST and not scratch.folder_of(tensor)
        return self.put(self.empty_like(tensor), tensor) if tensor.is_cuda or needs_file else tensor

    @contextmanager
    def changing(self) -> Iterator[Fetch]:
        """Give a function that fetches a piece, to be changed in place. The changes are stored at the end."""
        fetched: list[tuple[torch.Tensor, torch.Tensor]] = []

        def fetch(piece: torch.Tensor) -> torch.Tensor:
            if (values := self.fetch(piece)) is not piece:
                fetched.append((piece, values))
            return values

        try:
            yield fetch
        finally:
            while fetched:
                self.put(*fetched.pop())

    def add(self, left: Gradients, right: Gradients) -> Gradients:
        """`add_gradients`, for pieces."""
        if not self.is_off_device:
            return add_gradients(left, right)
        for index in right.keys() & left.keys():
            with self.changing() as fetch:
                fetch(left[index]).add_(self.fetch(right[index]))
        return right | left

    def start_fetch(self, target: torch.Tensor, piece: torch.Tensor, then: Callable[[], list[Any]]) -> list[Any]:
        """Copy a piece to the device beside the computation, and `then` start collectives. Return what to wait for."""
        if self._stream is None:
            target.copy_(piece)
            return then()
        self._stream.wait_stream(torch.cuda.current_stream(self.device))  # which may still use either one's memory
        with torch.cuda.stream(self._stream):
            target.copy_(piece if piece.dtype is target.dtype else self.fetch(piece), non_blocking=True)
            return [self._stream.record_event(), *then()]

    def wait(self) -> None:
        if self.is_off_device:
            torch.cuda.current_stream(self.device).synchronize()

    def trim(self) -> None:
        """Return the memory of freed tensors to the system."""
        heap.trim()
        if self.is_off_device:
            empty_pinned_cache()
