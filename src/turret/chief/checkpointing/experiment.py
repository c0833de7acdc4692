"""What makes a run one experiment, beside its `identity`: the modules, hyper-parameters, schedules and data.

They are taken from the script before anything is loaded. A resume compares them with those of the run's first script.
"""

import math
from collections.abc import Iterator
from typing import Any

from turret import seeding
from turret.chief.checkpointing import same_data
from turret.chief.workers import Workers
from turret.errors import listed
from turret.gradients.transforms import BuiltIn
from turret.state import hyper, plain_attributes, schedules
from turret.state.job import Job
from turret.state.places import module_roots
from turret.state.train_state import TrainState
from turret.torch_internals import module_fields

Values = dict[str, Any]  # by a name for a message, such as "lr of the optimizer group 0"

# These choose kernels, so they may follow the machine.
_IMPLEMENTATION = ("fused", "foreach", "capturable", "differentiable", "param_names")


def group_title(optimizer_key: str, at: int) -> str:
    return f"{optimizer_key} optimizer group {at}".strip()


def _flat(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield the plain values in a scheduler's state, each with its path."""
    if isinstance(value, dict) and value and all(type(key) is str for key in value):
        for key, item in value.items():
            yield from _flat(item, f"{name}.{key}".lstrip("."))
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for at, item in enumerate(value):
            yield from _flat(item, f"{name}[{at}]")
    elif (plain := hyper.plain(dict(value) if isinstance(value, dict) else value)) is not hyper.OPAQUE:
        yield name, plain


def hyper_parameters(state: TrainState, controls: plain_attributes.PlainAttributes) -> Values:
    """Return the settings and counters of the optimizers and the schedulers."""
    found: Values = {}
    for (kind, key, *attribute), value in controls.items():
        if kind == "optimizer":
            found[f"{attribute[0]} of the {f'{key} optimizer'.strip()}"] = value
        for at, group in enumerate(value) if kind == "groups" else ():
            own = group | {"params": sorted(group["params"])}
            found |= {f"{k} of the {group_title(key, at)}": v for k, v in own.items() if k not in _IMPLEMENTATION}
    for key in state.optimizers:
        own = state.schedulers.get(key, [])
        kinds = [type(each).__name__ for scheduler in own for each in schedules.within(scheduler)]
        found[f"the schedulers of the {f'{key} optimizer'.strip()}"] = kinds
        for at, scheduler in enumerate(own):
            title = f"{key} scheduler {at or ''}".strip()
            found |= {f"{name} of the {title}": value for name, value in _flat(schedules.state_of(scheduler), "")}
    return found


def _adjustable(job: Job, state: TrainState) -> Values:
    """Return the numbers whose edit simply holds from the next step, such as a dropout rate or a clipping limit."""
    found: Values = {}
    for (_, name), value in plain_attributes.settings(state).items():
        if type(value) in (int, float):
            found[f"settings[{name!r}]"] = value
    for root, module in module_roots(state.model).items():
        for name, value in module_fields(module).items():
            # peft keeps a float for each adapter in a dict.
            if type(value) is float or (type(value) is dict and set(map(type, value.values())) == {float}):
                found[f"{root.title}.{name}"] = list(value.values())[:16] if type(value) is dict else value
    for objective in job.objectives:
        for argument in ("grad_transforms", "tower_grad_transforms"):
            built_in = [each for each in getattr(objective, argument) if isinstance(each, BuiltIn)]
            found[f"{objective.name} {argument}".strip()] = [vars(each) for each in built_in]
    return found


def are_same(one: Any, other: Any) -> bool:
    """Whether two plain values are equal, but for the last digits, which another machine may round otherwise."""
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(are_same, one, other))
    if type(one) is float and isinstance(other, int | float):
        return math.isclose(one, other, rel_tol=1e-9) or (math.isnan(one) and math.isnan(other))
    return bool(one == other)


def _edits(now: Values, first: Values, latest: Values) -> list[str]:
    """Describe the script's values that are neither the first script's nor the checkpoint's."""
    found = []
    for name, value in now.items():
        if name in first and not any(are_same(value, each.get(name, first[name])) for each in (first, latest)):
            if name.startswith("params of"):
                found.append(f"the {name} differ in {listed(sorted({*value} ^ {*first[name]}))}")
            else:
                found.append(f"{name} was {first[name]!r:.200}, and is now {value!r:.200}")
    return found


class Experiment:
    def __init__(self, workers: Workers) -> None:
        job, state = self._job, self._state = workers.job, workers.state
        self._script = workers.script
        self.scripted = hyper_parameters(state, plain_attributes.controls(state))
        self._modules = {root.owner: type(module).__name__ for root, module in module_roots(state.model).items()}
        self._adjustable = _adjustable(job, state)
        # An optimizer that an earlier trainer has used, as in a notebook, may be anywhere in its schedule.
        self._is_used = any(each.state for each in state.optimizers.values()) or any(
            schedules.is_used(each) for own in state.schedulers.values() for each in own
        )
        self._factors, self._data = {}, {}
        if job.keeps_checkpoints:
            self._factors = {
                key: [f for s in own for f in schedules.factors(s)] for key, own in state.schedulers.items()
            }
            self._data = same_data.fingerprints_of(job, state)

    def saved(self) -> dict[str, Any]:
        """Return this part of a checkpoint's state. Of the latest values, it holds those that have changed."""
        job, state, entries = self._job, self._state, self._script.ledger.entries
        latest = hyper_parameters(state, plain_attributes.controls(state)) | _adjustable(job, state)
        first = self.scripted | self._adjustable
        has_new_data = any(path[0].kind == "data" and entry.by_callback for (path, _), entry in entries.items())
        return {
            "scripted": self.scripted,
            "experiment": {
                "modules": self._modules,
                "adjustable": self._adjustable,
                "latest": {name: value for name, value in latest.items() if not are_same(value, first.get(name))},
                "factors": self._factors,
                "data": self._data,
                "latest data": same_data.fingerprints_of(job, state) if has_new_data else {},
            },
        }

    def go_on_as(self, rest: dict[str, Any], *, keeps_script: bool) -> None:
        """Take on a checkpoint's first values, for the next one. `keeps_script` spares the model's and the data's."""
        first = {} if keeps_script else rest.get("experiment", {})
        self.scripted = self.scripted | rest.get("scripted", {})
        self._modules, self._data = first.get("modules", self._modules), first.get("data", self._data)
        self._is_used = False

    def edited_hyper_parameters(self, rest: dict[str, Any], step: int) -> list[str]:
        """Describe how the optimizers and the schedulers differ from those in a checkpoint's state."""
        first, experiment = rest.get("scripted", {}), rest.get("experiment", {})
        latest = experiment.get("latest")
        if latest is None:  # earlier releases stored only the groups
            latest = {} if self._is_used else hyper_parameters(self._state, rest["controls"])
            latest = {name: value for name, value in latest.items() if "optimizer" in name}
            first = {} if self._is_used else first
        if self._is_used:
            first = {name: value for name, value in first.items() if name not in latest}
        return _edits(self.scripted, first, latest) + self._edited_functions(experiment.get("factors", {}), step)

    def _edited_functions(self, saved: dict[str, list[dict[int, float]]], step: int) -> list[str]:
        """A function may change only beyond the checkpoint, since the run is then still the one that it describes."""
        for objective in self._job.objectives:
            updates = step // objective.every * objective.repeat
            for key in objective.optimizer_keys:
                for then, now in zip(saved.get(key, ()), self._factors.get(key, ()), strict=False):
                    for at in sorted(then.keys() & now.keys()):
                        if not are_same(then[at], now[at]):
                            return [f"the schedule's factor at step {at} was {then[at]:.6g}, and is now {now[at]:.6g}"]
                        if at >= updates:
                            break
        return []

    def other_edits(self, rest: dict[str, Any], *, is_finished: bool) -> list[str]:
        """Describe how the model and the data differ. If the run `is_finished`, no other edit can hold either."""
        first = rest.get("experiment", {})
        modules, replaced = first.get("modules", self._modules), rest.get("replaced modules", {})
        found = [
            f"`{f'model.{name}'.rstrip('.')}` was {modules.get(name) or 'absent'}, and is now {now or 'absent'}"
            for name, now in (dict.fromkeys(modules, "") | self._modules).items()
            if now not in (modules.get(name, ""), replaced.get(name))
        ]
        with seeding.preserved():
            found += same_data.edits(self._job, self._state, self._data, rest)
        return found + (_edits(self._adjustable, first.get("adjustable", {}), first.get("latest", {})) * is_finished)
