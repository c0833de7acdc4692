"""Nested containers of tensors: tuples, named tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

Rebuild = Callable[[list[Any]], Any]


def branches(node: Any) -> tuple[list[Any], list[Any], Rebuild] | None:
    """Return a container's keys and children, and a function that rebuilds it from new children.

    Returns None for a leaf.
    """
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return list(node._fields), list(node), lambda children: type(node)(*children)
    if isinstance(node, tuple | list):
        return list(range(len(node))), list(node), tuple if isinstance(node, tuple) else list
    if isinstance(node, Mapping):
        keys = list(node)
        return keys, [node[key] for key in keys], lambda children: _mapping_like(node, keys, children)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = [field.name for field in dataclasses.fields(node)]
        return names, [getattr(node, name) for name in names], lambda new: _dataclass_like(node, names, new)
    return None


def _mapping_like(model: Mapping[Any, Any], keys: list[Any], children: list[Any]) -> Any:
    items = dict(zip(keys, children, strict=True))
    if not isinstance(model, dict | UserDict) or type(model) is dict:
        return items
    result = copy.copy(model)
    for key, child in items.items():
        result[key] = child
    return result


def _dataclass_like(model: Any, names: list[str], children: list[Any]) -> Any:
    result = copy.copy(model)
    for name, child in zip(names, children, strict=True):
        object.__setattr__(result, name, child)  # frozen dataclasses too
    return result


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """Return the same tree with `function` applied to each tensor."""
    if isinstance(tree, torch.Tensor):
        return function(tree)
    found = branches(tree)
    if found is None:
        return tree
    _, children, rebuild = found
    return rebuild([map_tensors(function, child) for child in children])


def tensors_in(tree: Any) -> list[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        return [tree]
    found = branches(tree)
    return [tensor for child in found[1] for tensor in tensors_in(child)] if found else []


def moves_its_own_way(node: Any) -> bool:
    """Whether `node` has a `.to` that may do more than copy its tensors. A Hugging Face batch's does not."""
    library = str(getattr(getattr(node, "to", None), "__module__", "")).partition(".")[0]
    return hasattr(node, "to") and not (isinstance(node, Mapping) and library == "transformers")


def to_device(tree: Any, device: torch.device, move: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Return the tree on `device`, moving each tensor with `move`. An object's own `.to` decides what it moves."""
    if isinstance(tree, torch.Tensor):
        return move(tree)
    if callable(getattr(type(tree), "to", None)) and not isinstance(tree, torch.nn.Module):
        twin = copy.copy(tree)  # `.to` may work in place
        with _MovingBy(device, move):
            moved = twin.to(device)
        tree = twin if moved is None else moved
        if isinstance(tree, MutableMapping):  # Hugging Face's `.to` skips nested data, such as lists of boxes
            tree.update({k: to_device(v, device, move) for k, v in tree.items() if not isinstance(v, torch.Tensor)})
        return tree
    found = branches(tree)
    if found is None:
        return tree
    _, children, rebuild = found
    return rebuild([to_device(child, device, move) for child in children])


class _MovingBy(TorchFunctionMode):
    """Routes `tensor.to(device)` through `move`."""

    def __init__(self, device: torch.device, move: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._device = device
        self._move = move

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.to and any(
            isinstance(value, torch.device) and value == self._device for value in (*args, *kwargs.values())
        ):
            args = (self._move(args[0]), *args[1:])
        return func(*args, **kwargs)
