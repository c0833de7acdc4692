"""Quantised weights, whose values are more than one plain tensor. Every worker keeps its own, where they are.

torchao's are wrapper tensors. Those of bitsandbytes are subclasses of `Parameter`, with their scales in attributes.
"""

from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch
from torch import nn

from turret import wrapped
from turret.objects.trees import branches
from turret.tensors import keeping_attributes, plain_name


def is_quantised(parameter: torch.Tensor) -> bool:
    """Whether this is a wrapper, or a frozen subclass of `Parameter` that has attributes."""
    if type(parameter) is nn.Parameter:
        return False
    return wrapped.is_wrapper(parameter) or (
        not (parameter.requires_grad or getattr(parameter, "is_plain_parameter", False)) and bool(vars(parameter))
    )


def _settings(value: Any, path: str) -> dict[str, Any]:
    """Return the numbers, strings and dtypes in a tree, by path."""
    if found := branches(value):
        pairs = zip(*found[:2], strict=True)
        return {name: each for key, child in pairs for name, each in _settings(child, f"{path}.{key}").items()}
    if isinstance(value, Enum | torch.dtype):
        return {path: str(value)}
    return {path: value} if type(value) in (bool, int, float, str) else {}


def _description(wrapper: Any) -> dict[str, Any]:
    own = wrapper.__tensor_flatten__()[1] if hasattr(wrapper, "__tensor_flatten__") else vars(wrapper)
    form = {"class": type(wrapper).__name__, "shape": list(wrapper.shape), "dtype": str(wrapper.dtype)}
    return form | _settings(own, "setting")


def entries(model: nn.Module, prefix: str = "") -> dict[str, Any]:
    """Return the model's `state_dict` as a checkpoint holds it. The tensors are not copied.

    A wrapper's entry describes it, and its parts have entries of their own, such as `weight.scale`.
    """
    found: dict[str, Any] = {}
    for path, value in model.state_dict(keep_vars=True).items():
        name = plain_name(prefix + path)
        found |= (
            {name: _description(value), **wrapped.parts(value, name)} if wrapped.is_wrapper(value) else {name: value}
        )
    return found


def _layers(model: nn.Module) -> dict[str, Any]:
    """Return the modules that have a quantised or an integer weight, by the prefix of their entries."""
    return {
        plain_name(f"{name}.").removeprefix("."): module
        for name, module in model.named_modules(remove_duplicate=False)
        if any(is_quantised(p) or not (p.is_floating_point() or p.is_complex()) for p in module.parameters(False))
    }


def tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the `entries` that hold quantised weights and their scales. It works while the rest is sharded."""
    found: dict[str, torch.Tensor] = {}
    for prefix, layer in _layers(model).items():
        plain = [p for p in layer.parameters() if not is_quantised(p)]
        others = {id(each) for each in (*plain, *layer.buffers())}
        found |= {
            n: t for n, t in entries(layer, prefix).items() if isinstance(t, torch.Tensor) and id(t) not in others
        }
    return found


def load_scales(model: nn.Module, saved: Mapping[str, Any]) -> set[str]:
    """Load the scales of bitsandbytes' layers, whose `load_state_dict` rejects them. Return those entries' names."""
    loaded: set[str] = set()
    for prefix, layer in _layers(model).items():
        weight = getattr(layer, "weight", None)
        state: Any = getattr(weight, "quant_state", None)
        if hasattr(state, "from_dict"):
            own = state.as_dict(packed=True)
            packed = {key: saved[f"{prefix}weight.{key}"] for key in own}
            loaded |= {f"{prefix}weight.{key}" for key in own}
            if not all(torch.equal(own[key].cpu(), packed[key].cpu()) for key in own):
                vars(state).update(vars(state.from_dict(packed, layer.weight.device)))
        elif hasattr(weight, "SCB") and f"{prefix}SCB" in saved:
            layer.state_dict(keep_vars=True)["SCB"].copy_(saved[f"{prefix}SCB"])
            loaded.add(f"{prefix}SCB")
    return loaded


def move(model: nn.Module, device: torch.device) -> None:
    """Move a model, and keep bitsandbytes' layers from replacing their weights in a later forward pass."""
    with keeping_attributes(model):
        model.to(device)
    for layer in _layers(model).values():
        # On such a CPU, an evaluation would repack the weight with a loss, in a form that passes no gradient on.
        if getattr(layer, "support_avx512bf16_for_cpu", False):
            layer.support_avx512bf16_for_cpu = False
        if hasattr(layer, "init_8bit_state") and layer.weight.dtype is torch.int8:
            if layer.weight.CB is not None:
                layer.init_8bit_state()
            if layer.state.CB.data_ptr() != layer.weight.data_ptr():
                layer.state.CB, layer.state.SCB = layer.weight.data, layer.state.SCB.to(layer.weight.device)
