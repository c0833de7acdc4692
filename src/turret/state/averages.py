"""Moving averages of the weights. While the weights are sharded, each worker keeps the averages of its own pieces."""

from collections.abc import Callable, Mapping

import torch
from torch import nn

from turret.disk import scratch
from turret.tensors import plain_name
from turret.torch_internals import foreach_lerp_


def dtype_for(weight: torch.Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)


class Averages:
    """It covers each parameter that has ever required grad. An average starts at its parameter's current value."""

    def __init__(self) -> None:
        self.by_name: dict[str, torch.Tensor] = {}  # while the workers have them, released stand-ins
        self.gather: Callable[[], None] | None = None  # if the workers have them: what brings them back

    def whole(self) -> dict[str, torch.Tensor]:
        if self.gather:
            self.gather()
        return self.by_name

    def load(self, saved: Mapping[str, torch.Tensor], model: nn.Module | None) -> None:
        self.whole().clear()
        folder = scratch.folder_of_weights(model) if model is not None else None
        for name, average in saved.items():
            self.by_name[plain_name(name)] = scratch.room_for(average, folder).copy_(average)

    def covered(self, model: nn.Module) -> dict[str, nn.Parameter]:
        """Return the parameters to average, by path. Any that has been resized loses its average."""
        named = {path: p for path, p in model.named_parameters() if p.requires_grad or plain_name(path) in self.by_name}
        for path, parameter in named.items():
            if self.by_name.get(plain_name(path), parameter).shape != parameter.shape:
                del self.by_name[plain_name(path)]
        return named

    def pairs(self, model: nn.Module) -> list[tuple[nn.Parameter, torch.Tensor]]:
        """Return each parameter of a whole model with its average, on the same device and in the same order."""
        averages, pairs = self.whole(), []
        for path, parameter in self.covered(model).items():
            name, weight = plain_name(path), parameter.detach()
            average = averages.get(name)
            if average is None or average.device != weight.device or average.stride() != weight.stride():
                dtype, folder = dtype_for(weight) if average is None else average.dtype, scratch.folder_of(weight)
                room = scratch.room_for(weight, folder, dtype) if folder else torch.empty_like(weight, dtype=dtype)
                averages[name] = room.copy_(weight if average is None else average)
            pairs.append((parameter, averages[name]))
        return pairs

    def move(self, model: nn.Module, share: float) -> None:
        """Move each average this `share` of the way to its parameter in a whole model."""
        if (pairs := self.pairs(model)) and share:
            weights = [parameter.detach().to(average.dtype) for parameter, average in pairs]
            foreach_lerp_([average for _, average in pairs], weights, share)
