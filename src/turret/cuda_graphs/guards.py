"""Notice changes to the host state that a tower can read, which a CUDA graph treats as constant."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from turret import seeding
from turret.checksums import checksum
from turret.distributed import settings
from turret.objects import opaque
from turret.objects.assignments import Root
from turret.objects.contents import digest
from turret.objects.fields import SCALARS, WHOLE, get
from turret.objects.record import Difference, Record, redo, undo
from turret.state import hyper
from turret.state.buffers import Buffers
from turret.state.job import Job
from turret.state.places import tower_roots
from turret.state.train_state import TrainState
from turret.torch_internals import global_module_hooks, own_tensors, version

_MODES = "a module's train or eval mode"
SEEDED_GENERATORS: dict[str, Callable[[], object]] = {
    "`random`": random.getstate,
    "NumPy": lambda: checksum(np.random.get_state(legacy=False)),
    "torch's CPU generator": lambda: digest(torch.default_generator),
    "a generator of its own": lambda: [digest(generator) for generator, _ in seeding.own_generators.values()],
}


class Change(NamedTuple):
    place: str
    probe: Callable[[], object]  # returns a different value after each such change
    is_draw: bool = False


class Guards:
    """A snapshot of the host state that towers can read. It leaves out the values of tensors on a GPU."""

    def __init__(self, job: Job, state: TrainState, buffers: Buffers) -> None:
        roots = tower_roots(job, state) | {Root("settings", "code", ""): state.settings}
        self._record = Record(roots)
        nodes = self._record.nodes
        self._modules = [node.value for node in nodes if isinstance(node.value, nn.Module)]
        self._tensors = [node.value for node in nodes if type(node.value) is torch.Tensor and node.value.is_cuda]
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
            "which buffers are written": self._buffers.pin_copies(),
            "one of torch's settings": settings.current(),
            "a hook on all modules": global_module_hooks(),
            "a hyper-parameter that a tower can read": [
                hyper.of_group(group) for optimizer in self._optimizers for group in optimizer.param_groups
            ],
        }

    def _differences(self) -> list[Difference]:
        found = self._record.differences()
        return [each for each in found if not (each.key == WHOLE and getattr(each.owner, "is_cuda", False))]

    def changed_object(self) -> Change | None:
        for each in self._differences()[:1]:
            is_opaque = opaque.is_opaque(each.owner)
            probe = lambda: _fingerprint(each.owner if is_opaque else get(each.owner, each.key))  # noqa: B023, E731
            return Change(str(each), probe, opaque.is_generator(each.owner))
        return None

    def change(self) -> str | None:
        """Name something that has changed since the snapshot, if anything has. Call it between two updates."""
        if changed := self.changed_object():
            return f"`{changed.place}`"
        now = self._read_frame()
        return next((name for name, before in self._frame.items() if now[name] != before), None)

    def restore(self) -> None:
        """Undo what towers have set."""
        undo(self._differences())

    @contextmanager
    def as_they_were(self) -> Iterator[None]:
        """Restore as much of the snapshot as possible for this block, and redo the changes afterwards."""
        changes = [each.kept() for each in self._differences() if each.can_be_undone]
        modes = [module.training for module in self._modules]
        try:
            undo(changes)
            for module, training in zip(self._modules, self._frame[_MODES], strict=True):
                module.training = training
            yield
        finally:
            redo(changes)
            for module, training in zip(self._modules, modes, strict=True):
                module.training = training


def _place(tensor: torch.Tensor | None) -> object:
    if tensor is None or type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.requires_grad


def _fingerprint(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return id(value), version(value)
    if isinstance(value, np.ndarray) or opaque.is_opaque(value):
        return digest(value)
    if isinstance(value, list | dict):
        return list(map(id, value.values() if isinstance(value, dict) else value))
    return repr(value) if type(value) in SCALARS else id(value)
