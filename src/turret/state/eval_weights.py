"""Optimizers with `train()` and `eval()`, such as the schedule-free ones, which give the model other weights to score.

Their `train()` restores the weights only up to rounding, so Turret copies the training weights and puts those back.
"""

from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from turret.checksums import checksum
from turret.errors import TurretError
from turret.state import hyper
from turret.state.train_state import TrainState
from turret.strategies.wrappers import parameters_of, within
from turret.torch_internals import optimizer_attributes


class Switch(NamedTuple):
    """What `eval()` has done to one parameter."""

    parameter: torch.Tensor
    training: torch.Tensor  # its value before, on the host
    mark: int  # the checksum of its value after


class Switched(NamedTuple):
    optimizers: list[Optimizer]
    weights: list[Switch]
    modes: list[list[bool]]  # of each of those optimizers, in eval mode


def switchable(state: TrainState) -> list[Optimizer]:
    """For each optimizer and those that it wraps, return the outermost one with `train()` and `eval()`."""
    found = (next(filter(_has_modes, within(optimizer)), None) for optimizer in state.optimizers.values())
    return [optimizer for optimizer in found if optimizer]


def _has_modes(optimizer: Optimizer) -> bool:
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


def _flags(optimizer: Optimizer) -> list[Any]:
    attributes = [value for value in optimizer_attributes(optimizer).values() if isinstance(value, int | str)]
    return [attributes, checksum(list(map(hyper.of_group, optimizer.param_groups)))]


def _modes(optimizer: Optimizer) -> list[bool]:
    owners = optimizer_attributes(optimizer), *optimizer.param_groups[:1]
    return [value for owner in owners for name, value in owner.items() if type(value) is bool and "train" in name]


def _mark(parameter: torch.Tensor) -> int:
    return checksum(parameter.detach().cpu())


def _call(optimizer: Optimizer, mode: str) -> None:
    try:
        with torch.no_grad():
            getattr(optimizer, mode)()
    except Exception as error:
        raise TurretError(f"{type(optimizer).__name__}.{mode}() raised {type(error).__name__}: {error}") from error


def to_eval(state: TrainState) -> None:
    """Put the optimizers in eval mode. The weights and the optimizers' state must be unsharded.

    An optimizer that the script has already put in eval mode stays there after `undo`.
    """
    switched = state.switched = Switched([], [], [])
    for optimizer in switchable(state):
        stepped = [p for p in parameters_of(optimizer) if p.requires_grad or optimizer.state.get(p)]
        before, flags = [parameter.detach().to("cpu", copy=True) for parameter in stepped], _flags(optimizer)
        try:
            _call(optimizer, "eval")
        finally:
            changed = [s for s in map(Switch, stepped, before, map(_mark, stepped)) if s.mark != checksum(s.training)]
            switched.weights.extend(changed)
            switched.optimizers.extend([optimizer] if changed or flags != _flags(optimizer) else [])
    switched.modes.extend(map(_modes, switched.optimizers))


def is_in_eval(state: TrainState) -> bool:
    """Whether `to_eval` still holds. After `fit`, the script may have called `train()`."""
    if state.switched and state.switched.modes != list(map(_modes, state.switched.optimizers)):
        state.switched = None
    return state.switched is not None


def undo(state: TrainState) -> None:
    """Undo `to_eval`. A parameter that has been changed since gets what `train()` makes of it."""
    switched, state.switched = state.switched or Switched([], [], []), None
    marks = {id(each.parameter): each.mark for each in switched.weights}  # two objectives may step one parameter
    untouched = [each for each in switched.weights if _mark(each.parameter) == marks[id(each.parameter)]]
    for optimizer in reversed(switched.optimizers):
        _call(optimizer, "train")
    for each in reversed(untouched):
        each.parameter.detach().copy_(each.training)


def to_training(state: TrainState) -> None:
    """Put all optimizers in train mode, at the start of `fit`."""
    switched = state.switched.optimizers if state.switched else []
    undo(state)
    for optimizer in switchable(state):
        if optimizer not in switched:
            _call(optimizer, "train")
