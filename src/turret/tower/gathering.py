"""The differentiable concatenation behind `turret.gather`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from turret.errors import TurretError
from turret.tower.binding import sketch


class Contribution(NamedTuple):
    """What a tower brings to a meeting of all towers."""

    tower: int
    label: str  # which all must share
    differentiable: bool
    tensor: torch.Tensor


Meet = Callable[[Contribution], list[Contribution]]


class Gatherer:
    """One tower's calls of `gather`.

    A chain of empty tokens links the calls. Running backward from the last token makes every tower visit
    every call, in reverse order, whether or not its own loss depends on them.
    """

    def __init__(self, tower: int, meet: Meet) -> None:
        self._tower = tower
        self._meet = meet
        self._calls = 0
        self.first_token = torch.empty(0, requires_grad=True)
        self.last_token: torch.Tensor | None = None
        self.chaining = True  # off during backward, where checkpointed code may gather again

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, torch.Tensor) or tensor.dim() == 0 or tensor.is_sparse:
            raise TurretError(f"turret.gather needs a dense tensor with a first dimension, not {sketch(tensor)}.")
        self._calls += 1
        return self.concatenate(f"gather {self._calls}", tensor, self.chaining)[0]

    def concatenate(self, label: str, tensor: torch.Tensor, chain: bool) -> tuple[torch.Tensor, slice]:
        """All towers' rows, and which of them are this tower's."""
        differentiable = tensor.requires_grad and torch.is_grad_enabled()
        # A copy, since this tower may go on to change the tensor before the next has read it.
        told = self._meet(Contribution(self._tower, label, differentiable, tensor.detach().clone()))
        pieces = {each.tower: each.tensor for each in told}
        if len({(piece.dtype, piece.shape[1:]) for piece in pieces.values()}) > 1:
            raise TurretError(
                "turret.gather needs tensors that differ only in their first dimension, but the towers gave "
                f"{', '.join(map(sketch, pieces.values()))}. Pad them to one shape."
            )
        start = sum(len(piece) for tower, piece in pieces.items() if tower < self._tower)
        whole, own = torch.cat(list(pieces.values())), slice(start, start + len(tensor))
        if not any(each.differentiable for each in told):
            return whole, own
        token = self.last_token if chain and self.last_token is not None else self.first_token
        whole, token = _Joined.apply(tensor, token, [whole], own, self, label)
        if chain:
            self.last_token = token
        return whole, own


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        _tensor: torch.Tensor,
        token: torch.Tensor,
        whole: list[torch.Tensor],
        own: slice,
        gatherer: Gatherer,
        label: str,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.set_materialize_grads(False)
        ctx.own, ctx.gatherer, ctx.label, ctx.none = (own, gatherer, label, whole[0].new_empty(0, *whole[0].shape))
        return whole[0], token.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None, _token: torch.Tensor | None) -> tuple[Any, ...]:
        # Through `concatenate` again, so that a gradient penalty can differentiate this too.
        gatherer = ctx.gatherer
        rows = ctx.none if gradient is None else gradient.unsqueeze(0)
        everyone, _ = gatherer.concatenate(f"the gradient of {ctx.label}", rows, gatherer.chaining)
        total = everyone[:, ctx.own].sum(0) if len(everyone) and ctx.needs_input_grad[0] else None
        return total, torch.empty_like(gatherer.first_token), None, None, None, None
