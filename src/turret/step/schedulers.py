"""Advance the chief's schedulers, and take back an advance that came too early."""

import copy
import inspect
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from turret import torch_internals
from turret.state import hyper
from turret.state.train_state import TrainState
from turret.trees import branches


class _Saved(NamedTuple):
    state: dict[str, Any]
    hyper_parameters: list[dict[str, Any]]


class Schedulers:
    """Objectives go by name. One that has no scheduler is passed over."""

    def __init__(self, state: TrainState, on_chief: bool) -> None:
        self._optimizers = state.optimizers
        self._all = {
            name: s for name, s in state.schedulers.items() if on_chief and not isinstance(s, ReduceLROnPlateau)
        }
        self._before: _Saved | None = None
        self._after: _Saved | None = None

    def can_go_back(self) -> bool:
        return all(map(_is_restorable, self._all.values()))

    def hyper_parameters(self, name: str) -> list[dict[str, Any]]:
        return [hyper.of_group(group) for group in self._optimizers[name].param_groups] if name in self._all else []

    def advance(self, name: str, *, for_now: bool = False) -> None:
        """If only `for_now`, `go_back` may follow."""
        if name not in self._all:
            return
        after, self._after = self._after, None
        if after:  # it is never stepped twice for one update, as its function may count its calls
            self._load(name, after)
            return
        self._before = self._save(name) if for_now else None
        torch_internals.mark_stepped(self._optimizers[name])
        self._all[name].step()

    def go_back(self, name: str, *, succeeded: bool) -> None:
        """Undo `advance`. If that `succeeded`, the next one will give the same result."""
        if name in self._all and self._before:
            self._after = self._save(name) if succeeded else None
            self._load(name, self._before)

    def _save(self, name: str) -> _Saved:
        return _Saved(copy.deepcopy(self._all[name].state_dict()), self.hyper_parameters(name))

    def _load(self, name: str, saved: _Saved) -> None:
        self._all[name].load_state_dict(saved.state)
        for group, values in zip(self._optimizers[name].param_groups, saved.hyper_parameters, strict=True):
            hyper.assign(group, values)


def _is_restorable(scheduler: Any) -> bool:
    """Whether its `state_dict` is torch's, which holds all its attributes, and those are plain values."""
    methods = (
        (type(scheduler).state_dict, type(scheduler).load_state_dict) if isinstance(scheduler, LRScheduler) else ()
    )
    return (
        {method.__module__ for method in methods} == {LRScheduler.__module__}
        and all(map(_is_restorable, torch_internals.inner_schedulers(scheduler)))
        and _is_plain(scheduler.state_dict())
    )


def _is_plain(value: Any) -> bool:
    if found := branches(value):
        return all(map(_is_plain, found[1]))
    return value is None or isinstance(value, Number | str) or inspect.isfunction(value) or type(value) is partial
