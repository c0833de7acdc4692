"""Look inside an optimizer that is not one of torch's."""

import copy
import warnings
from collections import defaultdict, deque
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from turret import seeding
from turret.reachable import SCALARS
from turret.tensors import checksum
from turret.torch_internals import optimizer_attributes, without_hooks
from turret.trees import map_tensors

_PARAMETER, _GENERATOR = "the parameter at", "a generator in the state"


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def within(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, and those that it wraps."""
    found = [optimizer]
    for each in found:
        for value in optimizer_attributes(each).values():
            items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
            found += [item for item in items if isinstance(item, Optimizer) and not any(item is o for o in found)]
    return found


def plain_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """Those that hold nothing but plain values, tensors and generators, with each parameter as its position."""
    positions = {id(parameter): at for at, parameter in enumerate(parameters_of(optimizer))}

    def plain(value: Any) -> Any:
        if id(value) in positions:
            return _PARAMETER, positions[id(value)]
        if isinstance(value, torch.Generator):
            return _GENERATOR, value.get_state()
        if isinstance(value, dict) and "params" not in value:
            return {plain(key): plain(item) for key, item in value.items()}
        if type(value) in (list, tuple, deque):
            return deque(map(plain, value), value.maxlen) if type(value) is deque else type(value)(map(plain, value))
        if type(value) in (*SCALARS, torch.Tensor, np.float64, np.ndarray):
            return value
        raise TypeError

    found = {}
    for name, value in optimizer_attributes(optimizer).items():
        with suppress(TypeError):
            found[name] = plain(value)
    return found


def set_attributes(optimizer: Optimizer, attributes: dict[str, Any]) -> None:
    """Take on what `plain_attributes` gave."""
    parameters = parameters_of(optimizer)

    def live(value: Any, old: Any = None) -> Any:
        mark = value[0] if type(value) is tuple and len(value) == 2 and type(value[0]) is str else None
        if mark == _PARAMETER:
            return parameters[value[1]]
        if mark == _GENERATOR:
            return (old if isinstance(old, torch.Generator) else torch.Generator()).set_state(value[1].cpu())
        if isinstance(value, dict):
            items = {live(key): live(item) for key, item in value.items()}
            return defaultdict(old.default_factory, items) if isinstance(old, defaultdict) else items
        if type(value) in (list, tuple, deque):
            return deque(map(live, value), value.maxlen) if type(value) is deque else type(value)(map(live, value))
        return placed_like(old, value, parameters[0].device) if isinstance(value, torch.Tensor) else value

    vars(optimizer).update({name: live(value, vars(optimizer).get(name)) for name, value in attributes.items()})


def placed_like(old: Any, new: Any, device: torch.device) -> Any:
    """`new` with its tensors where `old` is, or else, but for counters, on `device`."""
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        return new.to(old.device)
    return map_tensors(lambda tensor: tensor.to(device) if tensor.dim() else tensor, new)


def why_not_separable(optimizer: Optimizer) -> str | None:
    """Why stepping some parameters on one worker and the rest on another would give another result, if it would."""
    if type(optimizer).__module__.startswith("torch.optim."):
        return None
    tensors: list[torch.Tensor] = []
    map_tensors(tensors.append, plain_attributes(optimizer))
    if len(within(optimizer)) > 1 or tensors:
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
