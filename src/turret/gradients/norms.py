"""The joint 2-norm of gradients: quickly, or with bits that do not depend on how they are cut among workers."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

import torch

from turret.gradients.half import by_dtype, is_half
from turret.gradients.summation import numbers
from turret.tensors import is_packed
from turret.torch_internals import foreach_norm

BLOCK = 4096  # elements, counted in memory order from a gradient's start

Norm = Callable[[dict[str, torch.Tensor]], torch.Tensor]  # takes gradients by name: at least one, all coalesced


def quick_norm(gradients: Mapping[Any, torch.Tensor]) -> torch.Tensor:
    norms: list[torch.Tensor] = []
    for dtype, values in by_dtype(map(numbers, gradients.values())).items():
        norms += foreach_norm(values, dtype=torch.float32 if is_half(dtype) else None)
    return torch.linalg.vector_norm(torch.stack(norms))


def exact_norm(gradients: dict[str, torch.Tensor]) -> torch.Tensor:
    return block_squares(gradients.values()).sum().sqrt()


def count_blocks(elements: int) -> int:
    return -(-elements // BLOCK)


def block_squares(gradients: Iterable[torch.Tensor]) -> torch.Tensor:
    """The sum of squares of each block of each gradient, in float64.

    Only elementwise kernels are used, since a reduction's order of additions depends on the shape of its input.
    """
    values = [v.as_strided((v.numel(),), (1,)) if is_packed(v) else v.reshape(-1) for v in map(numbers, gradients)]
    most = 64 if values[0].is_cpu else min(max(sum(map(len, values)) // BLOCK // 8, 16), 4096)  # blocks at a time
    sums = [values[0].new_zeros(0, dtype=torch.float64)]
    for batch in _batches(values, most * BLOCK):
        rows = torch.cat(batch).to(torch.promote_types(batch[0].dtype, torch.float32)).square_().view(-1, BLOCK)
        while rows.shape[1] > 1:
            rows = torch.Tensor.add_(*rows.chunk(2, 1))
        sums.append(rows[:, 0].to(torch.float64, copy=True))
    return torch.cat(sums)


def _batches(values: list[torch.Tensor], size: int) -> Iterator[list[torch.Tensor]]:
    """Yield lists of pieces of one dtype, zero-padded to full blocks, with about `size` to twice that many elements."""
    for _, alike in groupby(values, key=lambda value: value.dtype):
        batch, filled, zeros = [], 0, None
        for piece in (piece for value in alike if len(value) for piece in value.split(size)):
            zeros = piece.new_zeros(BLOCK) if zeros is None else zeros
            batch += [piece, zeros[: -len(piece) % BLOCK]]
            if (filled := filled + count_blocks(len(piece)) * BLOCK) >= size:
                yield batch
                batch, filled = [], 0
        if batch:
            yield batch
