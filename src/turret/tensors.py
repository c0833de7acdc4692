"""Find, compare and set a model's tensors by name."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from turret.disk import scratch
from turret.objects.trees import map_tensors
from turret.torch_internals import WRAPPER_LEVELS, buffer_slots
from turret.wrapped import is_wrapper, map_parts, parts

Edit = Callable[[int], Iterable[tuple[torch.Tensor, torch.Tensor]]]  # maps a step to (tensor, new value) pairs

SAME_SIZE_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor is an ordinary strided one, neither sparse nor nested."""
    return tensor.layout == torch.strided and not tensor.is_nested


def buffers_of(model: nn.Module) -> dict[str, torch.Tensor | None]:
    """Return every buffer by name, including those that are None or left out of `state_dict`."""
    return {
        f"{prefix}.{name}".removeprefix("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in buffer_slots(module).items()
    }


def with_attributes_of(old: torch.Tensor | None, new: torch.Tensor) -> torch.Tensor:
    """Return `new`, which replaces the buffer `old`, after making it share the user's attributes of `old`."""
    if type(old) is type(new) is torch.Tensor:
        new.__dict__ = vars(old)
    return new


@contextmanager
def keeping_attributes(model: nn.Module) -> Iterator[None]:
    """Keep the attributes that the user has set on buffers, even if the block replaces those buffers."""
    before = buffers_of(model)
    try:
        yield
    finally:
        for name, buffer in buffers_of(model).items():
            if buffer is not None:
                with_attributes_of(before.get(name), buffer)


def set_tensors(model: nn.Module, tensors: Mapping[str, torch.Tensor | None], device: torch.device) -> None:
    """Set parameters and buffers by name; in place where they fit, which keeps ties and memory order."""
    modules, parameters = dict(model.named_modules()), dict(model.named_parameters())
    for path, new in tensors.items():
        prefix, _, name = path.rpartition(".")
        slots = {} if path in parameters else buffer_slots(modules[prefix])
        old = parameters[path] if path in parameters else slots.get(name)
        if old is not None and new is not None and form(old) == form(new) and is_packed(old):
            for target, source in zip(parts(old).values(), parts(new).values(), strict=True):
                target.detach().copy_(source.detach())
        elif isinstance(old, nn.Parameter) and new is not None:
            old.data = scratch.clone(new, device)
        else:
            copy = None if new is None else map_parts(lambda part: part.detach().to(device, copy=True), new)
            slots[name] = None if copy is None else with_attributes_of(old, copy)


def form(tensor: torch.Tensor) -> tuple[object, ...]:
    if is_wrapper(tensor):
        return tensor.shape, tensor.dtype, type(tensor), *map(form, parts(tensor).values())
    return tensor.shape, tensor.dtype, tensor.layout


def is_packed(tensor: torch.Tensor) -> bool:
    """Whether the elements fill one stretch of memory, in whatever order."""
    if is_wrapper(tensor):
        return True  # it has no memory that could be rearranged
    if tensor.layout != torch.strided:
        return False
    strides = tensor.stride()
    return tensor.permute(sorted(range(tensor.dim()), key=lambda axis: -strides[axis])).is_contiguous()


def same_bits(one: torch.Tensor | None, other: torch.Tensor | None) -> bool | torch.Tensor:
    """Whether two tensors are equal bit for bit. On a GPU the answer may be a tensor, so many can be read at once."""
    if one is None or other is None:
        return one is other
    if form(one) != form(other):
        return False
    if is_wrapper(one):
        return all(map(same_bits, parts(one).values(), parts(other).values()))
    if one.layout != torch.strided:
        one, other = one.to_sparse().coalesce(), other.to_sparse().coalesce()
        return same_bits(one.indices(), other.indices()) and same_bits(one.values(), other.values())
    integers = SAME_SIZE_INTEGERS.get(one.element_size(), one.dtype)
    one, other = one.detach().view(integers), other.detach().to(one.device).view(integers)
    return torch.equal(one, other) if one.is_cpu else (one == other).all()


def on_host(numbers: list[Any]) -> list[Any]:
    """Replace the integer and boolean tensors among `numbers` by Python ints, waiting for the GPU only once."""
    on_gpu = [each for each in numbers if isinstance(each, torch.Tensor)]
    read = iter(torch.stack([each.to(on_gpu[0].device, torch.int64) for each in on_gpu]).tolist() if on_gpu else ())
    return [next(read) if isinstance(each, torch.Tensor) else each for each in numbers]


def with_places(tree: Any, device: torch.device) -> dict[str, Any]:
    """Pack a tree for a checkpoint, noting which of its tensors are on the host although the run has a GPU."""
    flags: list[bool] = []
    map_tensors(lambda tensor: flags.append(tensor.device.type != device.type), tree)
    return {"tree": tree, "on host": flags}


def placed(saved: dict[str, Any], device: torch.device) -> Any:
    """Unpack the result of `with_places`, and move to `device` the tensors that were not noted as on the host."""
    flags = iter(saved["on host"])
    if device.type == "cpu" or all(saved["on host"]):
        return saved["tree"]
    return map_tensors(lambda tensor: tensor if next(flags) else tensor.to(device), saved["tree"])


def plain_name(name: str) -> str:
    """A module's or tensor's name without the levels that `torch.compile` and `checkpoint_wrapper` add."""
    return ".".join([piece for piece in name.split(".") if piece not in WRAPPER_LEVELS]) if "_" in name else name
