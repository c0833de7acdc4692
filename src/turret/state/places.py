"""Where the user's objects hang in a job, and how to set a value at such a place on any worker."""

import dataclasses
import dis
from argparse import Namespace
from collections import deque
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from turret import reachable
from turret.aliases import Memory, View, viewed, write_into
from turret.names import plain_name
from turret.reachable import SCALARS, WHOLE, Absent, Path
from turret.state.job import Job
from turret.state.train_state import TrainState
from turret.tensors import checksum, form
from turret.torch_internals import gradient_hooks, module_parts

_PARTS = 10_000  # of a value, among which aliases are looked for


class Root(NamedTuple):
    title: str  # for a message
    kind: str  # "module", "parameter" (or buffer), "optimizer", "code", "data", "stream" or "kept"
    owner: str  # a module's, a parameter's or an objective's name


def module_roots(model: nn.Module) -> dict[Root, Any]:
    modules = {plain_name(name): module for name, module in model.named_modules()}
    return {Root(f"model.{name}".rstrip("."), "module", name): module for name, module in modules.items()}


def buffer_roots(model: nn.Module) -> dict[Root, Any]:
    """The attributes on each buffer."""
    buffers = {plain_name(name): buffer for name, buffer in model.named_buffers()}
    return {Root(f"model.{name}", "parameter", name): vars(buffer) for name, buffer in buffers.items()}


def tower_roots(job: Job, state: TrainState) -> dict[Root, Any]:
    """Where the objects hang that a forward or backward pass can use."""
    found = module_roots(state.model)
    for name, parameter in state.model.named_parameters():
        found[Root(f"model.{plain_name(name)}", "parameter", plain_name(name))] = vars(parameter)
        if hooks := gradient_hooks(parameter)[0]:
            found[Root(f"the hooks of {name}", "code", plain_name(name))] = hooks
    found |= buffer_roots(state.model)
    return found | {Root("tower", "code", each.name): each.binding.function for each in job.objectives}


def roots(job: Job, state: TrainState) -> dict[Root, Any]:
    """Where all the user's objects hang in a job."""
    found = tower_roots(job, state)
    for each in job.objectives:
        found[Root("grad_transforms", "code", each.name)] = each.grad_transforms
        found[Root("tower_grad_transforms", "code", each.name)] = each.tower_grad_transforms
    found |= {Root("optimizer", "optimizer", key): optimizer for key, optimizer in state.optimizers.items()}
    found |= {Root("the data to evaluate", "kept", str(at)): data for at, data in enumerate(job.kept_data)}
    return found | data_roots(job)


def data_roots(job: Job) -> dict[Root, Any]:
    return {Root("data", "stream" if o.source.on_chief else "data", o.name): o.source.given for o in job.objectives}


class Alias(NamedTuple):
    """A part of an assignment's value that is no copy, but the very object that is at another place too."""

    keys: Path  # which lead to it from the value
    home: Path
    view: View | None = None  # if it only shares the memory of the tensor there


class Assignment(NamedTuple):
    path: Path
    key: Any
    value: Any
    aliases: tuple[Alias, ...] = ()

    @property
    def root(self) -> Root:
        return self.path[0]

    def __str__(self) -> str:
        return reachable.spelled(self.path, self.key)


def with_aliases(assignments: list[Assignment], where: dict[Root, Any]) -> list[Assignment]:
    """The same, each with the aliases in its value: of objects that were there before, or of an earlier one's."""
    values = {at: [each.value] for at, each in enumerate(assignments) if each.value is not Absent}
    parts = {at: list(islice(reachable.walk({0: value}, code=False), _PARTS)) for at, value in values.items()}
    if not any(len(nodes) > 1 for nodes in parts.values()):
        return assignments
    avoid = {(id(reachable.find(where, each.path)), each.key) for each in assignments}
    homes = {node.path: node.value for node in reachable.walk(where, avoid=avoid) if node.path[0].kind != "stream"}
    for root, module in where.items():
        own = module_parts(module).items() if root.kind == "module" else ()
        homes |= {(root, name): part for name, part in own if torch.is_tensor(part)}
    by_id, memory = {id(value): path for path, value in homes.items() if _can_change(value)}, Memory(homes)
    found = list(assignments)
    for at, nodes in parts.items():
        each, aliases, linked = assignments[at], [], set[Path]()
        place = each.path if each.key == WHOLE else (*each.path, each.key)
        for node in (node for node in nodes if node.fields and type(node.value) is not set):
            if any(node.path[1:length] in linked for length in range(2, len(node.path) + 1)):
                continue
            for key, part in reachable.children(node.fields) if len(node.fields) <= _PARTS else ():
                keys = (*node.path[1:], key)  # the first is the value's own, in its list
                if not _can_change(part) or (each.key == WHOLE and len(keys) == 1):
                    continue
                if home := (by_id[id(part)], None) if id(part) in by_id else memory.around(part):
                    aliases.append(Alias(keys[1:], *home))
                    linked.add(keys)
                elif each.root.kind != "stream":
                    by_id[id(part)] = (*place, *keys[1:])
        found[at] = each._replace(aliases=tuple(aliases))
    return found


def _can_change(value: Any) -> bool:
    code = isinstance(value, type | FunctionType | ModuleType)
    return isinstance(value, torch.Tensor | np.ndarray | list | dict | set | deque) or (
        hasattr(value, "__dict__") and not code
    )


def _linked(assignment: Assignment, where: dict[Root, Any]) -> Any:
    """Its value, with this process's own objects in place of the copies that it came with."""
    value = assignment.value
    for keys, home, view in assignment.aliases:
        copy, own = reachable.find({0: value}, (0, *keys)), reachable.find(where, home)
        if own is copy or own is Absent or (view and (own := viewed(own, view, copy)) is None):
            continue
        if home[0].kind == "module" and len(home) == 2 and home[1] in module_parts(where[home[0]]):  # loaded apart
            fits = torch.is_tensor(own)
            if fits and not view and not isinstance(own, nn.Parameter) and form(own) != form(copy):
                own.data = copy.to(own.device)
        elif isinstance(copy, torch.Tensor | np.ndarray):
            fits = write_into(own, copy)
        else:  # a forward pass or a step may have made the one here
            fits = isinstance(own, type(copy)) and (home[0].kind not in ("module", "optimizer") or _alike(own, copy))
        value = reachable.replaced(value, keys, own) if fits else value
    return value


def _alike(one: Any, other: Any) -> bool:
    return checksum(reachable.fields(one) or one) == checksum(reachable.fields(other) or other)


def carry_out(assignments: Iterable[Assignment], where: dict[Root, Any]) -> list[Assignment]:
    """Make the assignments, and return those for which there is no place."""
    failed = []
    for each in assignments:
        owner = reachable.find(where, each.path)
        try:
            if owner is Absent:
                raise LookupError
            old, value = reachable.get(owner, each.key), _linked(each, where)
            if each.aliases or not (_is_plain(old) and _is_plain(value) and repr(old) == repr(value)):  # others hold it
                reachable.assign(owner, each.key, value)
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
