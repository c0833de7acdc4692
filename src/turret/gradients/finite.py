"""Find NaN and infinity in gradients, at the cost of one read."""

import math
from collections.abc import Iterable

import torch

from turret.gradients.half import by_dtype
from turret.gradients.summation import Number, numbers
from turret.torch_internals import foreach_norm

SAFE = 1e30  # below this magnitude, adding up the towers cannot overflow float32


def magnitude(gradients: Iterable[torch.Tensor], on_gpu: bool) -> Number:
    """Return a measure of the gradients' size that is below SAFE only if every element is finite."""
    if on_gpu:
        groups = by_dtype(value for value in map(numbers, gradients) if value.numel()).values()
        largest = [torch.stack(foreach_norm(values, math.inf)) for values in groups]
        return (largest[0] if len(largest) == 1 else torch.cat(largest)).max() if largest else 0.0
    total = 0.0
    for gradient in gradients:
        if gradient.dtype is torch.float32 and not gradient.is_sparse:
            total += abs(gradient.sum().item())
        else:
            total += abs(numbers(gradient).sum(dtype=torch.float64).item())
    return total


def first_nonfinite(gradients: Iterable[tuple[int, torch.Tensor]]) -> int | None:
    """The index of the first parameter whose gradient holds a NaN or an infinity."""
    return min((index for index, gradient in gradients if not numbers(gradient).isfinite().all()), default=None)
