"""The one message that tells the workers of anything that has changed on the chief since they got the job."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from turret import quantised
from turret.errors import TurretError
from turret.objects.assignments import Assignment
from turret.objects.fields import Path
from turret.state import optimizers, plain_attributes
from turret.state.plain_attributes import PlainAttributes
from turret.state.train_state import PROGRESS, TrainState
from turret.tensors import buffers_of, set_tensors
from turret.torch_internals import gradient_hooks, step_hook_count
from turret.wrapped import map_parts


def _structure(state: TrainState) -> list[Any]:
    """Describe the structure that must match before one worker's values can be set on another."""
    shapes = [(name, tuple(p.shape), len(gradient_hooks(p)[0])) for name, p in state.model.named_parameters()]
    classes = [type(module).__name__ for module in state.model.modules()]
    return [
        shapes,
        classes,
        [(name, type(each).__name__, step_hook_count(each)) for name, each in state.optimizers.items()],
    ]


@dataclass
class Changes:
    """`apply` updates the `TrainState`. `Worker.take_changes` also handles the last four fields."""

    attributes: PlainAttributes = field(default_factory=dict)
    tensors: dict[str, torch.Tensor | None] = field(default_factory=dict)  # parameters and buffers, by name
    scales: dict[str, torch.Tensor] = field(default_factory=dict)  # of quantised weights, by their entries' names
    optimizer_states: dict[str, list[Any]] = field(default_factory=dict)  # by the optimizer's key
    progress: dict[str, Any] = field(default_factory=dict)
    structure: list[Any] | None = None  # to check against, where another rank has built its own model

    assignments: list[Assignment] = field(default_factory=list)  # to the user's objects
    generators: dict[Path, int | None] | None = None  # `TrainState.generators`, if those objects have a new one
    reopens_data: bool = False  # whether batches that were loaded ahead are out of date
    scatters_weights: bool = False  # whether the chief has gathered them, and may have written to them

    def __bool__(self) -> bool:
        return any(vars(self).values())

    @classmethod
    def everything(cls, state: TrainState, *, but: Collection[str] = ()) -> "Changes":
        """Return the changes that make another worker's state equal `state`, except the parameters named in `but`."""
        named = {name: parameter for name, parameter in state.model.named_parameters() if name not in but}
        optimizer_states = {key: optimizers.export(each) for key, each in state.optimizers.items()}
        tensors = {name: map_parts(torch.Tensor.detach, parameter) for name, parameter in named.items()} | buffers_of(
            state.model
        )
        scales = {
            name: t for name, t in quantised.tensors(state.model).items() if not isinstance(t, torch.nn.Parameter)
        }
        progress = {name: getattr(state, name) for name in PROGRESS}
        return cls(plain_attributes.read(state), tensors, scales, optimizer_states, progress, _structure(state))

    def apply(self, state: TrainState, device: torch.device) -> None:
        if self.structure is not None:
            if self.structure != _structure(state):
                raise TurretError(
                    "The ranks' models or optimizers differ in their parts or hooks. Under a launcher, build "
                    "them alike on every rank; callbacks run on rank 0 only, so they cannot add any."
                )
            state.settings.clear()
        if self.attributes:
            plain_attributes.write(state, self.attributes)
        if self.tensors:
            set_tensors(state.model, self.tensors, device)
        if self.scales:
            quantised.load_scales(state.model, self.scales)
        vars(state).update(self.progress)
        for key, exported in self.optimizer_states.items():
            optimizers.adopt(state.optimizers[key], exported)
