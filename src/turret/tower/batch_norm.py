"""Batch norm over the whole batch, however it is cut into towers."""

from typing import TypeVar

import torch
from torch import nn

from turret.errors import TurretError
from turret.torch_internals import BatchNorm
from turret.tower.context import active, gather

Module = TypeVar("Module", bound=nn.Module)
_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class SyncedBatchNorm(BatchNorm):
    """Gathers each tower's count, mean and spread, so only three numbers per channel travel."""

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"batch norm needs an input of at least 2 dimensions, not {input.dim()}")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if active.gather is None or not (self.training or self.running_mean is None):
            return super().forward(input)
        self._check_input_dim(input)
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        axes, shape = [0, *range(2, x.dim())], (-1, *[1] * (x.dim() - 2))
        own_mean = x.sum(axes) / max(count := x.numel() // x.shape[1], 1)
        own_spread = (x - own_mean.view(shape)).square().sum(axes)
        counts, means, spreads = gather(
            torch.stack([torch.full_like(own_mean, count), own_mean, own_spread])[None]
        ).unbind(1)
        total = counts.detach().sum(0)
        # Reading `total` makes the host wait for a GPU. A tower that has values and a peer can skip the check.
        if count * len(counts) < 2 and total[0] < 2:
            raise TurretError("Batch norm needs more than one value per channel in the whole batch.")
        mean = (counts * means).sum(0) / total
        spread = (spreads + counts * (means - mean).square()).sum(0)
        if self.training and self.track_running_stats:
            self._track(mean.detach(), spread.detach() / (total - 1))
        y = (x - mean.view(shape)) * torch.rsqrt(spread / total + self.eps).view(shape)
        y = y if self.weight is None else y * self.weight.view(shape)
        return (y if self.bias is None else y + self.bias.view(shape)).to(input.dtype)

    def _track(self, mean: torch.Tensor, variance: torch.Tensor) -> None:
        assert self.num_batches_tracked is not None and self.running_mean is not None and self.running_var is not None
        self.num_batches_tracked += 1
        rate = 1 / self.num_batches_tracked.to(self.running_mean.dtype) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), rate)
        self.running_var.lerp_(variance.to(self.running_var.dtype), rate)


def sync_batch_norm(model: Module) -> Module:
    """Make every batch norm in `model` use the statistics of the whole batch, and return `model`.

    The change is made in place, and parameters and `state_dict` keys stay as they are.
    """
    layers = {
        name: m
        for name, m in model.named_modules()
        if isinstance(m, BatchNorm | nn.LazyBatchNorm1d | nn.LazyBatchNorm2d | nn.LazyBatchNorm3d)
    }
    for name, layer in layers.items():
        if type(layer) not in (*_PLAIN, SyncedBatchNorm):
            raise TurretError(
                f"sync_batch_norm cannot convert `{name}`, a {type(layer).__name__}. Use a plain BatchNorm1d, "
                "2d or 3d there; run a lazy layer once first."
            )
    for layer in layers.values():
        layer.__class__ = SyncedBatchNorm
    return model
