"""Find, compare and set a model's tensors by name."""

from collections.abc import Callable, Iterable

import torch
from torch import nn

from turret.torch_internals import buffer_slots

Edit = Callable[[int], Iterable[tuple[torch.Tensor, torch.Tensor]]]  # from a step: tensors, each with its new value

_SAME_SIZE_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def buffers_of(model: nn.Module) -> dict[str, torch.Tensor | None]:
    """Every buffer by name, those that are None or left out of `state_dict` too."""
    return {
        f"{prefix}.{name}".removeprefix("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in buffer_slots(module).items()
    }


def set_tensors(model: nn.Module, tensors: dict[str, torch.Tensor | None], device: torch.device) -> None:
    """Set parameters and buffers by name; in place where they fit, which keeps ties and memory order."""
    modules, parameters = dict(model.named_modules()), dict(model.named_parameters())
    for path, new in tensors.items():
        prefix, _, name = path.rpartition(".")
        slots = buffer_slots(modules[prefix])
        old = parameters[path] if path in parameters else slots.get(name)
        if old is not None and new is not None and form(old) == form(new) and is_packed(old):
            old.detach().copy_(new.detach())
        elif isinstance(old, nn.Parameter) and new is not None:
            old.data = new.detach().to(device, copy=True)
        else:
            slots[name] = None if new is None else new.detach().to(device, copy=True)


def form(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.layout


def is_packed(tensor: torch.Tensor) -> bool:
    """Whether the elements fill one stretch of memory, in whatever order."""
    if tensor.layout != torch.strided:
        return False
    strides = tensor.stride()
    return tensor.permute(sorted(range(tensor.dim()), key=lambda axis: -strides[axis])).is_contiguous()


def same_bits(one: torch.Tensor | None, other: torch.Tensor | None) -> bool | torch.Tensor:
    """On a GPU the answer may be a tensor, so that many can be read at once."""
    if one is None or other is None:
        return one is other
    if form(one) != form(other):
        return False
    if one.layout != torch.strided:
        one, other = one.to_sparse().coalesce(), other.to_sparse().coalesce()
        return same_bits(one.indices(), other.indices()) and same_bits(one.values(), other.values())
    integers = _SAME_SIZE_INTEGERS.get(one.element_size(), one.dtype)
    one, other = one.detach().view(integers), other.detach().to(one.device).view(integers)
    return torch.equal(one, other) if one.is_cpu else (one == other).all()
