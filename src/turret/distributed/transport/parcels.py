"""Tensors that go with a message to every worker: in the message from the CPU, and from GPU to GPU after it."""

import math
from collections.abc import Iterator, Sequence
from itertools import starmap
from typing import Any, NamedTuple

import torch

from turret.distributed.group import WorkerGroup
from turret.distributed.transport import serialization
from turret.distributed.transport.collectives import wait
from turret.torch_internals import sparse_parts

_ALIGNMENT = 64  # bytes. Vector kernels round differently at other addresses.
_NOTHING, _ON_HOST, _ON_GPU, _SPARSE = range(4)

Label = list[tuple[int, Any]]  # for each tensor: its kind, and what a receiver needs to rebuild it


class Parcel(NamedTuple):
    """Send the `label` in a message, and give all the workers' labels to `deliver`."""

    tensors: Sequence[Any]  # each dense, sparse or None
    label: Label
    on_gpu: list[torch.Tensor]

    @classmethod
    def of(cls, tensors: Sequence[torch.Tensor | None], group: WorkerGroup) -> "Parcel":
        on_gpu: list[torch.Tensor] = []
        return cls(tensors, [_entry(tensor, on_gpu) for tensor in tensors] if group.size > 1 else [], on_gpu)

    def deliver(self, labels: Sequence[Label], group: WorkerGroup) -> list[Any]:
        """Every worker's tensors, one worker after another. The host does not wait for a GPU. Collective."""
        if not any(labels):
            return list(self.tensors)
        return self._unpacked(self._trade(_sizes(labels), group), labels, group)

    def deliver_to_chief(self, labels: Sequence[Label], group: WorkerGroup) -> list[Any]:
        """Like `deliver`, for tensors on GPUs, but the other workers get nothing."""
        if not any(labels):
            return []
        own = self._packed(max(_sizes(labels)), group)
        rows = None if group.index else own.new_empty(group.size, len(own))
        group.collectives().gather(rows, own)
        return [] if rows is None else self._unpacked(dict(enumerate(rows)), labels, group)

    def _unpacked(self, rows: dict[int, torch.Tensor], labels: Sequence[Label], group: WorkerGroup) -> list[Any]:
        delivered: list[Any] = []
        for worker, label in enumerate(labels):
            if worker == group.index:
                delivered += self.tensors
            elif label:
                views = _views(rows.get(worker), label)
                delivered += [_rebuilt(entry, views) for entry in label]
        return delivered

    def _packed(self, size: int, group: WorkerGroup) -> torch.Tensor:
        own = torch.empty(size, dtype=torch.uint8, device=group.device)
        for view, tensor in zip(_views(own, self.label), self.on_gpu, strict=True):
            view.copy_(tensor.detach())
        return own

    def _trade(self, sizes: list[int], group: WorkerGroup) -> dict[int, torch.Tensor]:
        """The bytes of each worker that has any on its GPU."""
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


def _sizes(labels: Sequence[Label]) -> list[int]:
    """The bytes on each worker's GPU. Workers that have said the same share one label."""
    distinct = {id(label): label for label in labels}
    sizes = {key: sum(starmap(_room, _gpu_entries(label))) for key, label in distinct.items()}
    return [sizes[id(label)] for label in labels]


def _entry(tensor: torch.Tensor | None, on_gpu: list[torch.Tensor]) -> tuple[int, Any]:
    if tensor is None:
        return _NOTHING, None
    if tensor.is_sparse:
        return _SPARSE, (tuple(tensor.shape), [_entry(part, on_gpu) for part in sparse_parts(tensor)])
    if tensor.is_cpu:
        return _ON_HOST, serialization.pack(tensor)
    on_gpu.append(tensor)
    return _ON_GPU, (str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))


def _gpu_entries(label: Label) -> Iterator[tuple[torch.dtype, tuple[int, ...]]]:
    for kind, content in label:
        if kind == _ON_GPU:
            yield getattr(torch, content[0]), content[1]
        elif kind == _SPARSE:
            yield from _gpu_entries(content[1])


def _room(dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    return (math.prod(shape) * dtype.itemsize // _ALIGNMENT + 1) * _ALIGNMENT


def _views(memory: Any, label: Label) -> Iterator[torch.Tensor]:
    start = 0
    for dtype, shape in _gpu_entries(label):
        yield memory[start:].view(dtype)[: math.prod(shape)].view(shape)
        start += _room(dtype, shape)


def _rebuilt(entry: tuple[int, Any], views: Iterator[torch.Tensor]) -> Any:
    kind, content = entry
    if kind == _SPARSE:
        indices, values = (_rebuilt(part, views) for part in content[1])
        return torch.sparse_coo_tensor(indices, values, content[0], check_invariants=False)
    return next(views) if kind == _ON_GPU else serialization.unpack(content) if kind == _ON_HOST else None
