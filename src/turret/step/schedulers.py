"""Advance the chief's schedulers, and take back an advance that came too early."""

import copy
import inspect
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from turret import torch_internals
from turret.objects.trees import branches
from turret.state import hyper
from turret.state.counting import Counting, takes_counts
from turret.state.job import Job
from turret.state.schedules import within
from turret.state.train_state import TrainState


def stepped_schedulers(state: TrainState, key: str) -> list[Any]:
    """Those of an optimizer's schedulers that advance with each update."""
    return [each for each in state.schedulers.get(key, ()) if not isinstance(each, ReduceLROnPlateau)]


def end_epochs(state: TrainState, *keys: str) -> None:
    """Bring the schedulers that go by epochs up to the finished ones: those of these optimizers, or of all."""
    for key in keys or state.schedulers:
        for each in state.schedulers.get(key, ()):
            if isinstance(each, Counting) and each.epochs < state.epochs:
                torch_internals.mark_stepped(state.optimizers[key])
                each.end_epochs(state.epochs)


class _Saved(NamedTuple):
    states: list[dict[str, Any]]
    hyper_parameters: list[dict[str, Any]]


class Schedulers:
    """The schedulers of all objectives, by the objective's name. An objective without any is skipped."""

    def __init__(self, job: Job, state: TrainState, on_chief: bool) -> None:
        self._optimizers, self._state = state.optimizers, state
        self._keys = {objective.name: objective.optimizer_keys for objective in job.objectives}
        self._all = {
            name: found
            for name, keys in self._keys.items()
            if on_chief and (found := [each for key in keys for each in stepped_schedulers(state, key)])
        }
        self._attributes = {
            name: [getattr(each, "__dict__", {}) for scheduler in own for each in within(scheduler)]
            for name, own in self._all.items()
        }
        self._scheduled = {key for key in state.optimizers if stepped_schedulers(state, key)}
        self._before: _Saved | None = None
        self._after: _Saved | None = None

    def can_go_back(self) -> bool:
        return all(_is_restorable(each) for schedulers in self._all.values() for each in schedulers)

    def hyper_parameters(self, name: str) -> list[dict[str, Any]]:
        """Return the hyper-parameters of each group of the objective's optimizers; {} if no scheduler sets them."""
        return [
            hyper.of_group(group) if key in self._scheduled else {}
            for key in (self._keys[name] if name in self._all else ())
            for group in self._optimizers[key].param_groups
        ]

    def advance(self, name: str, *, for_now: bool = False) -> None:
        """Step the objective's schedulers. With `for_now`, save their state first so that `go_back` can undo it."""
        if name not in self._all:
            return
        after, self._after = self._after, None
        if after:  # a scheduler is never stepped twice for one update, as its function may count its calls
            self._load(name, after)
            return
        self._before = self._save(name) if for_now else None
        for key in self._keys[name]:
            torch_internals.mark_stepped(self._optimizers[key])
        groups = [group for key in self._keys[name] for group in self._optimizers[key].param_groups]
        before = [(each, each.copy()) for each in (*self._attributes[name], *groups)]
        try:
            for scheduler in self._all[name]:
                scheduler.step()
        except Exception:  # the update counts, so this advance has to be made before the next one
            for each, values in before:
                each.update(values)
            self._state.unscheduled.add(name)
            raise

    def catch_up(self) -> None:
        """Make the advances that raised in an earlier `fit`."""
        for name in sorted(self._state.unscheduled):
            self.advance(name)
            self._state.unscheduled.discard(name)
        end_epochs(self._state)

    def go_back(self, name: str, *, succeeded: bool) -> None:
        """Undo `advance`. If that `succeeded`, the next one will give the same result."""
        if name in self._all and self._before:
            self._state.unscheduled.discard(name)
            self._after = self._save(name) if succeeded else None
            self._load(name, self._before)

    def _save(self, name: str) -> _Saved:
        return _Saved([copy.deepcopy(each.state_dict()) for each in self._all[name]], self.hyper_parameters(name))

    def _load(self, name: str, saved: _Saved) -> None:
        for scheduler, state in zip(self._all[name], saved.states, strict=True):
            scheduler.load_state_dict(state)
        groups = [group for key in self._keys[name] for group in self._optimizers[key].param_groups]
        for group, values in zip(groups, saved.hyper_parameters, strict=True):
            hyper.assign(group, values)


def _is_restorable(scheduler: Any) -> bool:
    """Whether the scheduler uses torch's `state_dict`, which holds all attributes, and those are plain values."""
    if isinstance(scheduler, Counting):  # an update changes only its count, or timm's plain attributes
        return not takes_counts(scheduler.scheduler) or _is_plain(scheduler.state_dict())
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
