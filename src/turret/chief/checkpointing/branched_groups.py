"""In a branch, an optimizer keeps the script's groups and hyper-parameters, and takes on what the other has learned."""

import inspect
from typing import Any

import torch
from torch.optim import Optimizer

from turret.checkpoint import weights
from turret.checkpoint.checkpoints import Saved
from turret.chief.checkpointing.saving import Parts, group_title
from turret.errors import CheckpointError, logger
from turret.state import hyper, plain_attributes
from turret.state.train_state import TrainState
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

    def __init__(self, state: TrainState, key: str, saved: Saved, parts: Parts) -> None:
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
        schedules = [name for name in parts.rest["objects"] if name.startswith(("scheduler", "callback Schedule"))]
        if not schedules or any("Plateau" in name for name in schedules):
            self._warn_of_jump(saved, own, theirs)

    def _at_first(self, at: int, name: str) -> Any:
        """Return a group's hyper-parameter as the other run's script gave it, or None."""
        return self._first.get(f"{name} of the {group_title(self._key, at)}")

    def _was_added(self, at: int) -> bool:
        """Whether a callback of the other run has added this group."""
        return self._at_first(0, "lr") is not None and self._at_first(at, "lr") is None

    def _warn_of_jump(self, saved: Saved, own: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> None:
        for at, (now, then) in enumerate(zip(own, theirs, strict=False)):
            if now.get("lr") == self._at_first(at, "lr") != then.get("lr"):
                logger.warning(
                    "The run of %s had moved `lr` to %s, but the branch goes back to the script's %s. To go on at the "
                    "rate it had come to, give the optimizer that one.",
                    *(saved.path, then.get("lr"), now.get("lr")),
                )
                return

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
