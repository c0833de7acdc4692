"""The roots of the user's objects in a job. Everything reachable from them is the script's state."""

import io
import itertools
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch import nn

from turret.objects.assignments import Root
from turret.objects.fields import is_a, spelled
from turret.objects.walking import is_writer, walk
from turret.state.job import CheckedObjective, Job
from turret.state.train_state import PRIMARY, TrainState
from turret.tensors import plain_name
from turret.torch_internals import gradient_hooks


class Roots(dict[Root, Any]):
    """A dict of roots whose `get` also finds any imported module, for paths that begin at one."""

    def get(self, root: Root, default: Any = None) -> Any:  # type: ignore[override]
        return sys.modules.get(root.owner, default) if root.kind == "import" else super().get(root, default)


def module_roots(model: nn.Module) -> dict[Root, Any]:
    modules = {plain_name(name): module for name, module in model.named_modules()}
    return {Root(f"model.{name}".rstrip("."), "module", name): module for name, module in modules.items()}


def buffer_roots(model: nn.Module) -> dict[Root, Any]:
    """Return a root for each buffer's attributes."""
    buffers = {plain_name(name): buffer for name, buffer in model.named_buffers()}
    return {Root(f"model.{name}", "parameter", name): vars(buffer) for name, buffer in buffers.items()}


def tower_roots(job: Job, state: TrainState) -> dict[Root, Any]:
    """Return the roots of the objects that a forward or backward pass can use."""
    found = module_roots(state.model)
    for name, parameter in state.model.named_parameters():
        found[Root(f"model.{plain_name(name)}", "parameter", plain_name(name))] = vars(parameter)
        if hooks := gradient_hooks(parameter)[0]:
            found[Root(f"the hooks of {name}", "code", plain_name(name))] = hooks
    found |= buffer_roots(state.model)
    found |= {Root("tower", "code", each.name): each.binding.function for each in job.objectives}
    if rollouts := job.primary.rollouts:
        lengths = rollouts.batching.lengths and rollouts.batching.lengths.function
        own = {"generate": rollouts.generate.function, "collate_fn": rollouts.batching.collate_fn, "lengths": lengths}
        found |= {Root(name, "code", PRIMARY): function for name, function in own.items() if function is not None}
    return found


def roots(job: Job, state: TrainState) -> Roots:
    """Return all roots. An object is named by the first root that reaches it, so roots on every worker come first."""
    data = data_roots(job)
    found = {root: each for root, each in data.items() if root.kind == "data"} | tower_roots(job, state)
    for each in job.objectives:
        found[Root("grad_transforms", "code", each.name)] = each.grad_transforms
        found[Root("tower_grad_transforms", "code", each.name)] = each.tower_grad_transforms
    found |= {Root("optimizer", "optimizer", key): optimizer for key, optimizer in state.optimizers.items()}
    found |= {Root("the data to evaluate", "kept", str(at)): each for at, each in enumerate(job.kept_data)}
    found |= data
    if job.primary.rollouts and job.primary.rollouts.score is not None:
        # Not a root itself, since an object that a tower reaches too has to be found there, and so be sent.
        found[Root("rollouts", "score", PRIMARY)] = SimpleNamespace(score=job.primary.rollouts.score)
    return Roots(found)


def iterators_in(job: Job, where: dict[Root, Any]) -> list[str]:
    """Name the iterators whose position cannot be read or set: all but files, counters and parts of the data."""
    data = {id(objective.source.given) for objective in job.objectives}
    nodes = walk(where, lambda value: id(value) in data or is_writer(value))
    others = (io.IOBase, itertools.count, itertools.repeat)
    return [spelled(path) for path, value, *_ in nodes if is_a(value, Iterator) and not is_a(value, others)]


def data_root(objective: CheckedObjective) -> Root:
    return Root("data", "stream" if objective.source.on_chief else "data", objective.name)


def data_roots(job: Job) -> dict[Root, Any]:
    return {data_root(objective): objective.source.given for objective in job.objectives}
