"""A tower's loss and gradient in a few numbers, and how far two such results are apart."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from turret.tower.context import active

_SUMS = 7  # sums per gradient, each over every seventh element, since few shapes are multiples of 7


class Result(NamedTuple):
    loss: float
    sketch: np.ndarray  # a row for each trained parameter: the sums of its gradient, and its norm

    @property
    def size(self) -> float:
        return float(np.linalg.norm(self.sketch))


class Tolerance(NamedTuple):
    """The relative differences that count as rounding."""

    loss: float
    gradient: float


def tolerance(model: nn.Module, precision: str | None, *, same_kernels: bool) -> Tolerance:
    """Choose the tolerance. Other kernels round differently, which can flip a ReLU or an expert and so a gradient."""
    weights = list(model.parameters())
    is_half = bool(precision) or any(weight.element_size() < 4 and weight.is_floating_point() for weight in weights)
    if not same_kernels:
        return Tolerance(2e-2 if is_half else 2e-3, 0.5)
    on_gpu = any(weight.is_cuda for weight in weights)
    if on_gpu and not torch.are_deterministic_algorithms_enabled():  # atomic additions come in any order
        return Tolerance(2e-2, 1e-1) if is_half else Tolerance(1e-4, 1e-2)
    return Tolerance(1e-3, 2e-2) if is_half else Tolerance(1e-5, 1e-4)


def same_loss(one: float, other: float, within: float) -> bool:
    return math.isclose(one, other, rel_tol=within, abs_tol=within / 100) or (math.isnan(one) and math.isnan(other))


def gap(one: Result, other: Result, floor: float) -> tuple[float, int]:
    """The largest relative difference in a parameter's gradient, and that parameter's index.

    A gradient that is tiny compared with the others or with `floor` counts for less, since it may be only rounding.
    """
    if not len(one.sketch):
        return 0.0, 0
    sizes = np.linalg.norm(one.sketch, axis=1) + 0.05 * max(one.size, floor) + 1e-300
    gaps = np.nan_to_num(np.linalg.norm(one.sketch - other.sketch, axis=1) / sizes, nan=math.inf)
    return float(gaps.max()), int(gaps.argmax())


def agree(one: Result, other: Result, within: Tolerance, floor: float) -> bool:
    return same_loss(one.loss, other.loss, within.loss) and gap(one, other, floor)[0] <= within.gradient


class Sketcher:
    """Takes the sketch of one tower's gradient as it is computed, so that the gradient itself need not be kept."""

    def __init__(self, parameters: Sequence[torch.Tensor], tower: int) -> None:
        self._parameters, self._tower = parameters, tower
        self._rows: list[tuple[int, torch.Tensor]] = []

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as undo:
            for index, parameter in enumerate(self._parameters):
                undo.callback(parameter.register_hook(partial(self._add, index)).remove)
            yield

    def _add(self, index: int, gradient: torch.Tensor | None) -> None:
        if gradient is None or active.context is None or active.context.tower != self._tower:
            return
        gradient = gradient.detach()
        flat = (gradient.coalesce().values() if gradient.is_sparse else gradient).reshape(-1)
        flat = torch.view_as_real(flat.resolve_conj()).reshape(-1) if flat.is_complex() else flat
        dtype, whole = torch.promote_types(flat.dtype, torch.float32), len(flat) - len(flat) % _SUMS
        sums = flat[:whole].view(-1, _SUMS).sum(0, dtype=dtype)
        sums[: len(flat) - whole] += flat[whole:]
        self._rows.append((index, torch.cat([sums, torch.linalg.vector_norm(flat, dtype=dtype)[None]]).double()))

    def result(self, loss: float) -> Result:
        sketch = np.zeros((len(self._parameters), _SUMS + 1))
        if self._rows:
            indices, rows = zip(*self._rows, strict=True)
            np.add.at(sketch, list(indices), torch.stack(rows).tolist())
        return Result(loss, sketch)
