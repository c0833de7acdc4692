"""An optimizer's hyper-parameters as plain values."""

from typing import Any

import numpy as np
import torch

OPAQUE = object()
_PLAIN = (bool, int, float, str, type(None))


def plain(value: Any) -> Any:
    """A copy of `value` in built-in types, or OPAQUE if it is no number, string, or container of those."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, np.generic) or (isinstance(value, torch.Tensor) and value.numel() == 1):
        return plain(value.item()) if not isinstance(value, np.longdouble) else float(value)
    if type(value) is dict:
        items = plain(list(value.items()))
        return OPAQUE if items is OPAQUE else dict(items)
    if type(value) in (tuple, list):
        items = [plain(item) for item in value]
        return OPAQUE if any(item is OPAQUE for item in items) else type(value)(items)
    return OPAQUE


def of_group(group: dict[str, Any]) -> dict[str, Any]:
    """The plain hyper-parameters of one group."""
    return {
        name: found
        for name, value in group.items()
        if name != "params" and (name == "betas" or not holds_tensors(value)) and (found := plain(value)) is not OPAQUE
    }


def holds_tensors(value: Any) -> bool:
    """Whether `value` is a container with a tensor somewhere in it."""
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    return any(isinstance(item, torch.Tensor) or holds_tensors(item) for item in items)


def assign(group: dict[str, Any], values: dict[str, Any]) -> None:
    """Set hyper-parameters. Where the old value is a tensor, it is filled in place."""
    for name, value in values.items():
        if isinstance(group.get(name), torch.Tensor):
            group[name].fill_(value)
        else:
            group[name] = value


def learning_rates(optimizers: list[torch.optim.Optimizer]) -> dict[str, float]:
    """Return each optimizer's first group's learning rate, as `lr`, `lr2` and so on; NaN if it has none."""
    found = {}
    for number, optimizer in enumerate(optimizers, 1):
        rate = optimizer.param_groups[0].get("lr")
        found["lr" if number == 1 else f"lr{number}"] = float("nan") if rate is None else float(rate)
    return found
