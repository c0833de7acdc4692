"""Find what callbacks changed on the chief, and repeat it on another worker."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from turret.errors import TurretError
from turret.state import plain_attributes
from turret.state.job import Job
from turret.state.plain_attributes import PlainAttributes
from turret.strategies.flat import laid_out_as
from turret.strategies.hooks import hook_count

_SAME_SIZE_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def buffers_of(model: nn.Module) -> dict[str, torch.Tensor | None]:
    """Every buffer by name, those that are None or left out of `state_dict` too."""
    return {
        f"{prefix}.{name}".removeprefix("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module._buffers.items()
    }


def set_tensors(model: nn.Module, tensors: dict[str, torch.Tensor | None], device: torch.device) -> None:
    """Set parameters and buffers by name, in place where they fit."""
    modules = dict(model.named_modules())
    for path, new in tensors.items():
        prefix, _, name = path.rpartition(".")
        module = modules[prefix]
        old = module._parameters[name] if name in module._parameters else module._buffers.get(name)
        if (
            old is not None
            and new is not None
            and not new.is_sparse
            and (old.shape, old.dtype) == (new.shape, new.dtype)
        ):
            old.detach().copy_(new.detach())
        elif isinstance(old, nn.Parameter) and new is not None:
            old.data = new.detach().to(device, copy=True)
        else:
            module._buffers[name] = None if new is None else new.detach().to(device, copy=True)


def same_bits(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    if one is None or other is None:
        return one is other
    if (one.shape, one.dtype, one.layout) != (other.shape, other.dtype, other.layout):
        return False
    if one.layout != torch.strided:
        one, other = one.to_sparse().coalesce(), other.to_sparse().coalesce()
        return same_bits(one.indices(), other.indices()) and same_bits(one.values(), other.values())
    integers = _SAME_SIZE_INTEGERS.get(one.element_size(), one.dtype)
    return torch.equal(one.detach().view(integers), other.detach().view(integers))


def structure(job: Job) -> list[Any]:
    """What must be alike before one worker's values can be set on another."""
    shapes = [(name, tuple(parameter.shape)) for name, parameter in job.model.named_parameters()]
    return [shapes, [(task.name, type(task.optimizer).__name__, hook_count(task.optimizer)) for task in job.tasks]]


@dataclass
class Changes:
    controls: PlainAttributes
    tensors: dict[str, torch.Tensor | None]
    states: dict[str, dict[str, Any]] = field(default_factory=dict)  # by objective, then by parameter
    structure: list[Any] | None = None

    @classmethod
    def everything(cls, job: Job) -> "Changes":
        """All that makes another worker's job equal to this one."""
        named = dict(job.model.named_parameters())
        states = {
            task.name: {name: task.optimizer.state[p] for name, p in named.items() if p in task.optimizer.state}
            for task in job.tasks
        }
        tensors = {name: parameter.detach() for name, parameter in named.items()} | buffers_of(job.model)
        return cls(plain_attributes.read(job), tensors, states, structure(job))

    def apply(self, job: Job, device: torch.device) -> None:
        if self.structure is not None:
            if self.structure != structure(job):
                raise TurretError(
                    "The ranks' models or optimizers differ in their parameters or hooks. Under a launcher, build "
                    "them alike on every rank; callbacks run on rank 0 only, so they cannot add any."
                )
            job.settings.clear()
        plain_attributes.write(job, self.controls)
        set_tensors(job.model, self.tensors, device)
        named = dict(job.model.named_parameters())
        for task in job.tasks:
            if task.name in self.states:
                task.optimizer.state.clear()
                task.optimizer.state.update({named[name]: state for name, state in self.states[task.name].items()})


def conform_state(optimizer: torch.optim.Optimizer) -> None:
    """Give each moment its parameter's device and memory order."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items() if isinstance(parameter, torch.Tensor) else ():
            if isinstance(value, torch.Tensor) and name != "step":
                alike = not value.is_sparse and (value.shape, value.dtype) == (parameter.shape, parameter.dtype)
                state[name] = laid_out_as(parameter.detach(), value) if alike else value.to(parameter.device)


def _identities(job: Job) -> list[Any]:
    """Whatever a deployed strategy holds on to. If any of it changes, the workers start afresh."""
    return [
        [(p, p.requires_grad, p.data_ptr(), p.stride()) for p in job.model.parameters()],
        [(module, len(module._buffers)) for module in job.model.modules()],
        [(hook_count(t.optimizer), [(g, list(g["params"])) for g in t.optimizer.param_groups]) for t in job.tasks],
    ]


def _states(job: Job) -> list[Any]:
    return [
        [
            (parameter, [(v, v._version) if isinstance(v, torch.Tensor) else v for v in state.values()])
            for parameter, state in task.optimizer.state.items()
            if isinstance(state, dict) and state
        ]
        for task in job.tasks
    ]


def _identical(one: Any, other: Any) -> bool:
    if type(one) in (list, tuple):
        return type(one) is type(other) and len(one) == len(other) and all(map(_identical, one, other))
    return one is other or (type(one) is int and one == other)


class Snapshot:
    """The chief's job just before callbacks that may change it."""

    def __init__(self, job: Job, *, alone: bool, weights_shared: bool) -> None:
        self._job = job
        self._alone = alone
        self._weights_shared = weights_shared
        self._identities = _identities(job)
        self.note_states()
        self._controls = {} if alone else plain_attributes.read(job)
        self._tensors = {name: None if t is None else t.detach().clone() for name, t in self._watched().items()}

    def _watched(self) -> dict[str, torch.Tensor | None]:
        if self._alone:
            return {}
        return buffers_of(self._job.model) | ({} if self._weights_shared else dict(self._job.model.named_parameters()))

    def note_states(self) -> None:
        """Take the optimizers' state as it is now for unchanged."""
        self._states = _states(self._job)

    def states_changed(self) -> bool:
        return not _identical(self._states, _states(self._job))

    def states_cleared(self) -> list[str]:
        """The objectives whose optimizer had state and now has none."""
        pairs = zip(self._job.tasks, self._states, _states(self._job), strict=True)
        return [task.name for task, before, now in pairs if before and not now]

    def restructured(self) -> bool:
        """Whether more has changed than `changes` can carry."""
        return self.states_changed() or not _identical(self._identities, _identities(self._job))

    def changes(self) -> Changes | None:
        """What the other workers have to repeat, if anything."""
        if self._alone:
            return None
        tensors = {
            name: None if now is None else now.detach().clone()  # a view would be sent with all its storage
            for name, now in self._watched().items()
            if not same_bits(now, self._tensors.get(name))
        }
        changed = plain_attributes.changed(self._controls, plain_attributes.read(self._job))
        return Changes(changed, tensors) if changed or tensors else None
