"""Reduce what towers logged. Adding in the towers' order makes the result the same on any workers."""

import math
from typing import Any, NamedTuple

from turret.errors import TowerError


class Row(NamedTuple):
    """The numbers from one tower's run. Between workers it travels as a plain tuple."""

    tower: int
    weight: float
    loss: float
    logs: list[list[Any]]  # [name, reduction, value, weight]


def reduce_rows(rows: list[Any]) -> dict[str, float]:
    """`loss` and each logged metric. A mean whose weights are all 0 is left out."""
    totals = Totals()
    totals.add(rows)
    return totals.result()


class Totals:
    """Running totals over rows."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[Any]] = {"loss": ["mean", 0.0, 0.0]}  # reduction, value, weight

    def add(self, rows: list[Any]) -> None:
        loss_total = self._metrics["loss"]
        for tower, weight, loss, logs in rows:
            if weight:
                loss_total[1] += weight * loss
                loss_total[2] += weight
            for name, reduction, value, share in logs:
                self._add(tower, name, reduction, value, share)

    def _add(self, tower: int, name: str, reduction: str, value: float, weight: float) -> None:
        total = self._metrics.setdefault(name, [reduction, 0.0, 0.0])
        if total[0] != reduction:
            raise TowerError(
                f"The metric {name!r} is logged with both reduce={total[0]!r} and reduce={reduction!r}. "
                "Use one, or two names.",
                tower=tower,
            )
        if reduction == "mean":
            if weight:
                total[1] += weight * value
                total[2] += weight
            return
        if reduction == "sum":
            total[1] += value
        elif math.isnan(value) and not weight:  # 0/0 in a tower that does not count
            return
        elif not total[2] or math.isnan(value):
            total[1] = value
        else:
            total[1] = (min if reduction == "min" else max)(total[1], value)
        total[2] = 1.0

    def result(self) -> dict[str, float]:
        return {
            name: value / weight if reduction == "mean" else value
            for name, (reduction, value, weight) in self._metrics.items()
            if weight
        }


def mean_of_repeats(name: str, repeats: list[dict[str, float]]) -> dict[str, float]:
    """A secondary objective's metrics for one step."""
    values: dict[str, list[float]] = {}
    for metrics in repeats:
        for metric, value in metrics.items():
            values.setdefault(metric, []).append(value)
    return {
        f"{name}/{metric}": sum(found) / (1 if metric == "skipped" else len(found)) for metric, found in values.items()
    }
