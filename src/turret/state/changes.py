"""Find what callbacks changed on the chief, and repeat it on another worker."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from turret.errors import TurretError
from turret.state import plain_attributes
from turret.state.buffers import Buffers
from turret.state.plain_attributes import PlainAttributes
from turret.state.train_state import PROGRESS, TrainState
from turret.strategies.flat import laid_out_as
from turret.tensors import buffers_of, same_bits, set_tensors
from turret.torch_internals import buffer_slots, step_hook_count, version


def _structure(state: TrainState) -> list[Any]:
    """What must be alike before one worker's values can be set on another."""
    shapes = [(name, tuple(parameter.shape)) for name, parameter in state.model.named_parameters()]
    return [shapes, [(name, type(each).__name__, step_hook_count(each)) for name, each in state.optimizers.items()]]


@dataclass
class Changes:
    attributes: PlainAttributes
    tensors: dict[str, torch.Tensor | None]
    optimizer_states: dict[str, dict[str, Any]] = field(default_factory=dict)  # by objective, then by parameter
    progress: dict[str, Any] = field(default_factory=dict)
    structure: list[Any] | None = None

    @classmethod
    def everything(cls, state: TrainState) -> "Changes":
        """All that makes another worker's state equal to this one."""
        named = dict(state.model.named_parameters())
        optimizer_states = {
            objective: {name: optimizer.state[p] for name, p in named.items() if p in optimizer.state}
            for objective, optimizer in state.optimizers.items()
        }
        tensors = {name: parameter.detach() for name, parameter in named.items()} | buffers_of(state.model)
        progress = {name: getattr(state, name) for name in PROGRESS}
        return cls(plain_attributes.read(state), tensors, optimizer_states, progress, _structure(state))

    def apply(self, state: TrainState, device: torch.device) -> None:
        if self.structure is not None:
            if self.structure != _structure(state):
                raise TurretError(
                    "The ranks' models or optimizers differ in their parameters or hooks. Under a launcher, build "
                    "them alike on every rank; callbacks run on rank 0 only, so they cannot add any."
                )
            state.settings.clear()
        plain_attributes.write(state, self.attributes)
        set_tensors(state.model, self.tensors, device)
        vars(state).update(self.progress)
        named = dict(state.model.named_parameters())
        for objective, by_name in self.optimizer_states.items():
            state.optimizers[objective].state.clear()
            state.optimizers[objective].state.update({named[name]: each for name, each in by_name.items()})


def conform_state(optimizer: torch.optim.Optimizer) -> None:
    """Give each moment its parameter's device and memory order."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items() if isinstance(parameter, torch.Tensor) else ():
            if isinstance(value, torch.Tensor) and name != "step":
                alike = not value.is_sparse and (value.shape, value.dtype) == (parameter.shape, parameter.dtype)
                state[name] = laid_out_as(parameter.detach(), value) if alike else value.to(parameter.device)


def _identities(state: TrainState) -> list[Any]:
    """Whatever a deployed strategy holds on to. If any of it changes, the workers start afresh."""
    return [
        [(p, p.requires_grad, p.data_ptr(), p.stride()) for p in state.model.parameters()],
        [(module, len(buffer_slots(module))) for module in state.model.modules()],
        [(step_hook_count(o), [(g, list(g["params"])) for g in o.param_groups]) for o in state.optimizers.values()],
    ]


def _optimizer_states(state: TrainState) -> list[Any]:
    return [
        [
            (parameter, [(v, version(v)) if isinstance(v, torch.Tensor) else v for v in values.values()])
            for parameter, values in optimizer.state.items()
            if isinstance(values, dict) and values
        ]
        for optimizer in state.optimizers.values()
    ]


def _identical(one: Any, other: Any) -> bool:
    if type(one) in (list, tuple):
        return type(one) is type(other) and len(one) == len(other) and all(map(_identical, one, other))
    return one is other or (type(one) is int and one == other)


class Snapshot:
    """The chief's state just before code that may change it."""

    def __init__(self, state: TrainState, buffers: Buffers, *, alone: bool, weights_shared: bool) -> None:
        self._state = state
        self._buffers = buffers
        self._alone = alone
        self._weights_shared = weights_shared
        self._identities = _identities(state)
        self.note_optimizer_states()
        self._attributes = {} if alone else plain_attributes.read(state)
        self._tensors = {} if alone else buffers.changing() | {name: p.detach().clone() for name, p in self._weights()}

    def _weights(self) -> Iterable[tuple[str, torch.Tensor]]:
        return () if self._weights_shared else self._state.model.named_parameters()

    def note_optimizer_states(self) -> None:
        """Take the optimizers' state as it is now for unchanged."""
        self._optimizer_states = _optimizer_states(self._state)

    def optimizer_states_changed(self) -> bool:
        return not _identical(self._optimizer_states, _optimizer_states(self._state))

    def optimizers_cleared(self) -> list[str]:
        """The objectives whose optimizer had state and now has none."""
        pairs = zip(self._state.optimizers, self._optimizer_states, _optimizer_states(self._state), strict=True)
        return [objective for objective, before, now in pairs if before and not now]

    def restructured(self) -> bool:
        """Whether more has changed than `changes` can carry."""
        return self.optimizer_states_changed() or not _identical(self._identities, _identities(self._state))

    def changes(self) -> Changes | None:
        """What the other workers have to repeat, if anything. On a GPU, the host waits here, once."""
        self._buffers.compare_borrowed()
        if self._alone:
            return None
        now = self._buffers.changing() | dict(self._weights())
        same: dict[str, Any] = {n: n in self._tensors and same_bits(t, self._tensors[n]) for n, t in now.items()}
        if on_gpu := [name for name, answer in same.items() if isinstance(answer, torch.Tensor)]:
            same |= zip(on_gpu, torch.stack([same[name] for name in on_gpu]).tolist(), strict=True)
        # Copies, since a view would be sent with all its storage.
        tensors = {name: None if t is None else t.detach().clone() for name, t in now.items() if not same[name]}
        changed = plain_attributes.changed(self._attributes, plain_attributes.read(self._state))
        return Changes(changed, tensors) if changed or tensors else None
