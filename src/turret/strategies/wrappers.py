"""Look inside an optimizer that is not one of torch's."""

import copy
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from turret.objects.aliases import write_into
from turret.objects.fields import SCALARS, WHOLE, Path, assign
from turret.objects.trees import map_tensors
from turret.quantised import is_quantised
from turret.tensors import same_bits
from turret.torch_internals import optimizer_attributes

_PARAMETER, _GENERATOR = "the parameter at", "a generator in the state"

# By optimizer and path: a function that gives the `id` of what the script had put there.
_scripted: weakref.WeakKeyDictionary[Optimizer, dict[Path, Callable[[], int]]] = weakref.WeakKeyDictionary()


def is_torchs(optimizer: Optimizer) -> bool:
    return f"{type(optimizer).__module__}.".startswith("torch.optim.")


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def loose_state(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """What an optimizer keeps in its `state` under keys that are no parameters, such as a count of steps."""
    return {key: value for key, value in state.items() if not isinstance(key, torch.Tensor)}


def within(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, and those that it wraps."""
    found = [optimizer]
    for each in found:
        for value in optimizer_attributes(each).values():
            items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
            found += [item for item in items if isinstance(item, Optimizer) and not any(item is o for o in found)]
    return found


def master_copies(optimizer: Optimizer) -> list[torch.Tensor]:
    """Return the tensors that only the wrapped optimizers step, and `optimizer` itself does not hold."""
    own = set(map(id, parameters_of(optimizer)))
    return [each for inner in within(optimizer)[1:] for each in parameters_of(inner) if id(each) not in own]


def _attributes(optimizer: Optimizer) -> dict[Any, Any]:
    """Return the optimizer's attributes by name, and its parameters' attributes by position and name."""
    plain = [(at, p) for at, p in enumerate(parameters_of(optimizer)) if not is_quantised(p)]
    on_parameters = {(at, name): value for at, p in plain for name, value in vars(p).items()}
    return {**optimizer_attributes(optimizer), **on_parameters}


def _positions(optimizer: Optimizer) -> dict[int, int]:
    return {id(each): at for at, each in enumerate(parameters_of(optimizer) + master_copies(optimizer))}


def plain_attributes(optimizer: Optimizer) -> dict[Any, Any]:
    """Return the attributes that hold only plain values, tensors and generators. Parameters become positions."""
    positions = _positions(optimizer)

    def plain(value: Any) -> Any:
        if id(value) in positions:
            return _PARAMETER, positions[id(value)]
        if isinstance(value, torch.Generator):
            return _GENERATOR, value.get_state()
        if isinstance(value, dict) and "params" not in value:
            kind = type(value) if type(value) in (Counter, OrderedDict) else dict
            return kind({plain(key): plain(item) for key, item in value.items()})
        if type(value) in (list, tuple, deque):
            return deque(map(plain, value), value.maxlen) if type(value) is deque else type(value)(map(plain, value))
        if type(value) in (*SCALARS, torch.Tensor, np.float64, np.ndarray):
            return value
        raise TypeError

    found = {}
    for name, value in _attributes(optimizer).items():
        with suppress(TypeError):
            found[name] = plain(value)
    return found


def parts(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the containers, tensors and arrays in a tree, with paths. Dict items go by position, as in a list."""
    if isinstance(value, dict | list | tuple | deque | torch.Tensor | np.ndarray):
        yield path, value
    if isinstance(value, dict | list | tuple | deque):
        for at, item in enumerate(value.values() if isinstance(value, dict) else value):
            yield from parts(item, (*path, at))


def _live_parts(optimizer: Optimizer) -> dict[Path, Any]:
    live = _attributes(optimizer)
    return {path: part for name in plain_attributes(optimizer) for path, part in parts(live[name], (name,))}


def note_scripted(optimizer: Optimizer) -> None:
    """Note which objects the optimizer holds before any step or load, as the script may share them with others."""

    def identity(part: Any) -> Callable[[], int]:  # without keeping it alive
        number, weak = id(part), weakref.ref(part) if isinstance(part, torch.Tensor | np.ndarray) else None
        return lambda: number if weak is None else id(weak())

    for each in within(optimizer):
        _scripted[each] = {path: identity(part) for path, part in _live_parts(each).items()}


def still_scripted(optimizer: Optimizer) -> list[Path]:
    """Return the paths at which the optimizer still holds the script's objects."""
    first = _scripted.get(optimizer, {})
    return [path for path, part in _live_parts(optimizer).items() if path in first and first[path]() == id(part)]


def set_attributes(optimizer: Optimizer, attributes: dict[Any, Any], kept: Collection[Path]) -> None:
    """Load the result of `plain_attributes`. The script's objects at the `kept` paths are written in place."""
    parameters, scripted = parameters_of(optimizer) + master_copies(optimizer), set(still_scripted(optimizer))
    given_up = scripted.difference(kept)

    def live(value: Any, old: Any = None, path: Path = ()) -> Any:
        mark = value[0] if type(value) is tuple and len(value) == 2 and type(value[0]) is str else None
        if mark == _PARAMETER:
            return parameters[value[1]]
        if mark == _GENERATOR:
            return (old if isinstance(old, torch.Generator) else torch.Generator()).set_state(value[1].cpu())
        if isinstance(value, dict | list | tuple | deque):
            if not isinstance(old, dict if isinstance(value, dict) else type(value)):
                old = deque(maxlen=value.maxlen) if isinstance(value, deque) else type(value)()
            if isinstance(value, dict):
                keys = enumerate(zip(map(live, value), value.values(), strict=True))
                items: Any = {key: live(item, old.get(key), (*path, at)) for at, (key, item) in keys}
            else:
                olds = dict(enumerate(old))
                items = [live(item, olds.get(at), (*path, at)) for at, item in enumerate(value)]
            if isinstance(value, tuple):
                return tuple(items)
            assign(filled := copy.copy(old) if path in given_up else old, WHOLE, items)
            return filled
        if path in scripted:
            if path not in given_up and write_into(old, value):
                return old
        elif type(old) is type(value) is torch.Tensor and same_bits(old, value):  # as a callback had left it
            return old
        return placed_like(old, value, parameters[0].device) if isinstance(value, torch.Tensor) else value

    for name, value in attributes.items():
        owner, key = (optimizer, name) if isinstance(name, str) else (parameters[name[0]], name[1])
        vars(owner)[key] = live(value, vars(owner).get(key), (name,))


def placed_like(old: Any, new: Any, device: torch.device) -> Any:
    """Move `new` to the device of `old` if both are tensors. Otherwise move its tensors, but counters, to `device`."""
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        return new.to(old.device)
    return map_tensors(lambda tensor: tensor.to(device) if tensor.dim() else tensor, new)
