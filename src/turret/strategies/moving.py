"""Move a parameter's optimizer state between a device and the host."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from turret.objects.trees import map_tensors
from turret.out_of_memory import is_out_of_memory
from turret.strategies.flat import laid_out_as
from turret.strategies.wrappers import within
from turret.wrapped import is_wrapper, map_parts


def map_state(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """`map_tensors`, which also looks into the deques and the wrapper tensors that optimizers keep."""
    if type(value) is deque:
        return deque(map_state(change, list(value)), value.maxlen)
    if type(value) in (dict, list, tuple):
        items = [map_state(change, item) for item in (value.values() if type(value) is dict else value)]
        return dict(zip(value, items, strict=True)) if type(value) is dict else type(value)(items)
    return map_tensors(partial(map_parts, change), value)


def to_host(value: Any) -> Any:
    """Move the tensors in `value` to the host. Views are copied, since they would travel with all their storage."""
    return map_state(lambda t: t.detach().to("cpu", copy=t.is_sparse or t.untyped_storage().nbytes() > t.nbytes), value)


def _moved(weights: torch.Tensor, value: Any) -> Any:
    def moved(tensor: torch.Tensor) -> torch.Tensor:
        alike = not tensor.is_sparse and (tensor.shape, tensor.dtype) == (weights.shape, weights.dtype)
        return laid_out_as(weights.detach(), tensor) if alike and not is_wrapper(value) else tensor.to(weights.device)

    return map_state(moved, value)


def beside(weights: torch.Tensor, state: dict[str, Any], group: dict[str, Any]) -> dict[str, Any]:
    """Return `state` on the device of `weights`, in their memory order. A step count goes where torch keeps it."""

    counts_on = weights.device if group.get("fused") or group.get("capturable") else torch.device("cpu")
    return {
        name: value.to(counts_on) if name == "step" and torch.is_tensor(value) else _moved(weights, value)
        for name, value in state.items()
    }


def conform_state(optimizer: torch.optim.Optimizer) -> None:
    """Give each moment its parameter's device and memory order."""
    for parameter, state in (item for each in within(optimizer) for item in each.state.items()):
        for name, value in state.items() if isinstance(parameter, torch.Tensor) and isinstance(state, dict) else ():
            if isinstance(value, torch.Tensor) and name != "step":
                state[name] = _moved(parameter, value)


def move_state(optimizers: Iterable[Optimizer], warn: Callable[[str], None], *, but_counts: bool = False) -> None:
    """Put the optimizers' state beside the weights, if there is room for all of it.

    While training, step counts have to stay where they are, since the fused kernels hold those very tensors.
    """
    try:
        moved = [
            (own, beside(parameter, own, group))
            for optimizer in optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
            if (own := optimizer.state.get(parameter))
        ]
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        warn(
            "The optimizer's whole state does not fit on one device, so some of it stays on the host. `fit` can go on "
            "from there; optimizer.step() cannot."
        )
        return
    for own, new in moved:
        own.update({name: value for name, value in new.items() if not (but_counts and name == "step")})
