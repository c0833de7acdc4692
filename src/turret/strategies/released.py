"""A parameter whose values are elsewhere. It keeps its identity, shape, dtype and hooks."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import nn

from turret import torch_internals
from turret.errors import TurretError
from turret.objects.aliases import storage_of
from turret.objects.trees import tensors_in

_ATTRIBUTES = "shape ndim dtype device layout itemsize nbytes requires_grad grad grad_fn is_leaf names output_nr"
_FLAGS = "cpu cuda meta sparse sparse_csr quantized nested mkldnn mps xpu xla"
_METHODS = (
    "size dim ndimension numel nelement element_size get_device is_floating_point is_complex is_inference __len__ "
    "requires_grad_ register_hook register_post_accumulate_grad_hook __hash__ __dir__"
)
_NAMES = (*_ATTRIBUTES.split(), *(f"is_{flag}" for flag in _FLAGS.split()), *torch_internals.PRIVATE_METADATA)
_METADATA = {
    *(
        getattr(getattr(torch.Tensor, n), way)
        for n in _NAMES
        if hasattr(torch.Tensor, n)
        for way in ("__get__", "__set__")
    ),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    *(torch.numel, torch.is_floating_point, torch.is_complex),
}


class Keeper(Protocol):
    def call_with(self, weights: list[torch.Tensor], function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call `function`, whose arguments include these guarded weights, or raise."""


keepers: dict[int, Keeper] = {}  # by the `id` of a guarded parameter


class Guarded(nn.Parameter):
    """A parameter's class for as long as any use of its values has to go by way of its keeper."""

    is_plain_parameter = True  # so that it is not taken for a subclass of the user's

    @classmethod
    @torch_internals.never_compiled
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _METADATA:
            with torch_internals.as_plain_tensors():
                return function(*args, **kwargs)
        weights: list[torch.Tensor] = [tensor for tensor in tensors_in((args, kwargs)) if type(tensor) is Guarded]
        if not weights or id(weights[0]) not in keepers:
            raise TurretError(f"{function} was given a sharded weight in a way that Turret cannot follow.")
        return keepers[id(weights[0])].call_with(weights, function, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), nn.Parameter(self.detach().clone(), self.requires_grad))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter of shape {tuple(self.shape)}, sharded among the workers"


def is_released(tensor: torch.Tensor) -> bool:
    return type(tensor) is Guarded


_on_read: dict[int | None, Callable[[], None]] = {}  # by a placeholder's storage


def _tell_of_read(tensor: torch.Tensor) -> None:
    with torch_internals.as_plain_tensors():
        key = storage_of(tensor.detach() if is_released(tensor) else tensor)
    if key in _on_read:
        _on_read[key]()


@contextmanager
def noticing_reads(listeners: list[tuple[torch.Tensor, Callable[[], None]]]) -> Iterator[None]:
    """Call each function when its `lazily_negated` placeholder is read in a way that bypasses `Guarded`."""
    own = {storage_of(tensor): listener for tensor, listener in listeners}
    _on_read.update(own)
    undo = torch_internals.notice_negated_reads(_tell_of_read)
    try:
        yield
    finally:
        undo()
        for key in own:
            del _on_read[key]


def placeholder(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return a tensor shaped as `like` that takes the memory of one element. Code that reads it unnoticed gets NaN."""
    value = math.nan if like.is_floating_point() or like.is_complex() else 0
    return torch.full((), value, dtype=like.dtype, device=device).expand(like.shape)


def point(parameter: nn.Parameter, values: torch.Tensor, *, guarded: bool = False) -> None:
    """Give a parameter other memory."""
    if type(parameter) is Guarded:
        parameter.__class__ = nn.Parameter  # type: ignore[assignment]
    torch_internals.set_data(parameter, values)
    if guarded:
        parameter.__class__ = Guarded
