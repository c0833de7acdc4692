"""Keep weights out of what autograd saves for the backward pass, which fetches them again instead."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from turret import torch_internals
from turret.strategies.fully_sharded.shards import Block, Shard
from turret.strategies.released import is_released, placeholder
from turret.tensors import is_dense
from turret.torch_internals import Hooks


class _Origin(NamedTuple):
    """What a storage holds, in `dtype`: a whole block, or a copy of one of its parameters."""

    block: Block
    dtype: torch.dtype
    shard: Shard | None = None


class _Recipe(NamedTuple):
    origin: _Origin
    view: tuple[Any, ...]  # for `as_strided`


def mark(tensor: torch.Tensor, block: Block, shard: Shard | None = None) -> None:
    """Note on the tensor's storage that it holds this block, or just this parameter of the block."""
    vars(tensor.untyped_storage())["origin"] = _Origin(block, tensor.dtype, shard)


def block_under(tensor: torch.Tensor) -> Block | None:
    """The fetched block of which this is a view, if any."""
    origin = _origin(tensor)
    return origin.block if origin and not origin.shard else None


def _origin(tensor: torch.Tensor) -> _Origin | None:
    return _notes(tensor).get("origin")


def _notes(tensor: torch.Tensor) -> dict[str, Any]:
    """Return the attributes of the tensor's storage, or {} if it is not a plain dense tensor."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not is_dense(tensor):
        return {}
    return vars(tensor.untyped_storage())


class SavedWeights:
    """`pack` and `unpack` are hooks for saved tensors."""

    def __init__(self, shards: dict[int, Shard], fetch: Callable[[Block, torch.dtype], torch.Tensor]) -> None:
        """`shards` go by their parameter's `id`. `fetch` gives a block in the dtype asked for, or else in its own."""
        self._shards, self._fetch = shards, fetch

    @torch_internals.outside_modes
    def pack(self, tensor: torch.Tensor) -> Any:
        return self._recipe(tensor) or (tensor.detach(), torch_internals.version(tensor))

    def _recipe(self, tensor: torch.Tensor) -> _Recipe | None:
        if is_released(tensor):
            shard = self._shards[id(tensor)]
            return _Recipe(_Origin(shard.block, tensor.dtype), shard.place)
        origin = _origin(tensor)
        if origin is None and tensor.element_size() == 2 and type(tensor) is torch.Tensor and not tensor.is_sparse:
            cast = self._shards.get(id(torch_internals.cast_leaf(tensor)))
            origin = _Origin(cast.block, tensor.dtype, cast) if cast and cast.like.is_contiguous() else None
        if origin and tensor.dtype == origin.dtype and not tensor.is_conj():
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
        """Return what another hook gets to save: for a recomputed weight a token, as `checkpoint` only passes it on."""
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
            (block, dtype, shard), (shape, stride, offset) = packed
            flat = self._fetch(block, dtype)
            base = (flat.as_strided(*shard.place) if shard else flat).to(dtype)
            return base.as_strided(shape, stride, base.storage_offset() + offset)
        tensor, version = packed
        if torch_internals.version(tensor) != version:  # torch does not look, once there are hooks
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a tensor of shape {tuple(tensor.shape)}. Use the operation that returns a new tensor."
            )
        return tensor
