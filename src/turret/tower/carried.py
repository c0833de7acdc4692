"""`turret.context().state`: what a tower carries from one batch to the next."""

from typing import Any

import torch

from turret.errors import TurretError
from turret.objects.fields import SCALARS

Carried = dict[int, dict[str, Any]]  # by tower


def copied(value: Any, name: str = "turret.context().state", depth: int = 0) -> Any:
    """Return a detached copy, with the memory layout that it would have after a checkpoint is loaded."""
    kind = type(value)
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return value.detach().clone(memory_format=torch.contiguous_format)
    if kind in SCALARS:
        return value
    if depth > 20:
        raise TurretError("turret.context().state is nested more than 20 deep. Keep it flat, and free of cycles.")
    if kind is dict and all(type(key) in SCALARS for key in value):
        return {key: copied(item, f"{name}[{key!r}]", depth + 1) for key, item in value.items()}
    if kind in (list, tuple):
        return kind(copied(item, f"{name}[{at}]", depth + 1) for at, item in enumerate(value))
    raise TurretError(
        f"{name} is a {kind.__name__}, but it can hold only dense tensors, numbers, strings and None, in plain "
        "lists, tuples and dicts."
    )
