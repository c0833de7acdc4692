"""Set a hyper-parameter, an attribute or a setting by the step."""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer

from turret.callbacks.base import Callback, PartOfExperiment
from turret.callbacks.view import TrainerView
from turret.errors import TurretError, listed, one_of, whole_number
from turret.state import hyper

_ATTRIBUTES = (bool, int, float, str, type(None))


class Schedule(Callback, PartOfExperiment):
    """Before each step, set `name` on `target`: an optimizer, a module of the model, or "settings".

    `values` is a function of the step, or points `{step: value}`. Each point holds until the next, or with
    `linear` leads to it in a straight line. Before the first point nothing is set. `group` picks one of an
    optimizer's groups.
    """

    readonly = True  # it tells the workers itself, which saves comparing all weights at each step

    def __init__(
        self,
        target: Optimizer | nn.Module | Literal["settings"],
        name: str,
        values: Callable[[int], Any] | Mapping[int, Any],
        *,
        linear: bool = False,
        group: int | None = None,
    ) -> None:
        if not (isinstance(target, Optimizer | nn.Module) or (isinstance(target, str) and target == "settings")):
            raise TurretError(f'`target` must be an optimizer, a module or "settings", but it is {target!r}.')
        if not isinstance(name, str):
            raise TurretError(f'`name` must be a string such as "lr", but it is {name!r}.')
        one_of("linear", linear, (True, False))
        self._target, self._name, self._linear, self._group = target, name, linear, group
        self._check_target()
        self._function = values if callable(values) else None
        self._points: dict[int, Any] = {}
        if isinstance(values, Mapping) and values:
            self._points = {whole_number("step", step, 0): self._checked(value) for step, value in values.items()}
        elif not callable(values):
            raise TurretError(
                f"`values` must be a function of the step, or points as in {{1: 0.1, 500: 0.01}}, not {values!r}."
            )
        if linear and (self._function or any(type(value) not in (int, float) for value in self._points.values())):
            raise TurretError("`linear` joins points that are numbers. Leave it out, or give such points.")
        self._steps = sorted(self._points)
        self._last: list[Any] = []  # the value last set, if any

    def _check_target(self) -> None:
        target, group = self._target, self._group
        if group is not None and not isinstance(target, Optimizer):
            raise TurretError("`group` picks one of an optimizer's groups, but `target` is no optimizer.")
        if isinstance(target, Optimizer):
            if group is not None and whole_number("group", group, least=0) >= len(target.param_groups):
                raise TurretError(f"`group` is {group}, but the optimizer's are 0 to {len(target.param_groups) - 1}.")
            known = list(hyper.of_group(target.param_groups[group or 0]))
        elif isinstance(target, nn.Module):
            known = [name for name, value in vars(target).items() if isinstance(value, _ATTRIBUTES)]
        else:
            return
        if self._name not in known:
            known = [name for name in known if not name.startswith("_")]
            raise TurretError(
                f"{type(target).__name__} has no plain value `{self._name}` to schedule. It has {listed(known, 20)}."
            )

    def _checked(self, value: Any) -> Any:
        plain = hyper.plain(value)
        if plain is hyper.OPAQUE or (isinstance(self._target, nn.Module) and not isinstance(plain, _ATTRIBUTES)):
            raise TurretError(f"The schedule of `{self._name}` gives {value!r}. Give a number, a bool or a string.")
        return plain

    def _at(self, step: int) -> list[Any]:
        """Return a list that holds the step's value, or an empty list before the first point."""
        if self._function:
            return [self._checked(self._function(step))]
        after = bisect_right(self._steps, step)
        if after == 0:
            return []
        left = self._steps[after - 1]
        if not self._linear or after == len(self._steps):
            return [self._points[left]]
        right = self._steps[after]
        return [self._points[left] + (self._points[right] - self._points[left]) * (step - left) / (right - left)]

    def on_train_start(self, trainer: TrainerView) -> None:
        target = self._target
        if isinstance(target, nn.Module) and not any(target is part for part in trainer.model.modules()):
            raise TurretError(f"The {type(target).__name__} whose `{self._name}` is scheduled must be part of `model`.")
        if isinstance(target, Optimizer):
            objective = next((each for each in trainer.objectives if target in each.optimizers), None)
            if objective is None:
                raise TurretError(f"The optimizer whose `{self._name}` is scheduled must be one of this trainer's.")
            if self._name == "lr" and objective.schedulers_of(target):
                raise TurretError("Both a Schedule and the `scheduler` set this optimizer's `lr`. Keep one of them.")
        if trainer.step == 0:
            self._last = []

    def due(self, event: str, number: int) -> bool:
        return self._function is not None or self._at(number) not in ([], self._last)

    def on_step_start(self, trainer: TrainerView) -> None:
        self._last = self._at(trainer.step)
        target, (value,) = self._target, self._last
        with trainer.editing(tensors=False):
            if isinstance(target, Optimizer):
                for group in target.param_groups if self._group is None else [target.param_groups[self._group]]:
                    hyper.assign(group, {self._name: value})
            elif isinstance(target, nn.Module):
                setattr(target, self._name, value)
            else:
                trainer.settings[self._name] = value

    def state_dict(self) -> dict[str, Any]:
        return {"name": self._name, "last": self._last, "points": self._points}

    def edits_since(self, state: dict[str, Any], step: int, *, is_finished: bool) -> list[str]:
        if state["name"] != self._name or self._function or not state.get("points"):
            return []
        then, now = ({at: value for at, value in each.items() if at < step} for each in (state["points"], self._points))
        if then == now and state["last"] in (self._at(step), self._at(step + 1)):  # that step may have begun
            return []
        return [f"the Schedule of `{self._name}` has other values up to step {step}"]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._last = state["last"] if state["name"] == self._name else []
