"""Find what a callback has done to the weights, the buffers and the optimizers, without copying the weights.

torch counts each write to a tensor, but none through `.data` or NumPy. So a tensor is copied only if such an alias of
it has been made.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from turret import wrapped
from turret.checksums import queued_checksums
from turret.objects import aliases
from turret.objects.trees import branches, tensors_in
from turret.state import hyper, plain_attributes
from turret.state.buffers import Buffers
from turret.state.changes import Changes
from turret.state.train_state import TrainState
from turret.strategies.weights import Weights
from turret.strategies.wrappers import within
from turret.tensors import buffers_of, form, is_dense, on_host, plain_name, same_bits
from turret.torch_internals import (
    as_plain_tensors,
    gradient_hooks,
    has_other_users,
    module_layout,
    noticing_aliases,
    step_hook_count,
    version,
)


def _values(states: list[Any]) -> tuple[list[torch.Tensor], list[Any]]:
    """Split the optimizers' per-parameter state into the plain tensors and everything else."""
    values = [v for state in states for own in state.values() for v in (own.values() if type(own) is dict else [own])]
    tensors = [value for value in values if type(value) is torch.Tensor]
    return tensors, [] if len(tensors) == len(values) else [v for v in values if type(v) is not torch.Tensor]


def _moments(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    tensors, others = _values([each.state for each in within(optimizer)])
    return tensors + tensors_in(others)


class Aliased:
    """The weights and moments that have an alias, through which a later callback may write."""

    def __init__(self, state: TrainState) -> None:
        tensors = [*state.model.parameters(), *(m for each in state.optimizers.values() for m in _moments(each))]
        ordinary = [tensor for tensor in tensors if aliases.storage_of(tensor) is not None]
        self.tensors = {id(each) for each in ordinary if has_other_users(each)}  # by `id`
        self.storages: set[int | None] = set()

    def among(self, tensors: list[torch.Tensor]) -> list[int]:
        """Return the indices of the `tensors` that have an alias."""
        if not (self.tensors or self.storages):
            return []
        return [at for at, t in enumerate(tensors) if id(t) in self.tensors or aliases.storage_of(t) in self.storages]


class _Layout:
    """The objects and memory layout that a running strategy relies on. If any changes, the workers start afresh."""

    def __init__(self, state: TrainState, modules: list[nn.Module], parameters: list[nn.Parameter]) -> None:
        groups = [group for each in state.optimizers.values() for group in each.param_groups]
        inner = [
            group
            for optimizer in state.optimizers.values()
            for each in within(optimizer)
            for group in each.param_groups
        ]
        learned = [v for group in inner for k, v in group.items() if k != "params" and hyper.holds_tensors(v)]
        parts, self.sizes = module_layout(modules)
        with as_plain_tensors():
            hooks = [hook for p in parameters for own in gradient_hooks(p) for hook in own]
            self.numbers = [(p.requires_grad, p.data_ptr(), p.stride()) for p in parameters]
        self._held = [*parts, *hooks, *groups, *(p for group in groups for p in group["params"]), learned]
        self.ids = [*map(id, self._held[:-1]), _versions(learned), *map(step_hook_count, state.optimizers.values())]

    def is_like(self, other: "_Layout") -> bool:
        return (self.ids, self.sizes, self.numbers) == (other.ids, other.sizes, other.numbers)


def _versions(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return id(value), version(value)
    if found := branches(value):
        return list(map(_versions, found[1]))
    return value if type(value) in (int, float) else id(value)


def _state_versions(optimizer: torch.optim.Optimizer) -> list[Any]:
    states = [each.state for each in within(optimizer)]
    keys = [id(key) for state in states for key, own in state.items() if type(own) is not dict or own]
    tensors, others = _values(states)
    return [keys, list(map(id, tensors)), list(map(version, tensors)), list(map(_versions, others))]


def _bits(tensors: list[torch.Tensor | None]) -> list[torch.Tensor]:
    """Copy the tensors in few kernel launches: one for each dtype and device."""
    groups: dict[Any, list[torch.Tensor]] = {}
    for at, each in enumerate(part for own in tensors if own is not None for part in wrapped.parts(own).values()):
        is_flat = is_dense(each) and each.is_contiguous() and not each.is_quantized
        groups.setdefault((each.dtype, each.device) if is_flat else at, []).append(each.detach())
    return [own[0].clone() if type(key) is int else torch.cat([t.view(-1) for t in own]) for key, own in groups.items()]


class Snapshot:
    """The chief's state just before code that may change it. It has to be closed."""

    def __init__(
        self,
        state: TrainState,
        buffers: Buffers,
        weights: Weights,
        *,
        alone: bool,
        aliased: Aliased | None = None,
        scalars: bool = False,
    ) -> None:
        """With `scalars`, the numbers and strings that modules were given are compared too."""
        self._state, self._buffers, self._alone, self._is_replica = state, buffers, alone, weights.is_replica
        self._read = plain_attributes.read if scalars else plain_attributes.without_members
        self._aliased = None if alone else aliased
        self._modules, self._parameters = list(state.model.modules()), list(state.model.parameters())
        self._layout = _Layout(state, self._modules, self._parameters)
        self._weights: list[torch.Tensor] = [] if alone else list(weights.replicas(state.model).values())
        self._versions = list(map(version, self._weights))
        self._copies: dict[int, torch.Tensor] = {}  # of the weights that have aliases, by index
        self._has_buffers = bool(not alone and buffers)
        self._changing = self._changing_buffers()
        self._buffer_forms, self._buffer_bits = self._forms(self._changing), _bits(list(self._changing.values()))
        self._attributes = {} if alone else self._read(state)
        self._modes = [module.training for module in self._modules]
        self.note_optimizer_states()
        self._undo = ExitStack()
        if self._aliased:
            self._undo.enter_context(noticing_aliases(self._before_alias))

    def close(self) -> None:
        self._undo.close()

    def _changing_buffers(self) -> dict[str, torch.Tensor | None]:
        return self._buffers.not_constant(buffers_of(self._state.model)) if self._has_buffers else {}

    @staticmethod
    def _forms(buffers: dict[str, torch.Tensor | None]) -> list[Any]:
        return [
            (name, each is not None and (form(each), each.stride() if is_dense(each) else ()))
            for name, each in buffers.items()
        ]

    def note_optimizer_states(self) -> None:
        """Make the optimizers' current state the baseline for comparison."""
        optimizers = self._state.optimizers
        self._optimizer_states = {key: _state_versions(each) for key, each in optimizers.items()}
        by_key = {key: _moments(each) for key, each in optimizers.items()}
        self._held = by_key  # keeps them alive, so that their ids are not reused
        pairs = [(key, m) for key, own in by_key.items() for m in own if self._is_replica(m)] if self._aliased else []
        self._owners, self._moments = [key for key, _ in pairs], [moment for _, moment in pairs]
        self._marks: dict[int, Any] = {}  # of the moments that have aliases, by index
        self._moments_written: set[str] = set()  # by the optimizer's key
        self._by_storage: dict[int | None, list[int]] | None = None
        if self._aliased:
            self._copy(self._aliased.among(self._weights + self._moments))

    def _copy(self, indices: list[int]) -> None:
        """Copy these weights, and checksum these moments. The indices count the weights first, then the moments."""
        count = len(self._weights)
        self._copies |= {
            at: self._weights[at].detach().clone() for at in indices if at < count and at not in self._copies
        }
        new = [at - count for at in indices if at >= count and at - count not in self._marks]
        self._marks |= dict(zip(new, queued_checksums([self._moments[at] for at in new]), strict=True))

    def _before_alias(self, tensor: torch.Tensor, _alias: Any) -> None:
        if self._by_storage is None:
            self._by_storage = {}
            for at, each in enumerate(self._weights + self._moments):
                self._by_storage.setdefault(aliases.storage_of(each), []).append(at)
        storage = aliases.storage_of(tensor)
        if self._aliased and storage is not None and (indices := self._by_storage.pop(storage, None)):
            self._aliased.storages.add(storage)
            self._copy(indices)

    def look(self) -> None:
        """Compare the tensors' contents, for the methods below. On a GPU, the host waits here, once."""
        self._buffers.compare_borrowed()
        self._now = now = self._changing_buffers()
        bits = _bits(list(now.values())) if self._forms(now) == self._buffer_forms else None
        same: list[Any] = [same_bits(self._weights[at], copy) for at, copy in self._copies.items()]
        same += [
            then == mark
            for then, mark in zip(
                self._marks.values(), queued_checksums([self._moments[at] for at in self._marks]), strict=True
            )
        ]
        answers = iter(on_host(same + [same_bits(*pair) for pair in zip(bits or (), self._buffer_bits, strict=False)]))
        self._written = {id(self._weights[at]) for at in self._copies if not next(answers)}
        self._written |= {
            id(p) for p, before in zip(self._weights, self._versions, strict=True) if version(p) != before
        }
        self._moments_written = {self._owners[at] for at in self._marks if not next(answers)}
        self._buffers_written = bits is None or not all(answers)

    def optimizers_changed(self) -> set[str]:
        """Return the keys of the optimizers whose state has changed."""
        pairs = self._state.optimizers.items()
        return self._moments_written | {
            key for key, each in pairs if _state_versions(each) != self._optimizer_states[key]
        }

    def optimizers_cleared(self) -> list[str]:
        """Return the keys of the optimizers that had state and now have none."""
        optimizers = self._state.optimizers
        return [
            key
            for key, before in self._optimizer_states.items()
            if before[0] and not _state_versions(optimizers[key])[0]
        ]

    def restructured(self) -> bool:
        """Whether more has changed than `changes` can carry."""
        return bool(self.optimizers_changed()) or not self._layout.is_like(
            _Layout(self._state, self._modules, self._parameters)
        )

    def changes(self) -> Changes:
        """Return the changes that the other workers have to repeat."""
        if self._alone:
            return Changes()
        model = self._state.model
        written: dict[str, Any] = (
            {name: p for name, p in model.named_parameters() if id(p) in self._written} if self._written else {}
        )
        written |= self._now if self._buffers_written else {}
        # Copies, since a view would be sent with all its storage.
        tensors = {name: None if tensor is None else wrapped.copy_of(tensor) for name, tensor in written.items()}
        changed = plain_attributes.changed(self._attributes, self._read(self._state))
        if self._modes != [module.training for module in self._modules]:
            changed |= {("module", plain_name(name), "training"): each.training for name, each in model.named_modules()}
        return Changes(changed, tensors)
