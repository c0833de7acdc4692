"""Tensors that go with a message to every worker: in the message from the CPU, and from GPU to GPU after it."""

import math
from collections.abc import Iterator, Sequence
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
import torch

from turret.distributed.group import WorkerGroup
from turret.distributed.transport.collectives import wait
from turret.torch_internals import sparse_parts

_ALIGNMENT = 64  # bytes. Vector kernels round differently at other addresses.
_NOTHING, _ON_HOST, _ON_GPU, _SPARSE = range(4)

Metadata = list[tuple[int, Any]]  # for each tensor: its kind, and what a receiver needs to rebuild it


class Payload(NamedTuple):
    """A worker's tensors to send. Put its `metadata` in a message, then pass all workers' metadata to `deliver`."""

    tensors: Sequence[Any]  # each dense, sparse or None
    metadata: Metadata
    on_gpu: list[torch.Tensor]

    @classmethod
    def of(cls, tensors: Sequence[torch.Tensor | None], group: WorkerGroup) -> "Payload":
        on_gpu: list[torch.Tensor] = []
        return cls(tensors, [_entry(tensor, on_gpu) for tensor in tensors] if group.size > 1 else [], on_gpu)

    def deliver(self, all_metadata: Sequence[Metadata], group: WorkerGroup) -> list[Any]:
        """Return every worker's tensors, in worker order. The host does not wait for a GPU. Collective."""
        if not any(all_metadata):
            return list(self.tensors)
        return self._unpacked(self._trade(_sizes(all_metadata), group), all_metadata, group)

    def deliver_to_chief(self, all_metadata: Sequence[Metadata], group: WorkerGroup) -> list[Any]:
        """Like `deliver`, for tensors on GPUs, but the other workers get nothing."""
        if not any(all_metadata):
            return []
        own = self._packed(max(_sizes(all_metadata)), group)
        rows = None if group.index else own.new_empty(group.size, len(own))
        group.collectives().gather(rows, own)
        return [] if rows is None else self._unpacked(dict(enumerate(rows)), all_metadata, group)

    def _unpacked(
        self, rows: dict[int, torch.Tensor], all_metadata: Sequence[Metadata], group: WorkerGroup
    ) -> list[Any]:
        delivered: list[Any] = []
        for worker, metadata in enumerate(all_metadata):
            if worker == group.index:
                delivered += self.tensors
            elif metadata:
                views = _views(rows.get(worker), metadata)
                delivered += [_rebuilt(entry, views) for entry in metadata]
        return delivered

    def _packed(self, size: int, group: WorkerGroup) -> torch.Tensor:
        own = torch.empty(size, dtype=torch.uint8, device=group.device)
        for view, tensor in zip(_views(own, self.metadata), self.on_gpu, strict=True):
            view.copy_(tensor.detach())
        return own

    def _trade(self, sizes: list[int], group: WorkerGroup) -> dict[int, torch.Tensor]:
        """Exchange the GPU tensors, and return their packed bytes by worker, for at least those that have any."""
        senders = [worker for worker, size in enumerate(sizes) if size]
        if not senders:
            return {}
        own = self._packed(max(sizes), group)
        if len(senders) == 1:
            wait(group.collectives().start_broadcast(own, senders[0]))
            return {senders[0]: own}
        rows = own.new_empty(group.size, len(own))
        group.collectives().all_gather(rows, own)
        return dict(enumerate(rows))


def _sizes(all_metadata: Sequence[Metadata]) -> list[int]:
    """Return the bytes of GPU tensors that each worker sends. Workers with equal messages share one `Metadata`."""
    distinct = {id(metadata): metadata for metadata in all_metadata}
    sizes = {key: sum(starmap(_room, _gpu_entries(metadata))) for key, metadata in distinct.items()}
    return [sizes[id(metadata)] for metadata in all_metadata]


def _entry(tensor: torch.Tensor | None, on_gpu: list[torch.Tensor]) -> tuple[int, Any]:
    if tensor is None:
        return _NOTHING, None
    if tensor.is_sparse:
        return _SPARSE, (tuple(tensor.shape), [_entry(part, on_gpu) for part in sparse_parts(tensor)])
    if tensor.is_cpu:
        return _ON_HOST, _as_bytes(tensor)
    on_gpu.append(tensor)
    return _ON_GPU, (str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))


def _as_bytes(tensor: torch.Tensor) -> tuple[str, tuple[int, ...], bytes]:
    packed = tensor.detach().resolve_conj().resolve_neg().contiguous()
    raw = packed.as_strided((packed.numel(),), (1,)).view(torch.uint8).numpy().tobytes()
    return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), raw


def _from_bytes(dtype: str, shape: tuple[int, ...], raw: bytes) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    if raw:
        tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(raw, np.uint8)
    return tensor


def _gpu_entries(metadata: Metadata) -> Iterator[tuple[torch.dtype, tuple[int, ...]]]:
    for kind, content in metadata:
        if kind == _ON_GPU:
            yield getattr(torch, content[0]), content[1]
        elif kind == _SPARSE:
            yield from _gpu_entries(content[1])


def _room(dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    return (math.prod(shape) * dtype.itemsize // _ALIGNMENT + 1) * _ALIGNMENT


def _views(memory: Any, metadata: Metadata) -> Iterator[torch.Tensor]:
    start = 0
    for dtype, shape in _gpu_entries(metadata):
        yield memory[start:].view(dtype)[: math.prod(shape)].view(shape)
        start += _room(dtype, shape)


def _rebuilt(entry: tuple[int, Any], views: Iterator[torch.Tensor]) -> Any:
    kind, content = entry
    if kind == _SPARSE:
        indices, values = (_rebuilt(part, views) for part in content[1])
        return torch.sparse_coo_tensor(indices, values, content[0], check_invariants=False)
    return next(views) if kind == _ON_GPU else _from_bytes(*content) if kind == _ON_HOST else None
