"""Reduce what towers logged. Sums are exact until their one rounding, so the result is the same on any workers."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from turret.errors import TowerError
from turret.gradients.finite import SAFE
from turret.tower.results import Log


class TowerMetrics(NamedTuple):
    """The numbers from one tower's run. Each is a float, a tensor on a GPU, or None where a tensor was taken out."""

    tower: int
    weight: Any
    loss: Any
    magnitude: Any  # of its gradient: below SAFE only if that is finite
    reached: int  # how many parameters it gave a gradient
    logs: list[Log]


def _mapped(row: TowerMetrics, change: Callable[[Any], Any]) -> TowerMetrics:
    weight, loss, magnitude = change(row.weight), change(row.loss), change(row.magnitude)
    logs = [(name, reduction, change(value), change(share)) for name, reduction, value, share in row.logs]
    return TowerMetrics(row.tower, weight, loss, magnitude, row.reached, logs)


def take_numbers(tower_metrics: list[TowerMetrics], on_gpu: bool) -> tuple[list[Any], list[torch.Tensor]]:
    """The metrics as plain tuples with None for each tensor, and those tensors in order."""
    tensors: list[torch.Tensor] = []
    if not on_gpu:
        return list(map(tuple, tower_metrics)), tensors

    def taken(number: Any) -> Any:
        return tensors.append(number.double()) if isinstance(number, torch.Tensor) else number

    return [tuple(_mapped(row, taken)) for row in tower_metrics], tensors


def with_numbers(tower_metrics: list[Any], numbers: Iterable[Any]) -> list[TowerMetrics]:
    """Put `numbers` back in the places that `take_numbers` left as None."""
    remaining = iter(numbers)
    return [
        _mapped(TowerMetrics._make(row), lambda number: next(remaining) if number is None else number)
        for row in tower_metrics
    ]


def is_large(tower_metrics: list[TowerMetrics]) -> bool:
    """Whether any tower's gradient is so large that it, or the sum of them all, may not be finite."""
    for row in tower_metrics:  # noqa: SIM110 - a tiny model notices a generator
        if not row.magnitude < SAFE:
            return True
    return False


def first_clash(tower_metrics: list[TowerMetrics]) -> TowerError | None:
    """The error for a metric that is logged with two reductions, if one is."""
    reductions: dict[str, str] = {}
    for row in tower_metrics:
        for name, reduction, _, _ in row.logs:
            if reductions.setdefault(name, reduction) != reduction:
                return TowerError(
                    f"The metric {name!r} is logged with both reduce={reductions[name]!r} and reduce={reduction!r}. "
                    "Use one, or two names.",
                    tower=row.tower,
                )
    return None


def check_reductions(tower_metrics: list[TowerMetrics]) -> None:
    if error := first_clash(tower_metrics):
        raise error


# By name: the reduction, the values or their weighted terms, and the weights of a mean.
Totals = dict[str, tuple[str, list[float], list[float]]]


def exact_sum(numbers: list[float]) -> float:
    try:
        return math.fsum(numbers)
    except (ValueError, OverflowError):  # infinities of both signs, or a sum that overflows
        return sum(numbers)


def _condensed(numbers: list[float]) -> list[float]:
    """Return a few numbers whose exact sum is the same as that of `numbers`."""
    parts: list[float] = []
    while part := exact_sum([*numbers, *(-each for each in parts)]):
        parts.append(part)
        if not math.isfinite(part):
            break
    return [0.0] if numbers and not parts else parts


def _reduced(reduction: str, values: list[float]) -> float:
    if reduction in ("mean", "sum"):
        return exact_sum(values)
    return math.nan if any(map(math.isnan, values)) else (min if reduction == "min" else max)(values)


def totals_of(tower_metrics: list[TowerMetrics]) -> Totals:
    counted = [row for row in tower_metrics if row.weight]
    totals: Totals = {"loss": ("mean", [row.weight * row.loss for row in counted], [row.weight for row in counted])}
    for row in tower_metrics:
        for name, reduction, value, weight in row.logs:
            _, values, weights = totals.get(name) or totals.setdefault(name, (reduction, [], []))
            if reduction == "mean":
                if weight:
                    values.append(weight * value)
                    weights.append(weight)
            elif reduction == "sum" or weight or not math.isnan(value):  # not 0/0 in a tower that does not count
                values.append(value)
    return totals


def add_totals(parts: list[Totals]) -> Totals | None:
    """Merge the totals of consecutive towers, without growing in size. Return None if their reductions clash."""
    totals: Totals = {}
    for part in parts:
        for name, (reduction, values, weights) in part.items():
            known = totals.setdefault(name, (reduction, [], []))
            if known[0] != reduction:
                return None
            known[1].extend(values)
            known[2].extend(weights)
    for reduction, values, weights in totals.values():
        values[:] = _condensed(values) if reduction in ("mean", "sum") else values and [_reduced(reduction, values)]
        weights[:] = _condensed(weights)
    return totals


def metrics_of(totals: Totals) -> dict[str, float]:
    """Return `loss` and each logged metric, except for a mean whose weights are all 0."""
    metrics = {"loss": math.nan}
    for name, (reduction, values, weights) in totals.items():
        if weight := exact_sum(weights) if reduction == "mean" else bool(values):
            metrics[name] = _reduced(reduction, values) / weight
    return metrics


def reduce_metrics(tower_metrics: list[TowerMetrics]) -> dict[str, float]:
    return metrics_of(totals_of(tower_metrics))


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
