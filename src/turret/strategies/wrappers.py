"""Look inside an optimizer that is not one of torch's."""

import copy
import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from turret import seeding
from turret.tensors import checksum
from turret.torch_internals import optimizer_attributes, without_hooks
from turret.trees import branches


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _leaves(tree: Any) -> list[Any]:
    found = branches(tree)
    return [leaf for key, child in zip(*found[:2], strict=True) for leaf in (key, *_leaves(child))] if found else [tree]


def within(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, and those that it wraps."""
    found = [optimizer]
    for each in found:
        for value in optimizer_attributes(each).values():
            items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
            found += [item for item in items if isinstance(item, Optimizer) and not any(item is o for o in found)]
    return found


def tensor_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """The attributes that hold tensors of its own, such as slow weights, and nothing else but plain values."""
    found = {}
    for name, value in optimizer_attributes(optimizer).items():
        kinds = set(map(type, _leaves(value)))
        if torch.Tensor in kinds and kinds <= {torch.Tensor, bool, int, float, str, type(None)}:
            found[name] = value
    return found


def why_not_separable(optimizer: Optimizer) -> str | None:
    """Why stepping some parameters on one worker and the rest on another would give another result, if it would."""
    if type(optimizer).__module__.startswith("torch.optim."):
        return None
    if len(within(optimizer)) > 1 or tensor_attributes(optimizer):
        return "keeps state outside `optimizer.state`"
    count = len(parameters_of(optimizer))
    try:
        with warnings.catch_warnings(action="ignore"), seeding.preserved(parameters_of(optimizer)[0].device):
            whole, groups = _rehearse(optimizer, range(count))
            halves = [_rehearse(optimizer, range(first, count, 2)) for first in range(min(count, 2))]
    except Exception:  # it needs the real shapes. The workers' checksums still guard its groups.
        return None
    if whole != {at: weight for weights, _ in halves for at, weight in weights.items()}:
        return "draws random numbers, or steps one parameter by the gradients of others"
    return "counts in its groups" if any(each != groups for _, each in halves) else None


def _rehearse(optimizer: Optimizer, stepped: range) -> tuple[dict[int, int], int]:
    """Step a copy that has tiny parameters, some of them with gradients. Returns their checksums, and its own."""
    originals, generator = parameters_of(optimizer), torch.Generator().manual_seed(0)

    def noise(like: torch.Tensor) -> torch.Tensor:
        return 10 * torch.randn([min(size, 4) for size in like.shape], generator=generator, device="cpu").to(like)

    tiny = [nn.Parameter(noise(parameter)) for parameter in originals]
    own = optimizer_attributes(optimizer) | {"defaults": optimizer.defaults, "param_groups": optimizer.param_groups}
    twin = object.__new__(type(optimizer))
    vars(twin).update(copy.deepcopy(own, dict(zip(map(id, originals), tiny, strict=True))))
    vars(twin).update(without_hooks(optimizer), state=defaultdict(dict))
    for group in twin.param_groups:
        if group.get("lr") == 0:  # as at the start of a warm-up
            group["lr"] = 0.01
    for step in range(3):
        for at, parameter in enumerate(tiny):
            gradient = noise(parameter)
            parameter.grad = gradient if at in stepped else None
        seeding.seed_all(step, tiny[0].device)
        twin.step()
    groups = [{name: value for name, value in group.items() if name != "params"} for group in twin.param_groups]
    numbers = [value for value in optimizer_attributes(twin).values() if isinstance(value, int | float)]
    return {at: checksum(tiny[at]) for at in stepped}, checksum([groups, numbers])
