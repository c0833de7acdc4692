"""The plain values that a callback may change: flags, attributes, hyper-parameters and settings."""

import copy
from typing import Any

import numpy as np

from turret.credentials import MASK, masked, unmasked
from turret.errors import TurretError
from turret.state import hyper
from turret.state.train_state import TrainState
from turret.strategies.plan import names_in_groups
from turret.tensors import plain_name
from turret.torch_internals import module_fields

# By ("module", name, attribute), ("requires_grad", name), ("optimizer", its key, attribute),
# ("groups", optimizer's key) or ("setting", name); among changes also ("group key", optimizer's key, group, key).
PlainAttributes = dict[tuple[Any, ...], Any]
_ATTRIBUTES = {bool, int, float, str, type(None), np.float64, np.float32, np.int64, np.int32, np.bool_}
_REMOVED = ("removed",)


def read(state: TrainState) -> PlainAttributes:
    """Return the current values of all plain attributes."""
    found = controls(state)
    for name, module in state.model.named_modules():
        own = module_fields(module).items()
        found |= {("module", plain_name(name), key): value for key, value in own if type(value) in _ATTRIBUTES}
    return found


def controls(state: TrainState) -> PlainAttributes:
    """Like `read`, but without the modules' own attributes, which are part of the script's state."""
    found: PlainAttributes = {}
    for name, module in state.model.named_modules():
        found["module", plain_name(name), "training"] = module.training
    for name, parameter in state.model.named_parameters():
        found["requires_grad", plain_name(name)] = parameter.requires_grad
    for objective, optimizer in state.optimizers.items():
        groups = zip(optimizer.param_groups, names_in_groups(state.model, optimizer), strict=True)
        for attribute, value in vars(optimizer).items():
            if type(value) in (int, float):  # a user's optimizer may count its steps here
                found["optimizer", objective, attribute] = value
        found["groups", objective] = [
            hyper.of_group(g) | {"params": list(map(plain_name, names))} for g, names in groups
        ]
    return found | settings(state)


def settings(state: TrainState) -> PlainAttributes:
    found: PlainAttributes = {}
    for name, value in state.settings.items():
        found["setting", name] = hyper.plain(value)
        if found["setting", name] is hyper.OPAQUE:
            raise TurretError(
                f"trainer.settings[{name!r}] is a {type(value).__name__}, but settings are numbers, strings, "
                "and lists and dicts of those. Keep tensors in buffers of the model."
            )
    return found


def without_members(state: TrainState) -> PlainAttributes:
    """Return only the settings and the hyper-parameters, which is quick however large the model is."""
    groups = {("groups", key): list(map(hyper.of_group, each.param_groups)) for key, each in state.optimizers.items()}
    return settings(state) | groups


def changed(before: PlainAttributes, after: PlainAttributes) -> PlainAttributes:
    """What `write` needs to turn `before` into `after`."""
    if before == after:
        return {}
    removed: PlainAttributes = {key: _REMOVED for key in before if key[0] == "setting" and key not in after}
    for kind, name, *_ in before.keys() & after.keys():
        for at, (old, new) in (
            enumerate(zip(before[kind, name], after[kind, name], strict=False)) if kind == "groups" else ()
        ):
            removed |= {("group key", name, at, key): _REMOVED for key in old.keys() - new.keys()}
    return removed | {key: value for key, value in after.items() if key not in before or before[key] != value}


def without_credentials(attributes: PlainAttributes) -> PlainAttributes:
    """Mask the credentials among the settings, for a checkpoint."""
    return {key: masked(value, key[1]) if key[0] == "setting" else value for key, value in attributes.items()}


def with_credentials(saved: PlainAttributes, scripted: PlainAttributes) -> PlainAttributes:
    """Take the credentials among a checkpoint's settings from the script. One that the script lacks stays unset."""
    found = {key: unmasked(value, scripted.get(key)) if key[0] == "setting" else value for key, value in saved.items()}
    return {key: value for key, value in found.items() if key[0] != "setting" or value != MASK}


def write(state: TrainState, attributes: PlainAttributes) -> None:
    modules = {plain_name(name): module for name, module in state.model.named_modules()}
    parameters = {plain_name(name): parameter for name, parameter in state.model.named_parameters()}
    optimizers = state.optimizers
    for (kind, name, *attribute), value in attributes.items():
        if kind == "module" and name in modules:
            setattr(modules[name], attribute[0], value)
        elif kind == "optimizer":
            setattr(optimizers[name], attribute[0], value)
        elif kind == "requires_grad":
            parameters[name].requires_grad_(value)
        elif kind == "setting" and value == _REMOVED:
            state.settings.pop(name, None)
        elif kind == "setting":
            state.settings[name] = copy.deepcopy(value)
        elif kind == "group key":
            for group in optimizers[name].param_groups[attribute[0] :][:1]:
                group.pop(attribute[1], None)
        elif kind == "groups":
            groups = optimizers[name].param_groups
            del groups[len(value) :]
            groups += [dict(optimizers[name].defaults) for _ in value[len(groups) :]]
            for group, values in zip(groups, value, strict=True):
                members = {"params": [parameters[member] for member in values["params"]]} if "params" in values else {}
                hyper.assign(group, values | members)
