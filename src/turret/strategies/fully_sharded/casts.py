"""Find the blocks whose weights autocast casts at every use. Those can travel in its dtype, which changes no result."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from turret import torch_internals
from turret.strategies.fully_sharded.shards import Block, Shard

# Autocast casts every argument of these.
_CASTING = {
    *(F.linear, F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
    *(torch.addmm, torch.mm, torch.bmm, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__),
}


def autocast_dtype(function: Callable[..., Any], kwargs: dict[str, Any], device: torch.device) -> torch.dtype | None:
    """The dtype to which this call would cast a float32 weight, if Turret can make that cast for it."""
    if function not in _CASTING or "out" in kwargs or torch_internals.is_in_functorch():
        return None
    dtype = torch.get_autocast_dtype(device.type)
    return dtype if torch.is_autocast_enabled(device.type) and dtype.itemsize == 2 else None


class Uses:
    """Records how towers have used the weights so far. A wrong guess at their next use costs one fetch."""

    def __init__(self, *, may_cast: bool) -> None:
        self._may_cast = may_cast
        self._casts: dict[tuple[int, torch.dtype], set[int]] = {}  # by block and dtype: the parameters cast to it
        self._dtypes: dict[int, torch.dtype] = {}  # by block, once all its parameters have been cast
        self._uncast: set[int] = set()  # the blocks that have been used in any other way

    def are_all_casts(self, block: Block) -> bool:
        return self._may_cast and block.layout.dtype is torch.float32 and block.number not in self._uncast

    def travel_dtype(self, block: Block) -> torch.dtype:
        return self._dtypes.get(block.number, block.layout.dtype)

    def note_cast(self, shard: Shard, dtype: torch.dtype) -> None:
        cast = self._casts.setdefault((shard.block.number, dtype), set())
        cast.add(shard.index)
        if len(cast) == len(shard.block.shards) and self.are_all_casts(shard.block):
            self._dtypes[shard.block.number] = dtype

    def note_other_use(self, block: Block) -> None:
        self._uncast.add(block.number)
        self._dtypes.pop(block.number, None)


def as_cast_of(weight: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return `values`, linked so that their gradient goes to `weight` as if they had been cast from it."""
    with torch_internals.as_plain_tensors():
        return _CastWeight.apply(weight, values) if weight.requires_grad and torch.is_grad_enabled() else values


class _CastWeight(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, _weight: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return values.detach()

    @staticmethod
    def backward(_ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.float(), None
