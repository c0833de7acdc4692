"""Work on bfloat16 and float16 gradients in float32, a few at a time, in few launches."""

from collections.abc import Iterable, Iterator, Sequence

import torch

from turret.torch_internals import foreach_copy_, foreach_mul_

# Each addition rounds, and at 256 equal terms a sum in bfloat16 stops growing. Up to FEW_TERMS terms lose little, and
# need half the memory and traffic in their own dtype, in which a plain loop and DDP add them too.
FEW_TERMS = 8
_CHUNK = 1 << 23  # elements that are in float32 at once
_LARGE = 1 << 19  # elements. Copying such a tensor takes longer than a launch of its own.


def is_half(dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float16)


def sum_dtype(dtype: torch.dtype, terms: int) -> torch.dtype:
    """The dtype in which to add so many terms one after another."""
    return torch.float32 if terms > FEW_TERMS and is_half(dtype) else dtype


def by_dtype(tensors: Iterable[torch.Tensor]) -> dict[torch.dtype, list[torch.Tensor]]:
    """Group tensors by dtype, since a GPU handles a list in one launch only if it has one dtype."""
    groups: dict[torch.dtype, list[torch.Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.dtype, []).append(tensor)
    return groups


def recast(gradients: dict[int, torch.Tensor], dtypes: dict[int, torch.dtype]) -> Iterator[dict[int, torch.Tensor]]:
    """Empty `gradients`, and yield them in chunks. Each dense one whose index is in `dtypes` is cast to that dtype."""
    casts: dict[tuple[torch.dtype, torch.dtype], list[int]] = {}
    for index, gradient in gradients.items():
        if index in dtypes and not gradient.is_sparse:
            casts.setdefault((gradient.dtype, dtypes[index]), []).append(index)
    for (_, dtype), indices in casts.items():
        for chunk in _chunks([gradients[index].numel() for index in indices]):
            yield dict(zip(indices[chunk], _copies(list(map(gradients.pop, indices[chunk])), dtype), strict=True))
    if gradients:
        yield {index: gradients.pop(index) for index in list(gradients)}


def multiply(values: list[torch.Tensor], factor: torch.Tensor) -> None:
    """Multiply in place by a float32 `factor`, without letting torch first round it to the values' 16 bits."""
    small = [value for value in values if value.numel() < _LARGE and len(values) > 2]
    for value in values:
        if not small or value.numel() >= _LARGE:
            (value if value.dim() else value[None]).mul_(factor[None])  # with a dimension, it keeps its dtype
    for chunk in _chunks([value.numel() for value in small]):
        foreach_mul_(wide := _copies(small[chunk], torch.float32), factor)
        foreach_copy_(small[chunk], wide)


def _copies(tensors: list[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
    foreach_copy_(copies := [torch.empty_like(tensor, dtype=dtype) for tensor in tensors], tensors)
    return copies


def _chunks(sizes: Sequence[int]) -> Iterator[slice]:
    start = filled = 0
    for stop, size in enumerate(sizes, 1):
        filled += size
        if filled >= _CHUNK or stop == len(sizes):
            yield slice(start, stop)
            start, filled = stop, 0
