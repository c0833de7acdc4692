"""All that a tower can see on the host, and that a graph therefore takes for constant."""

import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from turret import reachable
from turret.cluster import settings
from turret.state import hyper
from turret.state.buffers import Buffers
from turret.state.job import Job
from turret.state.places import Root, tower_roots
from turret.state.train_state import TrainState
from turret.torch_internals import global_module_hooks, own_tensors, version

_LIMITS = reachable.QUICK._replace(items=10_000, objects=100_000)
_MODES = "a module's train or eval mode"
# Objects that keep their state in C, each with what reads it.
_STATES: dict[type, Callable[[Any], object]] = {
    random.Random: lambda generator: generator.getstate(),
    np.random.RandomState: lambda generator: _as_bytes(generator.get_state(legacy=False)),
    np.random.Generator: lambda generator: _as_bytes(generator.bit_generator.state),
    torch.Generator: lambda generator: generator.get_state().numpy().tobytes(),
    itertools.count: repr,
}
GLOBAL_GENERATORS: dict[str, Callable[[], object]] = {
    "`random`": random.getstate,
    "NumPy": lambda: _as_bytes(np.random.get_state(legacy=False)),
    "torch's CPU generator": lambda: _STATES[torch.Generator](torch.default_generator),
}


class Change(NamedTuple):
    place: str
    probe: Callable[[], object]  # gives something else after each such change
    is_draw: bool = False


class Surroundings:
    """As they were at one moment. The values of tensors on a GPU are no part of them."""

    def __init__(self, job: Job, state: TrainState, buffers: Buffers) -> None:
        roots = tower_roots(job, state) | {Root("settings", "code", ""): state.settings}
        self._record = reachable.Record(roots, _LIMITS)
        nodes = self._record.nodes
        self._modules = [node.value for node in nodes if isinstance(node.value, nn.Module)]
        self._tensors = [node.value for node in nodes if type(node.value) is torch.Tensor and node.value.is_cuda]
        self._opaque = [(node, _state(node.value)) for node in nodes if type(node.value) in _STATES]
        self._optimizers = [node.value for node in nodes if isinstance(node.value, torch.optim.Optimizer)]
        self.has_optimizer = bool(self._optimizers)  # which a scheduler changes without a pause
        self.has_trainer = any(
            kind.__module__ == "turret.trainer" for node in nodes for kind in type(node.value).__mro__
        )
        self._buffers = buffers
        self._frame = self._read_frame()

    def _read_frame(self) -> dict[str, Any]:
        tensors = [*self._tensors, *(tensor for module in self._modules for tensor in own_tensors(module))]
        return {
            _MODES: [module.training for module in self._modules],
            "where a tensor is in memory": list(map(_place, tensors)),
            "which buffers are written": self._buffers.settle(),
            "one of torch's settings": settings.current(),
            "a hook on all modules": global_module_hooks(),
            "a hyper-parameter that a tower can read": [
                hyper.of_group(group) for optimizer in self._optimizers for group in optimizer.param_groups
            ],
        }

    def _differences(self) -> list[reachable.Difference]:
        found = self._record.differences()
        return [each for each in found if not (each.key == reachable.WHOLE and getattr(each.owner, "is_cuda", False))]

    def changed_object(self) -> Change | None:
        for path, key, owner, *_ in self._differences():
            return Change(reachable.spelled(path, key), lambda: _fingerprint(reachable.get(owner, key)))  # noqa: B023
        for (path, value, *_), state in self._opaque:
            if _state(value) != state:
                is_draw = not isinstance(value, itertools.count)
                return Change(reachable.spelled(path), lambda: _state(value), is_draw)  # noqa: B023
        return None

    def change(self) -> str | None:
        """Between two updates: the name of something that is no longer as it was."""
        if changed := self.changed_object():
            return f"`{changed.place}`"
        now = self._read_frame()
        return next((name for name, before in self._frame.items() if now[name] != before), None)

    def restore(self) -> None:
        """Undo what towers have set."""
        reachable.undo(self._differences())

    @contextmanager
    def as_they_were(self) -> Iterator[None]:
        """For a while, put back all that can be."""
        differences, modes = self._differences(), [module.training for module in self._modules]
        changes = [each for each in differences if each.key != reachable.WHOLE or each.old is not reachable.Absent]
        now = [_copied(each.new) if each.new is each.owner else each.new for each in changes]
        try:
            reachable.undo(changes)
            for module, training in zip(self._modules, self._frame[_MODES], strict=True):
                module.training = training
            yield
        finally:
            for each, value in reversed(list(zip(changes, now, strict=True))):
                reachable.assign(each.owner, each.key, value)
            for module, training in zip(self._modules, modes, strict=True):
                module.training = training


def _copied(array: Any) -> Any:
    return array.detach().clone() if isinstance(array, torch.Tensor) else array.copy()


def _state(value: Any) -> object:
    return _STATES[type(value)](value)


def _as_bytes(state: Any) -> object:
    if isinstance(state, dict):
        return list(map(_as_bytes, state.values()))
    return state.tobytes() if isinstance(state, np.ndarray) else state


def _place(tensor: torch.Tensor | None) -> object:
    if tensor is None or type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.requires_grad


def _fingerprint(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return id(value), version(value)
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, list | dict):
        return list(map(id, value.values() if isinstance(value, dict) else value))
    return repr(value) if type(value) in reachable.SCALARS else id(value)
