"""Copy a tower's input to its GPU, through pinned memory and beside the work that the GPU still has queued."""

from itertools import cycle
from typing import Any

import torch

from turret.trees import to_device

_BUFFERS = 8  # each is written again once its copy, which waits for no computation, has ended


class _PinnedBuffer:
    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.copied = torch.cuda.Event()

    def holding(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self.copied.query():
            self.copied.synchronize()
        if len(self._memory) < tensor.nbytes:
            room = 1 << (tensor.nbytes - 1).bit_length()  # as torch rounds it, and ragged batches then soon fit
            self._memory = torch.empty(room, dtype=torch.uint8, device="cpu", pin_memory=True)
        return self._memory[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())


class Stager:
    """The host is a step ahead of the GPU, so this copy runs while the step before computes."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._buffers = cycle([_PinnedBuffer() for _ in range(_BUFFERS)])

    def __call__(self, batch: Any) -> Any:
        """A copy of `batch` on the GPU. The tower may change it, and still be run again."""
        return to_device(batch, self._device, self._move)

    def _move(self, tensor: torch.Tensor) -> torch.Tensor:
        plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
        if not (plain and tensor.is_cpu and tensor.numel()) or tensor.requires_grad:
            return tensor.to(self._device, copy=True)
        buffer, computing = next(self._buffers), torch.cuda.current_stream(self._device)
        pinned = buffer.holding(tensor)
        with torch.cuda.stream(self._stream):
            moved = pinned.to(self._device, non_blocking=True)
        buffer.copied.record(self._stream)
        computing.wait_event(buffer.copied)
        moved.record_stream(computing)  # or the next copy could be given this memory while it is in use
        return moved
