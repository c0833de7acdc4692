"""Flat storage: tensors shaped like parameters, laid end to end."""

import mmap
from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch

from turret.gradients.summation import Gradients, numbers
from turret.torch_internals import foreach_copy_

ALIGNMENT = 64  # bytes. Vector kernels round differently at other addresses.


def padded_bytes(tensor: torch.Tensor) -> int:
    return -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT


def total_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(map(padded_bytes, tensors))


def views_in(memory: mmap.mmap, start: int, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Tensors laid out as `like` are, one after another in `memory` from byte `start`."""
    offsets = accumulate(map(padded_bytes, like), initial=start)
    return [
        torch.frombuffer(memory, dtype=t.dtype, count=t.numel(), offset=offset).as_strided(t.shape, t.stride())
        if t.numel()
        else t.detach().clone()
        for t, offset in zip(like, offsets, strict=False)
    ]


def laid_out_as(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` in the parameter's dtype and memory order, which the fused kernels take for granted."""
    if tensor.is_sparse:
        return torch.zeros_like(parameter).add_(tensor)
    if (tensor.stride(), tensor.dtype, tensor.device) == (parameter.stride(), parameter.dtype, parameter.device):
        return tensor
    return torch.empty_like(parameter).copy_(tensor)


class Flat:
    """Room for some of a plan's parameters, all of one dtype, that a collective can move at once."""

    def __init__(self, parameters: Sequence[torch.Tensor], indices: list[int]) -> None:
        like = [parameters[index] for index in indices]
        memory = torch.zeros(total_bytes(like) // like[0].element_size(), dtype=like[0].dtype, device=like[0].device)
        starts = accumulate((padded_bytes(t) // t.element_size() for t in like), initial=0)
        self.numbers = numbers(memory).view(-1)
        self.views = {
            index: memory.as_strided(t.shape, t.stride(), start)
            for index, t, start in zip(indices, like, starts, strict=False)
        }

    def fill(self, tensors: Gradients) -> None:
        """Copy in what there is. The rest becomes -0.0, which leaves any sum's bits alone."""
        present = [index for index in self.views if index in tensors]
        if present:
            foreach_copy_([self.views[i] for i in present], [tensors[i].detach() for i in present])
        if len(present) < len(self.views):
            for index, view in self.views.items():
                if index not in tensors:
                    numbers(view).fill_(-0.0)


def by_dtype(parameters: Sequence[torch.Tensor], indices: Iterable[int]) -> list[list[int]]:
    """The indices, grouped by dtype, in their order."""
    groups: dict[torch.dtype, list[int]] = {}
    for index in indices:
        groups.setdefault(parameters[index].dtype, []).append(index)
    return list(groups.values())
