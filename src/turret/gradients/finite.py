"""Find NaN and infinity in gradients, at the cost of one read."""

from collections.abc import Collection

import torch

from turret.gradients.summation import Gradients, numbers

SAFE = 1e30  # below this magnitude, adding up the towers cannot overflow float32


def magnitude(gradients: Collection[torch.Tensor], on_gpu: bool) -> float | torch.Tensor:
    """A number that is below SAFE only if all is finite. On a GPU it is a tensor, so the host need not wait."""
    if on_gpu and gradients:
        norms = torch._foreach_norm([numbers(gradient) for gradient in gradients])
        return torch.stack(norms).sum(dtype=torch.float32)
    total = 0.0
    for gradient in gradients:
        if gradient.dtype is torch.float32 and not gradient.is_sparse:
            total += abs(gradient.sum().item())
        else:
            total += abs(numbers(gradient).sum(dtype=torch.float64).item())
    return total


def first_nonfinite(gradients: Gradients) -> int | None:
    """The index of the first parameter whose gradient holds a NaN or an infinity."""
    bad = [max(key, ~key) for key, gradient in gradients.items() if not numbers(gradient).isfinite().all()]
    return min(bad, default=None)
