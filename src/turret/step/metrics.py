"""Reduce what towers logged. Adding in the towers' order makes the result the same on any workers."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from turret.errors import TowerError
from turret.gradients.finite import SAFE
from turret.tower.results import Log


class Row(NamedTuple):
    """The numbers from one tower's run. Each is a float, or else a tensor on a GPU, or None in its place."""

    tower: int
    weight: Any
    loss: Any
    magnitude: Any  # of its gradient: below SAFE only if that is finite
    reached: int  # how many parameters it gave a gradient
    logs: list[Log]


def _mapped(row: Row, change: Callable[[Any], Any]) -> Row:
    weight, loss, magnitude = change(row.weight), change(row.loss), change(row.magnitude)
    logs = [(name, reduction, change(value), change(share)) for name, reduction, value, share in row.logs]
    return Row(row.tower, weight, loss, magnitude, row.reached, logs)


def take_numbers(rows: list[Row], on_gpu: bool) -> tuple[list[Any], list[torch.Tensor]]:
    """The rows as plain tuples with None for each tensor, and those tensors in order."""
    tensors: list[torch.Tensor] = []
    if not on_gpu:
        return list(map(tuple, rows)), tensors

    def taken(number: Any) -> Any:
        return tensors.append(number.double()) if isinstance(number, torch.Tensor) else number

    return [tuple(_mapped(row, taken)) for row in rows], tensors


def with_numbers(rows: list[Any], numbers: Iterable[Any]) -> list[Row]:
    """Fill in what `take_numbers` took."""
    remaining = iter(numbers)
    return [_mapped(Row._make(row), lambda number: next(remaining) if number is None else number) for row in rows]


def is_large(rows: list[Row]) -> bool:
    """Whether a gradient may not be finite, or the sum of them all."""
    for row in rows:  # noqa: SIM110 - a tiny model notices a generator
        if not row.magnitude < SAFE:
            return True
    return False


def check_reductions(rows: list[Row]) -> None:
    reductions: dict[str, str] = {}
    for row in rows:
        for name, reduction, _, _ in row.logs:
            if reductions.setdefault(name, reduction) != reduction:
                raise TowerError(
                    f"The metric {name!r} is logged with both reduce={reductions[name]!r} and reduce={reduction!r}. "
                    "Use one, or two names.",
                    tower=row.tower,
                )


@dataclass
class _Total:
    reduction: str
    value: float = 0.0
    weight: float = 0.0  # of a mean; otherwise 1 once there is a value

    def add(self, value: float, weight: float) -> None:
        if self.reduction == "mean":
            if weight:
                self.value += weight * value
                self.weight += weight
            return
        if self.reduction == "sum":
            self.value += value
        elif math.isnan(value) and not weight:  # 0/0 in a tower that does not count
            return
        elif not self.weight or math.isnan(value):
            self.value = value
        else:
            self.value = (min if self.reduction == "min" else max)(self.value, value)
        self.weight = 1.0


def reduce_rows(rows: list[Row]) -> dict[str, float]:
    """`loss`, and each logged metric but for a mean whose weights are all 0."""
    totals = {"loss": _Total("mean")}
    for row in rows:
        totals["loss"].add(row.loss, row.weight)
        for name, reduction, value, weight in row.logs:
            (totals.get(name) or totals.setdefault(name, _Total(reduction))).add(value, weight)
    metrics = {"loss": math.nan}
    for name, total in totals.items():
        if total.weight:
            metrics[name] = total.value / total.weight if total.reduction == "mean" else total.value
    return metrics


def beside(metrics: dict[str, float], others: dict[str, float]) -> dict[str, float]:
    """Add the `others` whose names are still free."""
    for name, value in others.items():
        metrics.setdefault(name, value)
    return metrics


def mean_of_repeats(updates: Iterable[tuple[str, dict[str, float]]]) -> dict[str, float]:
    """The secondary objectives' metrics for one step, from each update's objective and metrics."""
    values: dict[tuple[str, str], list[float]] = {}
    for objective, metrics in updates:
        for metric, value in metrics.items():
            values.setdefault((objective, metric), []).append(value)
    return {
        f"{objective}/{metric}": sum(found) / (1 if metric == "skipped" else len(found))
        for (objective, metric), found in values.items()
    }
