"""Load a checkpoint but keep the script's groups, hyper-parameters and schedulers, as a branch does."""

import inspect
import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch.optim import Optimizer

from turret import torch_internals
from turret.checkpoint import weights
from turret.checkpoint.checkpoints import Saved
from turret.chief.checkpointing.experiment import group_title
from turret.chief.checkpointing.saving import Parts, Saver
from turret.chief.workers import Workers
from turret.data.source import describe
from turret.errors import CheckpointError, TurretError, logger
from turret.state import hyper, plain_attributes
from turret.state.job import Job
from turret.state.schedules import is_used
from turret.state.train_state import TrainState
from turret.step.schedulers import end_epochs, stepped_schedulers
from turret.strategies.wrappers import is_torchs, within

_SCHEDULED = {"lr", "initial_lr", "max_lr", "min_lr", "momentum", "base_momentum", "max_momentum", "weight_decay"}


def _arguments(optimizer: Optimizer) -> set[str]:
    constructors = (vars(kind).get("__init__") for kind in type(optimizer).__mro__)
    return {name for each in constructors if inspect.isfunction(each) for name in inspect.signature(each).parameters}


def _begin_amsgrad(optimizer: Optimizer, group: dict[str, Any]) -> None:
    """Add any missing `max_exp_avg_sq`. Adam makes it only at a first step, and the other run may not have had it."""
    for state in (optimizer.state.get(parameter, {}) for parameter in group["params"]):
        if "exp_avg_sq" in state and "max_exp_avg_sq" not in state:
            state["max_exp_avg_sq"] = torch.zeros_like(state["exp_avg_sq"])


class ScriptedOptimizer:
    """Remembers the script's hyper-parameters, and fits `parts` to its groups. Load `parts`, then call `put_back`."""

    def __init__(self, state: TrainState, key: str, saved: Saved, parts: Parts, was_scheduled: bool) -> None:
        optimizer, self._key, self._first = state.optimizers[key], key, parts.rest.get("scripted", {})
        self._groups = [(each, list(map(hyper.of_group, each.param_groups))) for each in within(optimizer)]
        self._attributes = [
            (each, {k: v for k, v in vars(each).items() if k in _arguments(each) and type(v) in (int, float, bool)})
            for each in within(optimizer)
        ]
        controls, learned = parts.rest["controls"], parts.optimizers[key]
        own, theirs = plain_attributes.read(state)["groups", key], controls["groups", key]
        if "within" not in learned:  # its state goes by name, so the groups may be other ones
            trained = {name for group in own for name in group["params"]}
            added = [
                at for at, group in enumerate(theirs) if self._was_added(at) and trained.isdisjoint(group["params"])
            ]
            controls["groups", key] = own + [theirs[at] for at in added]
            learned["group tensors"] = [{}] * len(own) + [learned["group tensors"][at] for at in added]
        elif [group["params"] for group in own] != [group["params"] for group in theirs[: len(own)]]:
            raise CheckpointError(
                f"The {type(optimizer).__name__} in {saved.path} has other parameters in its groups than this one, "
                f"which therefore cannot take on its state. {weights.WAY_ON}"
            )
        if not (was_scheduled or state.schedulers.get(key)):
            self._keep_moved(theirs)

    def _at_first(self, at: int, name: str) -> Any:
        """Return a group's hyper-parameter as the other run's script gave it, or None."""
        return self._first.get(f"{name} of the {group_title(self._key, at)}")

    def _was_added(self, at: int) -> bool:
        """Whether a callback of the other run has added this group."""
        return self._at_first(0, "lr") is not None and self._at_first(at, "lr") is None

    def _keep_moved(self, theirs: list[dict[str, Any]]) -> None:
        """Keep what a callback has made of a hyper-parameter, if both scripts have given it the same value."""
        for at, (now, then) in enumerate(zip(self._groups[0][1], theirs, strict=False)):
            now.update({name: then[name] for name in now.keys() & then.keys() if now[name] == self._at_first(at, name)})

    def put_back(self) -> None:
        """Restore the script's hyper-parameters, but not the counters that a non-torch optimizer keeps in its groups.

        A counter is a number that the other run has changed, under a name that the constructor does not take.
        """
        for optimizer, groups in self._groups:
            given = _SCHEDULED | _arguments(optimizer)
            for at, (group, values) in enumerate(zip(optimizer.param_groups, groups, strict=False)):
                counted = {
                    name
                    for name in (() if is_torchs(optimizer) else values.keys() - given)
                    if type(group.get(name)) in (int, float) and group[name] != self._at_first(at, name)
                }
                hyper.assign(group, {name: value for name, value in values.items() if name not in counted})
                if is_torchs(optimizer) and group.get("amsgrad"):
                    _begin_amsgrad(optimizer, group)
        for optimizer, attributes in self._attributes:
            vars(optimizer).update(attributes)


def load_with_scripts_hyper_parameters(
    saved: Saved, parts: Parts, workers: Workers, saver: Saver, had: Collection[str] | None = None
) -> None:
    """Advance the schedulers from their start. `had` names all objects in the checkpoint, if `parts` lacks some."""
    job, state, rest = workers.job, workers.state, parts.rest
    _refuse_used_schedulers(state)
    was_scheduled = any(name.startswith(("scheduler", "callback Schedule")) for name in had or rest["objects"])
    scripted = [ScriptedOptimizer(state, key, saved, parts, was_scheduled) for key in state.optimizers]
    rest["objects"] = {name: own for name, own in rest["objects"].items() if not name.startswith("scheduler")}
    rest["unscheduled"] = []
    saver.load(saved, parts)
    for each in scripted:
        each.put_back()
    _advance_schedulers(job, state, saved.step)


def _refuse_used_schedulers(state: TrainState) -> None:
    for key, optimizer in state.optimizers.items():
        schedulers = stepped_schedulers(state, key)
        if schedulers and (optimizer.state or any(map(is_used, schedulers))):
            raise TurretError(
                "The script's scheduler has to be advanced from its start, but it or its optimizer has been stepped "
                "already. Build both anew."
            )


def _advance_schedulers(job: Job, state: TrainState, step: int) -> None:
    """Step each scheduler as often as its objective has been updated."""
    begun = len(state.finished_updates)  # of the step after
    for objective in job.objectives:
        extra = min(begun, objective.repeat) if (step + 1) % objective.every == 0 else 0
        begun -= extra
        for key in objective.optimizer_keys:
            schedulers = stepped_schedulers(state, key)
            torch_internals.mark_stepped(state.optimizers[key])
            try:
                with warnings.catch_warnings(action="ignore"):
                    for _ in range(step // objective.every * objective.repeat + extra if schedulers else 0):
                        for scheduler in schedulers:
                            scheduler.step()
                    end_epochs(state, key)
            except Exception as error:
                raise TurretError(
                    f"The scheduler cannot be advanced to step {step}, where the run goes on. Give it the length of "
                    f"the whole run, and build the model and the trainer anew. It raised {describe(error)}"
                ) from error
            if schedulers and not any(group.get("lr", 1) for group in state.optimizers[key].param_groups):
                logger.warning(
                    "At step %d, where the run goes on, the scheduler has brought the rate to 0. Its length counts "
                    "the other run's steps too, whatever their batch size.",
                    step,
                )
