"""The differentiable concatenation behind `turret.gather`."""

from collections.abc import Callable
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch

from turret.errors import TurretError
from turret.tower.binding import sketch


class Contribution(NamedTuple):
    """One tower's input to a meeting: a point, such as a `gather`, at which all towers wait for each other."""

    tower: int
    label: str  # names the meeting, and must be the same for all towers
    differentiable: bool
    tensor: torch.Tensor


class Meeting:
    """Every tower's contribution, in order. Their concatenation or sum is computed once per worker."""

    def __init__(self, contributions: list[Contribution]) -> None:
        self.contributions = contributions
        self.differentiable = any(each.differentiable for each in contributions)

    @cached_property
    def joined(self) -> tuple[torch.Tensor, dict[int, slice]]:
        """The concatenation, and each tower's rows in it."""
        pieces = [each.tensor for each in self.contributions]
        if len({(piece.dtype, piece.shape[1:]) for piece in pieces}) > 1:
            raise TurretError(
                "turret.gather needs tensors that differ only in their first dimension, but the towers gave "
                f"{', '.join(map(sketch, pieces))}. Pad them to one shape."
            )
        edges = pairwise(accumulate(map(len, pieces), initial=0))
        return torch.cat(pieces), {
            each.tower: slice(*edge) for each, edge in zip(self.contributions, edges, strict=True)
        }

    @cached_property
    def total(self) -> torch.Tensor | None:
        """The sum of the tensors, each of which has one row or none."""
        rows = [each.tensor[0] for each in self.contributions if len(each.tensor)]
        if not rows:
            return None
        total = rows[0].to(torch.promote_types(rows[0].dtype, torch.float32), copy=True)
        for row in rows[1:]:
            total += row
        return total.to(rows[0].dtype)


Meet = Callable[[Contribution], Meeting]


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
        self.before_meeting: Callable[[], None] | None = None

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, torch.Tensor) or tensor.dim() == 0 or tensor.is_sparse:
            raise TurretError(f"turret.gather needs a dense tensor with a first dimension, not {sketch(tensor)}.")
        self._calls += 1
        label = f"gather {self._calls}"
        meeting = self._attend(label, tensor)
        whole, rows = meeting.joined
        return self._linked(label, meeting, tensor, whole.clone(), rows[self._tower])

    def sum(self, label: str, row: torch.Tensor) -> torch.Tensor | None:
        """Return the sum of the towers' rows, or None if there are none. Each tower gives one row or none."""
        meeting = self._attend(label, row)
        if meeting.total is None:
            return None
        if not meeting.differentiable:
            return meeting.total
        return self._linked(label, meeting, row, meeting.total[None].clone(), slice(len(row)))[0]

    def close(self) -> None:
        """Break the cycle through the autograd graph back to this object, which Python's collector cannot see."""
        self.last_token = self.before_meeting = None

    def _attend(self, label: str, tensor: torch.Tensor) -> Meeting:
        if self.before_meeting:
            self.before_meeting()
        differentiable = tensor.requires_grad and torch.is_grad_enabled()
        # A copy, since this tower may go on to change the tensor before the next has read it.
        return self._meet(Contribution(self._tower, label, differentiable, tensor.detach().clone()))

    def _linked(
        self, label: str, meeting: Meeting, tensor: torch.Tensor, result: torch.Tensor, own: slice
    ) -> torch.Tensor:
        """Link `result` into the graph, so that `tensor` gets the rows `own` of all towers' summed gradients for it."""
        if not meeting.differentiable:
            return result
        token = self.last_token if self.chaining and self.last_token is not None else self.first_token
        result, token = _Joined.apply(tensor, token, [result], own, self, label)
        if self.chaining:
            self.last_token = token
        return result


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
        # The sum is another differentiable meeting, so that a gradient penalty can differentiate this too.
        gatherer = ctx.gatherer
        total = gatherer.sum(f"the gradient of {ctx.label}", ctx.none if gradient is None else gradient.unsqueeze(0))
        own = total[ctx.own].clone() if total is not None and ctx.needs_input_grad[0] else None
        return own, torch.empty_like(gatherer.first_token), None, None, None, None
