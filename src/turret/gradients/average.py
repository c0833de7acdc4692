"""The weighted mean of towers' gradients, for hand-written loops."""

import math
from collections.abc import Mapping, Sequence

import torch

from turret.errors import TurretError
from turret.gradients.half import is_half, sum_dtype


def average_gradients(
    gradients: Sequence[Mapping[str, torch.Tensor | None]], weights: Sequence[float] | torch.Tensor | None = None
) -> dict[str, torch.Tensor]:
    """Σ weight · gradient / Σ weight, by name, on the device of the first gradient of that name.

    A missing gradient counts as zero, and a name that no tower has is left out. A tower of weight 0 is
    ignored, NaN and all. Sparse gradients stay sparse unless they meet a dense one.

    >>> average_gradients([{"w": torch.tensor([1.0])}, {"w": torch.tensor([5.0])}], weights=[3, 1])
    {'w': tensor([2.])}
    """
    shares = [1.0] * len(gradients) if weights is None else [float(weight) for weight in weights]
    if len(shares) != len(gradients):
        raise TurretError(f"`weights` has {len(shares)} items for {len(gradients)} towers. Give one per tower.")
    total = sum(shares)
    if not 0 < total < math.inf or min(shares) < 0:
        raise TurretError(f"`weights` must be finite, not negative, and not all 0, but they are {shares}.")
    sums: dict[str, torch.Tensor] = {}
    dtypes: dict[str, torch.dtype] = {}
    for tower, share in zip(gradients, shares, strict=True):
        for name, gradient in tower.items():
            if gradient is None or share == 0:
                continue
            term = gradient.to(sum_dtype(gradient.dtype, len(gradients))) * (share / total)
            dtypes[name] = torch.promote_types(dtypes.get(name, gradient.dtype), gradient.dtype)
            if name in sums:
                if term.shape != sums[name].shape:
                    shapes = f"{tuple(sums[name].shape)} and {tuple(term.shape)}"
                    raise TurretError(f"The towers' gradients for `{name}` have different shapes: {shapes}.")
                term = term.to(sums[name].device)
                term = term + sums[name] if sums[name].is_sparse else sums[name] + term
            sums[name] = term
    means = {name: value.coalesce() if value.is_sparse else value for name, value in sums.items()}
    return {name: mean.to(dtypes[name]) if is_half(dtypes[name]) else mean for name, mean in means.items()}
