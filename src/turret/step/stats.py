"""The towers' numbers for one update, and the verdict on it.

On a CPU the numbers are floats, and the host decides. On a GPU they stay tensors, and the device decides only
whether the update is an ordinary one. Any other is dropped there, and taken again synchronously,
so that the host decides.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from turret.errors import NonFiniteError
from turret.gradients.finite import SAFE
from turret.gradients.summation import Number
from turret.state.buffers import Writes
from turret.step.metrics import Totals, TowerMetrics, exact_sum, metrics_of, totals_of, with_numbers
from turret.step.readback import Readback
from turret.step.transform_logs import TransformLogs
from turret.strategies.base import Reduced


class StepControl(NamedTuple):
    """The chief's instructions for an update, which travel in its report."""

    pause: bool  # after this step
    run_ahead: bool  # whether the next update may begin before this one's verdict is read
    hyper_parameters: list[dict[str, object]]  # by group, where a scheduler sets them
    edits: list[int]  # the callbacks' edits that follow this step


@dataclass(slots=True)
class Stats:
    """What all workers know alike once they have exchanged reports."""

    tower_metrics: list[TowerMetrics]  # of every tower, in order; empty after an ordinary update by many workers
    control: StepControl
    gradient: Reduced
    writes: Writes | None  # the first tower's writes to buffers
    learning_rates: dict[str, float]
    ok: bool | torch.Tensor  # whether the update is applied
    readback: Readback | None = None  # of the towers' numbers and then of `ok`, while those are on the device
    retry: bool = False  # whether an update that was not applied is to be taken again synchronously
    error: NonFiniteError | None = None
    transform_logs: TransformLogs | None = None
    totals: Totals | None = None  # in place of the `tower_metrics`
    intact: Readback | None = None  # whether the collectives before `require` ended without an abort

    def again(self) -> "Stats":
        """Return the stats for a replay of CUDA graphs, given these stats from their capture."""
        readback, intact, logs = self.readback, self.intact, self.transform_logs
        return replace(
            self,
            readback=readback and readback.again(),
            intact=intact and intact.again(),
            transform_logs=logs and logs.again(),
        )

    def metrics(self) -> dict[str, float]:
        """Return the update's metrics. Valid on the chief, after `read`."""
        return metrics_of(self.totals or totals_of(self.tower_metrics))

    def require(self, intact: torch.Tensor) -> None:
        """Have the device drop the update unless `intact` holds too. Use it while only the device has the verdict."""
        self.ok, self.intact = self.ok & intact, Readback(intact[None])

    @property
    def only_if(self) -> torch.Tensor | None:
        """The verdict, while only the device knows it."""
        return self.ok if isinstance(self.ok, torch.Tensor) else None

    def read(self) -> bool:
        """Whether the update is applied. The host waits here, but only for what was queued before the verdict."""
        if self.readback:
            *numbers, ok = self.readback.result()
            ok = ok and (self.intact is None or self.intact.result()[0])
            self.tower_metrics, self.readback = with_numbers(self.tower_metrics, numbers), None
            self.ok, self.retry = bool(ok), not ok
        return self.ok is True


class Verdict(NamedTuple):
    weight: Number  # of all towers
    ok: bool | torch.Tensor
    error: NonFiniteError | None = None
    readback: Readback | None = None


def verdict_on_host(tower_metrics: list[TowerMetrics], error: NonFiniteError | None) -> Verdict:
    total = exact_sum([row.weight for row in tower_metrics])
    return Verdict(total, error is None and total > 0, error)


def total_on_host(weights: list[Any]) -> Number | None:
    """Return the total weight, or None if only the device can say whether these weights make an ordinary update."""
    return exact_sum(weights) if all(isinstance(weight, int | float) and weight > 0 for weight in weights) else None


def verdict_on_device(
    tower_metrics: list[TowerMetrics], vectors: list[torch.Tensor], reached: int, device: torch.device
) -> Verdict:
    """Compute the verdict on the GPU.

    `vectors` hold the numbers missing from `tower_metrics`. `reached` counts the parameters that got any gradient.
    """

    def stacked(numbers: list[Number]) -> torch.Tensor:
        filled = partial(torch.full, (), dtype=torch.float64, device=device)
        return torch.stack([number if isinstance(number, torch.Tensor) else filled(number) for number in numbers])

    tower_metrics = with_numbers(tower_metrics, [number for vector in vectors for number in vector.unbind()])
    weights, losses, magnitudes = (
        [getattr(row, name) for row in tower_metrics] for name in ("weight", "loss", "magnitude")
    )
    if (total := total_on_host(weights)) is not None:
        ok = torch.linalg.vector_norm(stacked(losses + magnitudes), 1) < SAFE
    else:
        weight = stacked(weights)
        size = weight + stacked(magnitudes) + stacked(losses).where(weight != 0, 0).abs()
        # A tower of weight 0 adds zeros, which does no harm unless it alone has reached some parameter.
        allowed = weight >= 0 if all(row.reached == reached for row in tower_metrics) else weight > 0
        total = weight.sum()
        ok = (allowed & (size < SAFE)).all() & (total > 0)
    return Verdict(total, ok, readback=Readback(torch.cat([*vectors, ok.double()[None]])))


def first_nonfinite_loss(tower_metrics: list[TowerMetrics]) -> TowerMetrics | None:
    """Return the first tower whose weight is not 0 and whose loss is not finite."""
    for row in tower_metrics:
        if row.weight and not math.isfinite(row.loss):
            return row
    return None


def nonfinite_error(
    objective: str, step: int, tower_metrics: list[TowerMetrics], gradient: tuple[int, str] | None
) -> NonFiniteError | None:
    """The error for the first tower whose loss is not finite, or else for this `gradient`'s tower and parameter."""
    bad = first_nonfinite_loss(tower_metrics)
    if bad is None and gradient is None:
        return None
    tower, parameter = gradient or (0, None)
    problem = f"The gradient of `{parameter}` is not finite"
    if bad is not None:
        also = f", and the gradient of `{parameter}` is not finite," if gradient else ""
        tower, problem = bad.tower, f"The loss is {bad.loss}{also}"
    return not_applied(f"{problem} on tower {tower}", objective, step, tower, parameter)


def not_applied(problem: str, objective: str, step: int, tower: int | None, parameter: str | None) -> NonFiniteError:
    return NonFiniteError(
        f"{problem} at step {step} of `{objective}`. The model is as the last good update "
        'left it. Check the data and the learning rate, or pass nonfinite="skip" to drop such updates.',
        step=step,
        tower=tower,
        parameter=parameter,
    )
