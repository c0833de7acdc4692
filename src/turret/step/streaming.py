"""Hand each gradient to the strategy during the backward pass, so that no worker holds all of them."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn

from turret.errors import TurretError
from turret.gradients.summation import Gradients
from turret.gradients.transforms import Transform
from turret.step.accumulation import Accumulator, Pass
from turret.strategies.base import Reducer
from turret.tower.context import active

_INCOMPLETE = 3  # how many batches may wait for a gradient that perhaps never comes


class Streamer(Accumulator):
    """An accumulator that keeps only sparse gradients. A tower's gradient that must be complete waits on the host."""

    def __init__(
        self, model: nn.Module, reducer: Reducer, towers: range, transforms: Sequence[Transform], undo: ExitStack
    ) -> None:
        super().__init__(model, reducer.plan, towers, transforms)
        self._reducer = reducer
        self._batch_of = {index: at for at, batch in enumerate(reducer.batches) for index in batch.indices}
        self._passes: dict[int, Pass] = {}  # by tower; several if they gather
        self._waiting: dict[int, dict[int, int]] = {}  # by tower and batch: how many gradients are held
        for index, parameter in enumerate(reducer.plan.parameters):
            undo.callback(parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index)).remove)

    def _begin_pass(self, own: Pass, alone: bool) -> bool:
        own.whole = bool(self._transforms or self._captured)
        self._passes[own.tower], self._waiting[own.tower] = own, {}
        return False

    def _end_pass(self, own: Pass) -> None:
        del self._passes[own.tower], self._waiting[own.tower]

    def _drain(self, own: Pass) -> None:
        """Nothing is left in `.grad`: `_on_gradient` has taken each gradient as it arrived."""

    def _on_gradient(self, index: int, _parameter: torch.Tensor) -> None:
        own = self._passes.get(active.context.tower) if active.context else None
        if own is None:  # the tower has called backward itself, which is reported later
            return
        if self._plan.exact and index in own.reached and index not in own.held:
            raise TurretError(
                f"The gradient of `{self._plan.names[index]}` came in several parts, which FullySharded cannot add "
                "as one device does under `exact`. Checkpoint activations with use_reentrant=False."
            )
        is_new, gradients = index not in own.held, self._take(own, [index])
        if self._reducer.weights.has_misread:  # so that the update is made again, after `stop_casting`
            gradients = {index: gradient * torch.nan for index, gradient in gradients.items()}
        # Under `exact`, transforms have to run on the device, as on the host they would give other bits.
        if own.whole and not (self._plan.exact and self._transforms):
            gradients = {index: gradient.cpu() for index, gradient in gradients.items()}
        self._hold(own, gradients)
        del gradients
        at, waiting = self._batch_of[index], self._waiting[own.tower]
        if own.whole or self._reducer.batches[at].late:
            return
        waiting[at] = waiting.get(at, 0) + is_new
        if waiting[at] == len(self._reducer.batches[at].indices) or len(waiting) > _INCOMPLETE:
            at = at if waiting[at] == len(self._reducer.batches[at].indices) else next(iter(waiting))
            del waiting[at]
            self._send(own, at, own.held)

    def _send(self, own: Pass, batch: int, held: Gradients) -> None:
        device, indices = self._reducer.group.device, self._reducer.batches[batch].indices
        gradients = {index: held.pop(index).to(device) for index in indices if index in held}
        size = self._magnitude(gradients.values())
        own.size = own.size + size
        self._weigh(own, gradients)
        self._note_handed(gradients, size)
        self._reducer.take(own.tower, gradients, last=False)

    def _add_rest(self, own: Pass, gradients: Gradients) -> None:
        for batch in sorted({self._batch_of[index] for index in gradients}, reverse=True):
            self._send(own, batch, gradients)
        self._reducer.take(own.tower, {}, last=True)
