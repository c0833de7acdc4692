"""An optimizer's part of a checkpoint, whose state goes by the parameters' names."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from turret.checkpoint import weights
from turret.checkpoint.checkpoints import Saved
from turret.errors import CheckpointError, listed
from turret.objects.trees import tensors_in
from turret.state import optimizers
from turret.strategies.moving import conform_state, map_state
from turret.strategies.plan import names_in_groups
from turret.strategies.wrappers import is_torchs, parts
from turret.tensors import plain_name
from turret.torch_internals import step_hook_count

_MOMENTS: dict[type, tuple[str, ...]] = {
    torch.optim.Adam: ("exp_avg", "exp_avg_sq"),
    torch.optim.AdamW: ("exp_avg", "exp_avg_sq"),
    torch.optim.SGD: ("momentum_buffer",),
}


def _names(model: nn.Module, optimizer: Optimizer) -> list[str]:
    return [plain_name(name) for group in names_in_groups(model, optimizer) for name in group]


def check_groups(model: nn.Module, optimizer: Optimizer, groups: list[dict[str, Any]], saved: Saved) -> None:
    known = {name for group in groups for name in group["params"]}
    if new := [name for name in _names(model, optimizer) if name not in known]:
        raise CheckpointError(
            f"The optimizer trains {listed(new)}, which the one in {saved.path} did not. {weights.BRANCH}"
        )
    for own, then in zip(optimizer.param_groups, groups, strict=False) if type(optimizer) in _MOMENTS else ():
        if wrong := [k for k, v in own.items() if type(v) in (int, float, tuple) and not _is_like(then.get(k, v), v)]:
            raise ValueError(f"{listed(wrong)} is no valid hyper-parameter")


def _is_like(value: Any, model: Any) -> bool:
    """Whether `value` is a number that a kernel takes, or as many of those as `model` has."""
    if type(model) is tuple:
        return isinstance(value, tuple | list) and len(value) == len(model) and all(map(_is_like, value, model))
    return (
        isinstance(value, float) or (isinstance(value, int) and abs(value) < 1 << 53) or type(model) not in (int, float)
    )


def optimizer_state(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """Return the optimizer's `state_dict`, with state by parameter name. Plain hyper-parameters go in "controls"."""
    return named_state(optimizer, _names(model, optimizer))


def named_state(optimizer: Optimizer, names: list[str]) -> dict[str, Any]:
    whole, exported = optimizer.state_dict(), optimizers.export(optimizer)
    is_usual = isinstance(whole, dict) and {"state", "param_groups"} <= whole.keys()
    if not is_usual or (len(exported) > 1 and type(optimizer).state_dict is not Optimizer.state_dict):
        covered = set(map(id, tensors_in(whole)))
        for each in exported:  # a wrapper's `state_dict` may give only the inner one's
            each["state"] = None if covered.issuperset(map(id, tensors_in(each["state"]))) else each["state"]
        return {"own": whole, "within": exported}
    whole, exported[0]["state"] = dict(whole), None
    state = dict(whole.pop("state"))
    by_name = {name: found for index, name in enumerate(names) if (found := state.pop(index, None))}
    groups = [{k: v for k, v in group.items() if isinstance(v, torch.Tensor)} for group in whole.pop("param_groups")]
    saved = {"state": by_name, "other state": state, "group tensors": groups, "extra": whole}
    is_torchs_alone = is_torchs(optimizer) and not step_hook_count(optimizer)
    return saved if is_torchs_alone else saved | {"within": exported}


def _can_be_loaded(value: Any) -> bool:
    """Whether `load_state_dict` gets this part of a parameter's state. torch's would fail on an array."""
    is_usual = isinstance(value, torch.Tensor | int | float | dict | list | tuple)
    return is_usual and not any(isinstance(part, np.ndarray) for _, part in parts(value))


def _with_nested(state: dict[Any, Any]) -> dict[Any, Any]:
    """Add the items of nested dicts, since the optimizer's `load_state_dict` may take them out again."""
    return {key: item for value in state.values() if isinstance(value, dict) for key, item in value.items()} | state


def _is_left_in_place(saved: Any, loaded: Any) -> bool:
    """Whether `saved` is a container that the optimizer's `load_state_dict` has neither unpacked nor converted."""
    return isinstance(loaded, dict | list | tuple) and isinstance(saved, type(loaded))


def _check_moments(kind: type, state: dict[str, Any], parameter: torch.Tensor, name: str) -> None:
    """Refuse state that the fused kernels could not step, since those check nothing."""
    for key in _MOMENTS[kind]:
        is_absent = kind is torch.optim.SGD and state.get(key) is None
        if not is_absent and getattr(state.get(key), "shape", None) != parameter.shape:
            raise ValueError(f"`{key}` of `{name}` is no tensor of that parameter's shape")


def load_optimizer_state(
    model: nn.Module, optimizer: Optimizer, saved: dict[str, Any], saved_weights: dict[str, Any]
) -> None:
    if "own" in saved:
        with optimizers.keeping_identity(optimizer):
            optimizer.load_state_dict(saved["own"])
        optimizers.adopt(optimizer, saved["within"])
        conform_state(optimizer)
        return
    names = _names(model, optimizer)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    found = {index: saved["state"][name] for index, name in enumerate(names) if name in saved["state"]}
    for index, state in found.items() if type(optimizer) in _MOMENTS else ():
        _check_moments(type(optimizer), state, parameters[index], names[index])
    simple = {index: {key: v for key, v in state.items() if _can_be_loaded(v)} for index, state in found.items()}
    with optimizers.keeping_identity(optimizer):
        optimizer.load_state_dict(optimizer.state_dict() | saved["extra"] | {"state": simple | saved["other state"]})
    if "within" in saved:
        optimizers.adopt(optimizer, saved["within"])
    for index, state in found.items():
        parameter = parameters[index]
        loaded = optimizer.state[parameter]
        recast = getattr(saved_weights.get(names[index]), "dtype", parameter.dtype) != parameter.dtype
        # torch's loading garbles strings, and casts each tensor to its parameter's dtype, which may lose bits.
        for key, value in _with_nested(state).items():
            if isinstance(value, torch.Tensor):
                if getattr(loaded.get(key), "dtype", value.dtype) != value.dtype and not recast:
                    loaded[key] = value
            elif key in state and (key not in simple[index] or _is_left_in_place(value, loaded.get(key))):
                loaded[key] = map_state(partial(torch.Tensor.to, device=parameter.device), value)
    for group, tensors in zip(optimizer.param_groups, saved["group tensors"], strict=True):
        group.update(
            {k: v.to(group[k].device) if isinstance(group.get(k), torch.Tensor) else v for k, v in tensors.items()}
        )
    conform_state(optimizer)
