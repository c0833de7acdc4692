"""Flat storage: tensors shaped like parameters, laid end to end."""

import mmap
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from turret.gradients.norms import BLOCK
from turret.gradients.summation import Gradients, numbers
from turret.torch_internals import foreach_copy_

ALIGNMENT = 64  # bytes. Vector kernels round differently at other addresses.
CUT = BLOCK  # elements. A kernel gives the same bits on a piece as on the full tensor only if cut at a multiple.
FINE_CUT = ALIGNMENT // 2  # elements, where bits do not matter. It keeps even a copy in 16 bits aligned.


class Place(NamedTuple):
    """A parameter's place in a flat tensor, as `as_strided` takes it."""

    shape: torch.Size
    stride: tuple[int, ...]
    start: int


def padded_bytes(tensor: torch.Tensor) -> int:
    return _round_up(tensor.nbytes, ALIGNMENT)


def total_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(map(padded_bytes, tensors))


def views_in(memory: mmap.mmap, start: int, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return tensors with the layouts of `like`, one after another in `memory` from byte `start`."""
    offsets = accumulate(map(padded_bytes, like), initial=start)
    return [
        torch.frombuffer(memory, dtype=t.dtype, count=t.numel(), offset=offset).as_strided(t.shape, t.stride())
        if t.numel()
        else t.detach().clone()
        for t, offset in zip(like, offsets, strict=False)
    ]


def laid_out_as(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` in the parameter's dtype and memory order, which the fused kernels take for granted.

    It is on the parameter's device too, unless that is `meta`.
    """
    device = tensor.device if parameter.is_meta else parameter.device
    if tensor.is_sparse:
        return torch.zeros_like(parameter, device=device).add_(tensor.to(device))
    if (tensor.stride(), tensor.dtype, tensor.device) == (parameter.stride(), parameter.dtype, device):
        return tensor
    return torch.empty_like(parameter, device=device).copy_(tensor)


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of a tensor that fills one stretch of memory."""
    return tensor.as_strided((tensor.numel(),), (1,))


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def _in_equal_stretches(lengths: list[int], workers: int, cut: int) -> tuple[list[int], int]:
    """Return each tensor's start and the total length, for equal stretches cut at multiples of `cut` into a tensor."""
    step = cut if max(lengths) > cut else FINE_CUT
    stretch = _round_up(max(-(-sum(lengths) // workers), min(max(lengths), cut), 1), step)
    while True:
        starts, end = [], 0
        for length in lengths:
            edge = _round_up(end, stretch)
            starts.append(end + (edge - end) % cut if end + length > edge else end)
            end = _round_up(starts[-1] + length, FINE_CUT)
        if end <= stretch * workers:
            return starts, stretch * workers
        stretch += step


class Layout:
    """Where some parameters of one dtype lie in a flat tensor, and which stretch of it belongs to each worker."""

    allocate: Callable[..., torch.Tensor] = staticmethod(torch.empty)

    def __init__(
        self,
        like: Gradients,
        device: torch.device,
        workers: int,
        owners: Mapping[int, int] | None = None,
        *,
        equal_at: int | None = None,
    ) -> None:
        """With `owners`, no parameter is split. Otherwise the stretches are about equal, and cut at multiples of CUT.

        With `equal_at` they are cut at multiples of that, and padded to one length, as an all-gather needs.
        """
        indices = sorted(like, key=owners.__getitem__) if owners else list(like)
        self.dtype, self.device = like[indices[0]].dtype, device
        if equal_at:
            starts, self.length = _in_equal_stretches([like[index].numel() for index in indices], workers, equal_at)
        else:
            lengths = (padded_bytes(like[index]) // self.dtype.itemsize for index in indices)
            *starts, self.length = accumulate(lengths, initial=0)
        self.nbytes = self.length * self.dtype.itemsize
        self.places = {
            index: Place(like[index].shape, like[index].stride(), start)
            for index, start in zip(indices, starts, strict=True)
        }
        if len(indices) == 1 and not equal_at:  # so that the tensor itself will do as the flat one
            self.length = like[indices[0]].numel()
        if owners:
            firsts = ([p.start for i, p in self.places.items() if owners[i] >= worker] for worker in range(workers))
            self.edges = [min(found, default=self.length) for found in firsts] + [self.length]
        else:
            edges = [self.length * worker // workers for worker in range(workers)]
            self.edges = [*(edges if equal_at else map(self._cut_near, edges)), self.length]
        self.sizes = [stop - start for start, stop in pairwise(self.edges)]

    def _cut_near(self, position: int) -> int:
        starts = [place.start for place in self.places.values()]
        start = max(each for each in starts if each <= position)
        end = min((each for each in starts if each > position), default=self.length)
        below = start + (position - start) // CUT * CUT
        return min(below, min(below + CUT, end), key=lambda cut: abs(cut - position))

    def empty(self, length: int | None = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        length, dtype = self.length if length is None else length, dtype or self.dtype
        return self.allocate(length, dtype=dtype, device=self.device)

    def views(self, flat: torch.Tensor) -> Gradients:
        return {index: flat.as_strided(*place) for index, place in self.places.items()}

    def stretch(self, flat: torch.Tensor, worker: int) -> torch.Tensor:
        return flat[self.edges[worker] : self.edges[worker + 1]]

    def pieces(self, worker: int) -> dict[int, tuple[int, int]]:
        """Return the range, in memory order, that a worker has of each parameter. Empty parameters go to worker 0."""
        found = {}
        for index, (shape, _, start) in self.places.items():
            first, last = (min(max(edge - start, 0), shape.numel()) for edge in self.edges[worker : worker + 2])
            if first < last or not (worker or shape.numel()):
                found[index] = first, last
        return found

    def pack(self, tensors: Gradients) -> torch.Tensor:
        """Move this layout's `tensors` into a flat one. A missing one becomes -0.0, which leaves a sum's bits alone."""
        present = [index for index in self.places if index in tensors]
        if len(self.places) == 1 and present and tensors[present[0]].numel() == self.length:
            place, tensor = self.places[present[0]], tensors[present[0]]
            if (tensor.stride(), tensor.device, tensor.storage_offset()) == (place.stride, self.device, 0):
                return in_memory_order(tensors.pop(present[0]))
        flat = self.empty()
        if len(present) < len(self.places):
            numbers(flat).fill_(-0.0)
        if present:
            views = [flat.as_strided(*self.places[index]) for index in present]
            foreach_copy_(views, [tensors.pop(index).to(self.device) for index in present])
        return flat


def by_dtype(parameters: Sequence[torch.Tensor], indices: Iterable[int]) -> list[list[int]]:
    """The indices, grouped by dtype, in their order."""
    groups: dict[torch.dtype, list[int]] = {}
    for index in indices:
        groups.setdefault(parameters[index].dtype, []).append(index)
    return list(groups.values())
