"""Tensors of the user's that share a parameter's memory, such as `p.data` kept by an optimizer."""

from typing import NamedTuple

import torch
from torch import nn

from turret.objects.aliases import Memory, View, viewed
from turret.objects.fields import spelled
from turret.objects.walking import walk
from turret.state.job import Job
from turret.state.places import roots
from turret.state.train_state import TrainState
from turret.torch_internals import has_other_users
from turret.wrapped import is_wrapper


class WeightView(NamedTuple):
    name: str  # for a message
    tensor: torch.Tensor
    parameter: nn.Parameter
    view: View


def find(job: Job, state: TrainState) -> list[WeightView]:
    shared = [
        p for p in state.model.parameters() if not (nn.parameter.is_lazy(p) or is_wrapper(p)) and has_other_users(p)
    ]
    found, memory, where = [], Memory(dict(enumerate(shared))), roots(job, state) if shared else {}
    for path, tensor, *_ in walk(where):
        is_remade = len(path) == 2 and hasattr(where[path[0]], f"{path[1]}_orig")  # by torch's spectral norm
        if type(tensor) is torch.Tensor and not (tensor.requires_grad or is_remade) and (at := memory.around(tensor)):
            found.append(WeightView(spelled(path), tensor, shared[at[0]], at[1]))
    return found


def follow(views: list[WeightView]) -> None:
    """Point each view at its parameter's memory, wherever Turret has moved that."""
    for _, tensor, parameter, view in views:
        if (moved := viewed(parameter, view, tensor)) is not None:
            tensor.data = moved
