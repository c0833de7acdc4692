"""Find where one tensor lies in another's memory, and restore that sharing later."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from turret.tensors import form, is_packed, same_bits
from turret.torch_internals import storage_id

View = tuple[int, tuple[int, ...], tuple[int, ...]]  # an offset into a tensor, strides, and that tensor's strides


def storage_of(tensor: torch.Tensor) -> int | None:
    """Return the tensor's `storage_id`, or None if it is not an ordinary strided tensor."""
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return None
    try:
        return storage_id(tensor.untyped_storage())
    except RuntimeError:  # under torch.func, a tensor has no storage
        return None


def _has_memory(value: Any) -> bool:
    ordinary = type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided
    return ordinary and not (value.is_nested or value.is_meta or value.is_quantized) and value.numel() > 0


def _extent(tensor: torch.Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


class Memory:
    """An index of named tensors by their storage. It never reads their values."""

    def __init__(self, tensors: Mapping[Any, Any]) -> None:
        self._by_storage: dict[int, list[tuple[Any, torch.Tensor]]] = defaultdict(list)
        usable = [(name, each) for name, each in tensors.items() if _has_memory(each) and is_packed(each)]
        for name, tensor in sorted(usable, key=lambda pair: -pair[1].numel()):
            self._by_storage[storage_id(tensor.untyped_storage())].append((name, tensor))

    def around(self, tensor: Any) -> tuple[Any, View] | None:
        """Return the name of the largest indexed tensor that contains `tensor` (the first, if tied), and the view."""
        for name, base in self._by_storage[storage_id(tensor.untyped_storage())] if _has_memory(tensor) else ():
            offset = tensor.storage_offset() - base.storage_offset()
            if base.dtype == tensor.dtype and 0 <= offset <= base.numel() - _extent(tensor):
                return name, (offset, tensor.stride(), base.stride())
        return None


def viewed(base: Any, view: View, like: torch.Tensor) -> torch.Tensor | None:
    """Return the part of `base` that `view` describes, in the shape of `like`, or None if it does not fit."""
    offset, strides, base_strides = view
    if not _has_memory(base) or (base.dtype, base.stride()) != (like.dtype, base_strides):
        return None
    part = base.detach().as_strided(like.shape, strides, base.storage_offset() + offset)
    return part if offset + _extent(part) <= base.numel() else None


def write_into(old: Any, new: Any) -> bool:
    """Copy `new` into the tensor or array `old`, if it fits. Return whether `old` now has those values."""
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        fits = (old.shape, old.dtype) == (new.shape, new.dtype)
        if fits and old.flags.writeable and not np.array_equal(old, new):
            old[...] = new
        return fits and (old.flags.writeable or np.array_equal(old, new))
    if not (_has_memory(old) and _has_memory(new) and form(old) == form(new)):
        return False
    if not same_bits(old, new) and _extent(old) >= old.numel():  # an expanded tensor cannot be written
        old.detach().copy_(new.detach())
        return True
    return bool(same_bits(old, new))
