"""Check what a tower returned and logged."""

import math
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from turret.data.source import MicroBatch
from turret.errors import TurretError
from turret.gradients.summation import Number
from turret.tower.binding import sketch
from turret.tower.context import Loss

RESERVED = ("step", "loss", "lr", "skipped")

Log = tuple[str, str, Any, Any]  # name, reduction, value, weight


class Output(NamedTuple):
    """What a tower returned and logged."""

    micro_batch: MicroBatch
    result: Any
    logs: list[tuple[str, Any, str, Any]]


def checked(output: Output, *, read_weight: bool) -> tuple[torch.Tensor, Number, list[Log]]:
    """Return the checked loss, weight and logs. A weight on a GPU stays there, unchecked, unless `read_weight`."""
    result, size = output.result, output.micro_batch.size
    loss, weight = (result.value, result.weight) if isinstance(result, Loss) else (result, size)
    if not isinstance(loss, torch.Tensor) or not loss.is_floating_point():
        advice = "Return `output.loss`." if hasattr(loss, "loss") else "Report other values with turret.log."
        raise TurretError(
            f"It returned {sketch(loss)}, but a tower returns a scalar float tensor or a turret.Loss. {advice}"
        )
    if loss.numel() != 1:
        raise TurretError(
            f"It returned a tensor of shape {tuple(loss.shape)}, but a loss must be a scalar. "
            "Reduce it, for example: turret.Loss(losses[mask].mean(), weight=mask.sum())"
        )
    if weight is not size:
        weight = scalar("The weight of its turret.Loss", weight)
        if read_weight or not isinstance(weight, torch.Tensor):
            weight = checked_weight(float(weight))
    return loss, weight, checked_logs(output.logs, weight) if output.logs else []


def checked_weight(weight: float) -> float:
    if not 0 <= weight < math.inf:
        raise TurretError(f"The weight of its turret.Loss is {weight}, but a weight is finite and not negative.")
    return weight


def scalar(what: str, value: Any) -> Number:
    """`value` as a float, or as a float64 copy while it is on a GPU."""
    if isinstance(value, torch.Tensor):
        if value.numel() == 1 and not value.is_complex():
            return float(value.item()) if value.is_cpu else value.detach().reshape(()).to(torch.float64, copy=True)
    elif isinstance(value, Real | np.bool_) or (isinstance(value, np.ndarray) and value.size == 1):
        return float(np.asarray(value).item())
    raise TurretError(f"{what} is {sketch(value)}, but it must be one number. Reduce it first, or use turret.expose.")


def checked_logs(logs: list[tuple[str, Any, str, Any]], tower_weight: Number) -> list[Log]:
    entries = []
    for name, value, reduction, weight in logs:
        if not isinstance(name, str) or not name or name in RESERVED:
            raise TurretError(
                f"turret.log({name!r}): a metric's name is a string other than {', '.join(RESERVED)}, "
                "which Turret logs itself."
            )
        if weight is not None and reduction != "mean":
            raise TurretError(f'turret.log({name!r}): `weight` applies only to reduce="mean".')
        weight = tower_weight if weight is None else scalar(f"The weight of the metric {name!r}", weight)
        entries.append((str.__str__(name), str.__str__(reduction), scalar(f"The metric {name!r}", value), weight))
    return entries
