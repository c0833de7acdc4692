"""Export and load optimizer state wherever users keep it: in wrappers, in attributes and in groups."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from turret.objects.aliases import Memory, viewed, write_into
from turret.objects.fields import Path
from turret.state import hyper
from turret.strategies import wrappers
from turret.strategies.wrappers import parameters_of, placed_like, plain_attributes, set_attributes, within


def export(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Return the full state of each optimizer `within` this one. The tensors are not copied."""
    found, states = [], list[Any]()
    for each in within(optimizer):
        is_new = not any(each.state is state for state in states)  # a wrapper may use the inner one's
        states.append(each.state)
        found.append(
            {
                "state": {at: each.state[p] for at, p in enumerate(parameters_of(each)) if is_new and p in each.state},
                "loose": wrappers.loose_state(each.state) if is_new else {},
                "groups": [_learned(group) for group in each.param_groups],
                "attributes": plain_attributes(each),
                "kept": wrappers.still_scripted(each),
            }
        )
    found[0] |= {"masters": wrappers.master_copies(optimizer), "views": _views(optimizer)}
    return found


def _tensors(optimizer: Optimizer) -> dict[Path, torch.Tensor]:
    """Return the tensors that may share memory, parameters first; nothing if no attribute holds a tensor."""
    trees: dict[Any, Any] = {}
    for number, each in enumerate(within(optimizer)):
        parameters = parameters_of(each)
        trees["parameter", number] = parameters
        trees |= {("attribute", number, name): value for name, value in plain_attributes(each).items()}
        states = {at: own for at, p in enumerate(parameters) if p in each.state and type(own := each.state[p]) is dict}
        trees |= {("state", number, at, k): v for at, own in states.items() for k, v in own.items() if type(k) is str}
    names = sorted(trees, key=lambda name: name[0] != "parameter")
    found = {path: v for name in names for path, v in wrappers.parts(trees[name], name) if torch.is_tensor(v)}
    return found if any(path[0] == "attribute" for path in found) else {}


def _views(optimizer: Optimizer) -> list[tuple[Path, Path, Any]]:
    """For each tensor that is a view of another, return its path, the other's path, and the view."""
    tensors = _tensors(optimizer) if len(within(optimizer)) > 1 or plain_attributes(optimizer) else {}
    memory = Memory(tensors)
    found = ((path, memory.around(tensor)) for path, tensor in tensors.items() if path[0] != "parameter")
    return [(path, *place) for path, place in found if place and place[0] != path]


def _learned(group: dict[str, Any]) -> dict[str, Any]:
    own = {name: value for name, value in group.items() if name != "params"}
    return hyper.of_group(group) | {k: v for k, v in own.items() if torch.is_tensor(v) or hyper.holds_tensors(v)}


def adopt(optimizer: Optimizer, exported: list[dict[str, Any]]) -> None:
    """Load a result of `export`. Where its "state" is None, the optimizer's `state` is left alone."""
    cleared: list[Any] = []
    for each, saved in zip(within(optimizer), exported, strict=True):
        parameters = parameters_of(each)
        device = parameters[0].device
        if not any(each.state is state for state in cleared):
            cleared.append(each.state)
            if saved["state"] is not None:
                each.state.clear()
                each.state.update({parameters[at]: state for at, state in saved["state"].items()})
                each.state.update(saved.get("loose", {}))
        for group, values in zip(each.param_groups, saved["groups"], strict=True):
            group.update({name: placed_like(group.get(name), value, device) for name, value in values.items()})
        set_attributes(each, saved["attributes"], saved.get("kept", ()))
    for master, value in zip(wrappers.master_copies(optimizer), exported[0].get("masters", ()), strict=False):
        write_into(master, value)
    tensors = _tensors(optimizer) if exported[0].get("views") else {}
    for path, base, view in exported[0].get("views", ()):
        if path in tensors and (shared := viewed(tensors.get(base), view, tensors[path])) is not None:
            tensors[path].data = shared


@contextmanager
def keeping_identity(optimizer: Optimizer) -> Iterator[None]:
    """Keep `state` and the groups the same objects. `load_state_dict` makes new ones, which disconnects wrappers."""
    before = [(each, each.state, each.param_groups, list(each.param_groups)) for each in within(optimizer)]
    yield
    for each, state, groups, members in reversed(before):
        if each.state is not state:
            loaded = dict(each.state)
            state.clear()
            state.update(loaded)
            vars(each)["state"] = state
        for old, new in zip(members, each.param_groups, strict=True):
            old.update(new)
        groups[:] = members
        if each.param_groups is not groups:
            vars(each)["param_groups"] = groups
