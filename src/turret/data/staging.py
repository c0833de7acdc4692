"""Copy a tower's input to its GPU through pinned memory, overlapping the work that the GPU still has queued."""

from itertools import accumulate, cycle
from typing import Any

import torch

from turret.objects.trees import to_device
from turret.strategies.flat import padded_bytes
from turret.tensors import is_dense, is_packed
from turret.torch_internals import foreach_copy_

_BUFFERS = 8  # each is reused once its transfer has ended, which never waits for computation
_WORTH_SENDING_DIRECTLY = 1 << 18  # bytes. Restaging a smaller pinned tensor is faster than awaiting its transfer.


def _await(copied: torch.cuda.Event) -> None:
    if not copied.query():
        copied.synchronize()


def _laid_out_like(tensor: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    """A view of the first bytes of `memory`, with the strides that `tensor.to` would give, such as channels last."""
    flat = memory[: tensor.nbytes].view(tensor.dtype)
    if tensor.is_contiguous():
        return flat.view(tensor.shape)
    return flat.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())


class _PinnedBuffer:
    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.copied = torch.cuda.Event()

    def holding(self, tensor: torch.Tensor) -> torch.Tensor:
        _await(self.copied)
        if len(self._memory) < tensor.nbytes:
            room = 1 << (tensor.nbytes - 1).bit_length()  # as torch rounds it, and ragged batches then soon fit
            self._memory = torch.empty(room, dtype=torch.uint8, device="cpu", pin_memory=True)
        return _laid_out_like(tensor, self._memory).copy_(tensor.detach())


class Stager:
    """Copies batches to the GPU. The host is a step ahead, so each copy overlaps the previous step's computation."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._buffers = cycle([_PinnedBuffer() for _ in range(_BUFFERS)])

    def __call__(self, batch: Any) -> Any:
        """A copy of `batch` on the GPU. The tower may change it, and still be run again."""
        return to_device(batch, self._device, self._move)

    def _move(self, tensor: torch.Tensor) -> torch.Tensor:
        plain = type(tensor) is torch.Tensor and is_dense(tensor) and not tensor.requires_grad
        if not (plain and tensor.is_cpu and tensor.numel()):
            return tensor.to(self._device, copy=True)
        if tensor.nbytes >= _WORTH_SENDING_DIRECTLY and tensor.is_pinned() and is_packed(tensor):
            moved = _sent(tensor, self._stream, copied := torch.cuda.Event(), self._device)
            _await(copied)  # its owner may write the next batch into it
            return moved
        buffer = next(self._buffers)
        return _sent(buffer.holding(tensor), self._stream, buffer.copied, self._device)


class Slots:
    """Fixed GPU buffers for tensors shaped as `like`. All tensors from the host are sent in one transfer."""

    def __init__(self, like: list[torch.Tensor], device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._from_host = [at for at, tensor in enumerate(like) if tensor.is_cpu]
        self._from_gpu = [at for at, tensor in enumerate(like) if not tensor.is_cpu]
        on_host = [like[at] for at in self._from_host]
        *starts, size = accumulate(map(padded_bytes, on_host), initial=0)

        def views(flat: torch.Tensor) -> list[torch.Tensor]:
            return [_laid_out_like(each, flat[start:]) for each, start in zip(on_host, starts, strict=True)]

        self._flat = torch.empty(size, dtype=torch.uint8, device=device)
        places = iter(views(self._flat))
        self.tensors = [next(places) if each.is_cpu else torch.empty_like(each, device=device) for each in like]
        pinned = (torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True) for _ in range(2))
        self._buffers = cycle([(flat, views(flat), torch.cuda.Event()) for flat in pinned])

    def fill(self, tensors: list[torch.Tensor]) -> None:
        if self._from_host:
            pinned, views, copied = next(self._buffers)
            _await(copied)
            foreach_copy_(views, [tensors[at] for at in self._from_host])
            self._flat.copy_(_sent(pinned, self._stream, copied, self._device))
        if self._from_gpu:
            foreach_copy_([self.tensors[at] for at in self._from_gpu], [tensors[at] for at in self._from_gpu])


def _sent(pinned: torch.Tensor, stream: torch.cuda.Stream, copied: Any, device: torch.device) -> torch.Tensor:
    """Copy `pinned` to the GPU on the side `stream`, and record the event `copied` after it."""
    computing = torch.cuda.current_stream(device)
    with torch.cuda.stream(stream):
        moved = pinned.to(device, non_blocking=True)
    copied.record(stream)
    computing.wait_event(copied)
    moved.record_stream(computing)  # or the next copy could be given this memory while it is in use
    return moved
