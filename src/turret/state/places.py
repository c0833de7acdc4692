"""Where the user's objects hang in a job, and how to set a value at such a place on any worker."""

import dataclasses
import dis
from argparse import Namespace
from collections.abc import Iterable
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import nn

from turret import reachable
from turret.names import plain_name
from turret.reachable import SCALARS, Absent, Path
from turret.state.job import Job
from turret.state.train_state import TrainState
from turret.torch_internals import gradient_hooks


class Root(NamedTuple):
    title: str  # for a message
    kind: str  # "module", "parameter", "optimizer", "code", "data", "stream" or "kept"
    owner: str  # a module's, a parameter's or an objective's name


def module_roots(model: nn.Module) -> dict[Root, Any]:
    modules = {plain_name(name): module for name, module in model.named_modules()}
    return {Root(f"model.{name}".rstrip("."), "module", name): module for name, module in modules.items()}


def roots(job: Job, state: TrainState) -> dict[Root, Any]:
    """Where the user's objects hang in a job."""
    found = module_roots(state.model)
    for name, parameter in state.model.named_parameters():
        found[Root(f"model.{plain_name(name)}", "parameter", plain_name(name))] = vars(parameter)
        if hooks := gradient_hooks(parameter)[0]:
            found[Root(f"the hooks of {name}", "code", plain_name(name))] = hooks
    for each in job.objectives:
        found[Root("tower", "code", each.name)] = each.binding.function
        found[Root("grad_transforms", "code", each.name)] = each.grad_transforms
        found[Root("tower_grad_transforms", "code", each.name)] = each.tower_grad_transforms
        found[Root("optimizer", "optimizer", each.name)] = state.optimizers[each.name]
    found |= {Root("the data to evaluate", "kept", str(at)): data for at, data in enumerate(job.kept_data)}
    return found | data_roots(job)


def data_roots(job: Job) -> dict[Root, Any]:
    return {Root("data", "stream" if o.source.on_chief else "data", o.name): o.source.given for o in job.objectives}


class Assignment(NamedTuple):
    path: Path
    key: Any
    value: Any

    @property
    def root(self) -> Root:
        return self.path[0]

    def __str__(self) -> str:
        return reachable.spelled(self.path, self.key)


def carry_out(assignments: Iterable[Assignment], where: dict[Root, Any]) -> list[Assignment]:
    """Make the assignments, and return those for which there is no place."""
    failed = []
    for each in assignments:
        owner = reachable.find(where, each.path)
        try:
            if owner is Absent:
                raise LookupError
            old = reachable.get(owner, each.key)
            if not (_is_plain(old) and _is_plain(each.value) and repr(old) == repr(each.value)):  # keeps its aliases
                reachable.assign(owner, each.key, each.value)
        except (LookupError, AttributeError, TypeError, ValueError, RuntimeError):
            failed.append(each)
    return failed


def _is_plain(value: Any, depth: int = 6) -> bool:
    """Whether it is a setting: a number or a string, or a small container or record of those."""
    if type(value) in SCALARS:
        return True
    if isinstance(value, SimpleNamespace | Namespace) or dataclasses.is_dataclass(type(value)):
        value = getattr(value, "__dict__", Absent)
    if not depth or type(value) not in (list, tuple, dict) or len(value) > 1000:
        return False
    return all(_is_plain(item, depth - 1) for item in (value.items() if type(value) is dict else value))


@lru_cache(4096)
def _read_and_written(code: CodeType) -> frozenset[str]:
    steps = list(dis.get_instructions(code))
    read, written = (
        {s.argval for s in steps if s.opname in (f"{verb}_GLOBAL", f"{verb}_ATTR")} for verb in ("LOAD", "STORE")
    )
    return frozenset(read & written)


def _kept_by_code(owner: Any) -> set[str]:
    """The names that some function of a module or a class both reads and writes, as it does a flag for `loaded`."""
    values = (owner.__globals__ if isinstance(owner, FunctionType) else vars(owner)).values()
    functions = [v.__func__ if type(v) in (classmethod, staticmethod) else v for v in (*values, owner)]
    return {name for each in functions if type(each) is FunctionType for name in _read_and_written(each.__code__)}


def settings_in_code(job: Job, state: TrainState) -> list[Assignment]:
    """The plain globals and class attributes that the job uses. A worker's own import may have left them otherwise."""
    found = []
    for path, owner, fields, _ in reachable.walk(roots(job, state)):
        if issubclass(type(owner), FunctionType | type | ModuleType) and path[0].kind != "stream":
            plain = {
                key: value for key, value in (fields or {}).items() if not key.startswith("__") and _is_plain(value)
            }
            own = _kept_by_code(owner) if plain else ()
            found += [Assignment(path, key, value) for key, value in plain.items() if key not in own]
    return found
