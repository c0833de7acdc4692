"""Tensors of the user's that share a parameter's memory, such as `p.data` kept by an optimizer."""

from typing import NamedTuple

import torch
from torch import nn

from turret import reachable
from turret.state.job import Job
from turret.state.places import roots
from turret.state.train_state import TrainState
from turret.tensors import is_packed
from turret.torch_internals import data_of, has_other_users, storage_id


class Alias(NamedTuple):
    name: str  # for a message
    tensor: torch.Tensor
    parameter: nn.Parameter
    offset: int  # from the parameter's first element


def find(job: Job, state: TrainState) -> list[Alias]:
    shared: dict[int, list[nn.Parameter]] = {}
    for parameter in state.model.parameters():
        if not nn.parameter.is_lazy(parameter) and is_packed(parameter) and has_other_users(parameter):
            shared.setdefault(storage_id(parameter.untyped_storage()), []).append(parameter)
    found, where = [], roots(job, state) if shared else {}
    for path, tensor, *_ in reachable.walk(where):
        if len(path) == 2 and hasattr(where[path[0]], f"{path[1]}_orig"):  # torch's spectral norm makes it anew
            continue
        if type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.requires_grad:
            span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            for parameter in shared.get(storage_id(tensor.untyped_storage()), ()):
                offset = int(tensor.storage_offset() - parameter.storage_offset())
                if tensor.dtype == parameter.dtype and tensor.numel() and 0 <= offset < parameter.numel() - span:
                    found.append(Alias(reachable.spelled(path), tensor, parameter, offset))
    return found


def follow(aliases: list[Alias]) -> None:
    """Point each at its parameter's memory, wherever Turret has moved that."""
    for _, tensor, parameter, offset in aliases:
        home = data_of(parameter)
        if home.dtype == tensor.dtype and offset < home.numel():
            tensor.data = home.as_strided(tensor.shape, tensor.stride(), home.storage_offset() + offset)
