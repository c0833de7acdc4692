"""Let a target network follow another."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from turret.callbacks.base import Callback, handles
from turret.callbacks.view import TrainerView
from turret.errors import TurretError, listed, number, whole_number
from turret.tensors import Edit, plain_name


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
        self._on_workers = False
        self._earlier: list[Callback] = []
        self._in_turn = (0, False)  # a step, and whether `on_step_end` (not the workers) makes its copy
        _pairs(source, target)

    def on_train_start(self, trainer: TrainerView) -> None:
        modules = set(map(id, trainer.model.modules()))
        if id(self._target) not in modules:
            raise TurretError(
                "CopyWeights' `target` must be part of `model`, or the workers and checkpoints would not see it."
            )
        if any(nn.parameter.is_lazy(tensor) for pair in _pairs(self._source, self._target) for tensor in pair):
            raise TurretError("CopyWeights has a lazy layer that the tower never runs. Call it once before `fit`.")
        # A subclass may have its own hooks.
        self._on_workers = id(self._source) in modules and type(self) is CopyWeights
        earlier = trainer.callbacks[: trainer.callbacks.index(self)]
        self._earlier = [other for other in earlier if other.pauses and handles(other, "step_end")]
        self._in_turn = (0, False)

    def due(self, event: str, number: int) -> bool:
        """The workers make the copy, unless a callback that comes before this one pauses them at that step."""
        if number % self._every:
            return False
        if self._in_turn[0] != number:  # decide once per step, since the others' `due` may depend on the time
            self._in_turn = number, not self._on_workers or any(c.due("step_end", number) for c in self._earlier)
        return self._in_turn[1] == (event == "step_end")

    def worker_edit(self, trainer: TrainerView) -> Edit | None:
        return partial(_new_values, self._source, self._target, self._tau) if self._on_workers else None

    @torch.no_grad()
    def on_step_end(self, trainer: TrainerView) -> None:
        with trainer.whole_model():
            for target, value in _new_values(self._source, self._target, self._tau, trainer.step):
                target.copy_(value)


def _new_values(source: nn.Module, target: nn.Module, tau: float, _step: int) -> Iterator[tuple[Tensor, Tensor]]:
    for new, old in _pairs(source, target):
        blends = tau < 1 and (old.is_floating_point() or old.is_complex())
        yield old, old.lerp(new.to(old), tau) if blends else new


def _pairs(source: nn.Module, target: nn.Module) -> list[tuple[Tensor, Tensor]]:
    sources, targets = (
        {plain_name(name): t for name, t in (*module.named_parameters(), *module.named_buffers())}
        for module in (source, target)
    )
    different = sorted(sources.keys() ^ targets.keys()) or [
        name
        for name, tensor in sources.items()
        if not (nn.parameter.is_lazy(tensor) or nn.parameter.is_lazy(targets[name]))
        and tensor.shape != targets[name].shape
    ]
    if different:
        raise TurretError(
            f"`source` and `target` differ in the names or shapes of {listed(different)}. "
            "Build the target as copy.deepcopy(source)."
        )
    return [(tensor, targets[name]) for name, tensor in sources.items() if tensor is not targets[name]]
