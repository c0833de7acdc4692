"""Repeat on another worker what has changed in the weights, the buffers and the optimizers."""

from dataclasses import dataclass, field
from typing import Any

import torch

from turret.errors import TurretError
from turret.state import optimizers, plain_attributes
from turret.state.plain_attributes import PlainAttributes
from turret.state.train_state import PROGRESS, TrainState
from turret.tensors import buffers_of, set_tensors
from turret.torch_internals import gradient_hooks, step_hook_count


def _structure(state: TrainState) -> list[Any]:
    """What must be alike before one worker's values can be set on another."""
    shapes = [(name, tuple(p.shape), len(gradient_hooks(p)[0])) for name, p in state.model.named_parameters()]
    classes = [type(module).__name__ for module in state.model.modules()]
    return [
        shapes,
        classes,
        [(name, type(each).__name__, step_hook_count(each)) for name, each in state.optimizers.items()],
    ]


@dataclass
class Changes:
    attributes: PlainAttributes
    tensors: dict[str, torch.Tensor | None]
    optimizer_states: dict[str, list[Any]] = field(default_factory=dict)  # by the optimizer's key
    progress: dict[str, Any] = field(default_factory=dict)
    structure: list[Any] | None = None

    @classmethod
    def everything(cls, state: TrainState, *, weights: bool = True) -> "Changes":
        """All that makes another worker's state equal to this one."""
        named = dict(state.model.named_parameters()) if weights else {}
        optimizer_states = {key: optimizers.export(each) for key, each in state.optimizers.items()}
        tensors = {name: parameter.detach() for name, parameter in named.items()} | buffers_of(state.model)
        progress = {name: getattr(state, name) for name in PROGRESS}
        return cls(plain_attributes.read(state), tensors, optimizer_states, progress, _structure(state))

    def apply(self, state: TrainState, device: torch.device) -> None:
        if self.structure is not None:
            if self.structure != _structure(state):
                raise TurretError(
                    "The ranks' models or optimizers differ in their parts or hooks. Under a launcher, build "
                    "them alike on every rank; callbacks run on rank 0 only, so they cannot add any."
                )
            state.settings.clear()
        plain_attributes.write(state, self.attributes)
        set_tensors(state.model, self.tensors, device)
        vars(state).update(self.progress)
        for key, exported in self.optimizer_states.items():
            optimizers.adopt(state.optimizers[key], exported)
