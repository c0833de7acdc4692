"""Let a target network follow another."""

from typing import TYPE_CHECKING

import torch
from torch import nn

from turret.callbacks.arguments import number
from turret.callbacks.base import Callback
from turret.errors import TurretError, listed, whole_number
from turret.names import plain_name

if TYPE_CHECKING:
    from turret.trainer import Trainer


class CopyWeights(Callback):
    """After every `every` steps, target = (1 - tau) · target + tau · source, for parameters and buffers.

    `tau=1` is a hard copy, and a small one is Polyak averaging. Integer buffers are always copied.
    """

    def __init__(self, source: nn.Module, target: nn.Module, *, every: int = 1, tau: float = 1.0) -> None:
        if not (isinstance(source, nn.Module) and isinstance(target, nn.Module)) or source is target:
            raise TurretError(
                "`source` and `target` must be two modules, as in CopyWeights(model.online, model.target)."
            )
        self._source, self._target = source, target
        self._every = whole_number("every", every)
        self._tau = number("tau", tau, lambda tau: 0 < tau <= 1, "above 0 and at most 1")
        self._pairs()

    def _pairs(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        sources, targets = (
            {plain_name(name): t for name, t in (*module.named_parameters(), *module.named_buffers())}
            for module in (self._source, self._target)
        )
        different = sorted(sources.keys() ^ targets.keys()) or [
            name
            for name, source in sources.items()
            if not (nn.parameter.is_lazy(source) or nn.parameter.is_lazy(targets[name]))
            and source.shape != targets[name].shape
        ]
        if different:
            raise TurretError(
                f"`source` and `target` differ in the names or shapes of {listed(different)}. "
                "Build the target as copy.deepcopy(source)."
            )
        return [(source, targets[name]) for name, source in sources.items() if source is not targets[name]]

    def on_train_start(self, trainer: "Trainer") -> None:
        if self._target not in set(trainer.model.modules()):
            raise TurretError(
                "CopyWeights' `target` must be part of `model`, or the workers and checkpoints would not see it."
            )
        if any(nn.parameter.is_lazy(tensor) for pair in self._pairs() for tensor in pair):
            raise TurretError("CopyWeights has a lazy layer that the tower never runs. Call it once before `fit`.")

    def due(self, event: str, number: int) -> bool:
        return number % self._every == 0

    @torch.no_grad()
    def on_step_end(self, trainer: "Trainer") -> None:
        for source, target in self._pairs():
            if self._tau < 1 and (target.is_floating_point() or target.is_complex()):
                target.lerp_(source.to(target), self._tau)
            else:
                target.copy_(source)
