"""Wrapper tensors, such as torchao's: subclasses with no memory of their own, whose values are in inner tensors.

A wrapper knows few operations, and even its `clone` may round anew. So Turret only ever handles its parts.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from turret.torch_internals import make_wrapper_subclass


def is_wrapper(value: Any) -> bool:
    kind: Any = type(value)
    if kind is torch.Tensor or kind is nn.Parameter or not issubclass(kind, torch.Tensor):
        return False
    if kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ or value.is_nested:
        return False
    return hasattr(kind, "__tensor_flatten__") or not value.data_ptr()


def _inner(wrapper: Any) -> dict[str, torch.Tensor]:
    if hasattr(wrapper, "__tensor_flatten__"):
        return {name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]}
    return {name: value for name, value in vars(wrapper).items() if isinstance(value, torch.Tensor)}


def attributes(wrapper: torch.Tensor) -> dict[str, Any]:
    """Return all that `build` needs to set on a wrapper, including its inner tensors."""
    return vars(wrapper) | _inner(wrapper)


def parts(tensor: torch.Tensor, name: str = "") -> dict[str, torch.Tensor]:
    """Return the plain tensors that hold the values, under names that begin with `name`. A plain one is its own."""
    if not is_wrapper(tensor):
        return {name: tensor}
    return {path: part for key, each in _inner(tensor).items() for path, part in parts(each, f"{name}.{key}").items()}


def build(
    kind: type, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, own: dict[str, Any]
) -> torch.Tensor:
    """Make a wrapper with the attributes `own`, without calling any code of its class."""
    device = next((value.device for value in own.values() if isinstance(value, torch.Tensor)), None)
    wrapper: torch.Tensor = make_wrapper_subclass(kind, shape, strides, dtype=dtype, device=device)
    vars(wrapper).update(own)
    return wrapper


def map_parts(change: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor with `change` applied to each of its `parts`. If none has changed, it is the same object."""
    if not is_wrapper(tensor):
        return change(tensor)
    old = _inner(tensor)
    new = {name: map_parts(change, each) for name, each in old.items()}
    if all(new[name] is old[name] for name in old):
        return tensor
    return build(type(tensor), tensor.shape, tensor.stride(), tensor.dtype, vars(tensor) | new)


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a detached copy with the same bits."""
    return map_parts(lambda part: part.detach().clone(), tensor)


def class_name(kind: type) -> str:
    return f"{kind.__module__.replace('__mp_main__', '__main__')}.{kind.__qualname__}"


def loaded_class(name: str) -> type | None:
    """Return the newest subclass of Tensor that has this `class_name`. Nothing is imported to find it."""
    kinds: list[Any] = [torch.Tensor]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    wrappers = [kind for kind in kinds if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__]
    return next((kind for kind in reversed(wrappers) if class_name(kind) == name), None)
