"""Keep weights out of what autograd saves for the backward pass, which fetches them again instead."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from turret import torch_internals
from turret.strategies.fully_sharded.released import is_guarded, placeholder
from turret.strategies.fully_sharded.shards import Block, Shard
from turret.tensors import is_dense
from turret.torch_internals import Hooks
from turret.trees import map_tensors

# Autocast casts every argument of these.
_CASTING = {
    *(F.linear, F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
    *(torch.addmm, torch.mm, torch.bmm, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__),
}


class _Origin(NamedTuple):
    """What a storage holds: a whole block, or a copy of one of its parameters in `dtype`."""

    block: Block
    shard: Shard | None = None
    dtype: torch.dtype | None = None


class _Recipe(NamedTuple):
    origin: _Origin
    view: tuple[Any, ...]  # for `as_strided`


def mark(flat: torch.Tensor, block: Block) -> None:
    vars(flat.untyped_storage())["origin"] = _Origin(block)


def block_under(tensor: torch.Tensor) -> Block | None:
    """The fetched block of which this is a view, if any."""
    origin = _origin(tensor)
    return origin.block if origin and not origin.shard else None


def _origin(tensor: torch.Tensor) -> _Origin | None:
    return _notes(tensor).get("origin")


def _notes(tensor: torch.Tensor) -> dict[str, Any]:
    """Those on its storage."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not is_dense(tensor):
        return {}
    return vars(tensor.untyped_storage())


class SavedWeights:
    """`pack` and `unpack` are hooks for saved tensors."""

    def __init__(self, shards: dict[int, Shard], fetch: Callable[[Block], torch.Tensor]) -> None:
        """`shards` go by their parameter's `id`."""
        self._shards, self._fetch = shards, fetch

    @torch_internals.outside_modes
    def pack(self, tensor: torch.Tensor) -> Any:
        return self._recipe(tensor) or (tensor.detach(), torch_internals.version(tensor))

    def _recipe(self, tensor: torch.Tensor) -> _Recipe | None:
        if is_guarded(tensor):
            shard = self._shards[id(tensor)]
            return _Recipe(_Origin(shard.block), shard.place)
        origin = _origin(tensor)
        if origin is None and tensor.element_size() == 2 and type(tensor) is torch.Tensor and not tensor.is_sparse:
            cast = self._shards.get(id(torch_internals.cast_leaf(tensor)))
            origin = _Origin(cast.block, cast, tensor.dtype) if cast and cast.like.is_contiguous() else None
        if origin and tensor.dtype == (origin.dtype or origin.block.layout.dtype) and not tensor.is_conj():
            return _Recipe(origin, (tensor.shape, tensor.stride(), tensor.storage_offset()))
        return None

    def around(self, hooks: Hooks, recomputes: bool) -> Hooks:
        """Wrap someone else's hooks, which must not keep a parameter: its memory is about to change."""
        pack, unpack = hooks
        if pack == self.pack:
            return hooks
        return lambda tensor: pack(self._to_keep(tensor, recomputes)), lambda packed: self._kept(unpack(packed))

    @torch_internals.outside_modes
    def _to_keep(self, tensor: torch.Tensor, recomputes: bool) -> torch.Tensor:
        """`checkpoint` only hands a recomputed tensor on, so for a weight it gets a token."""
        if recomputes and (recipe := self._recipe(tensor)):
            vars((token := placeholder(tensor, tensor.device)).untyped_storage())["recipe"] = recipe
            return token
        return tensor.detach() if id(tensor) in self._shards else tensor

    @torch_internals.outside_modes
    def _kept(self, tensor: torch.Tensor) -> torch.Tensor:
        recipe = _notes(tensor).get("recipe")
        return self.unpack(recipe) if recipe else tensor

    @torch_internals.outside_modes
    def unpack(self, packed: Any) -> torch.Tensor:
        if type(packed) is _Recipe:
            block, shard, dtype = packed.origin
            flat = self._fetch(block)
            return (flat.as_strided(*shard.place).to(dtype) if shard else flat).as_strided(*packed.view)
        tensor, version = packed
        if torch_internals.version(tensor) != version:  # torch does not look, once there are hooks
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a tensor of shape {tuple(tensor.shape)}. Use the operation that returns a new tensor."
            )
        return tensor

    def cast_frozen(self, function: Callable[..., Any], arguments: Any) -> Any:
        """Make the casts that autocast is about to make. No graph would tell `pack` where those come from."""

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            if not is_guarded(tensor) or tensor.dtype != torch.float32:
                return tensor
            shard, dtype = self._shards[id(tensor)], torch.get_autocast_dtype(tensor.device.type)
            if not torch.is_autocast_enabled(tensor.device.type):
                return tensor
            with torch_internals.as_plain_tensors():
                copy = tensor.to(dtype)
            if dtype != torch.float32:
                vars(copy.untyped_storage())["origin"] = _Origin(shard.block, shard, dtype)
            return copy

        return map_tensors(cast, arguments) if function in _CASTING else arguments
