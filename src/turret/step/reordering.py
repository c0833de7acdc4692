"""Put what towers have exposed back into the order of the data, after a cut by `lengths`."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch

from turret.errors import TurretError
from turret.objects.trees import branches


class Exposed(NamedTuple):
    """What one tower has exposed."""

    values: dict[str, Any]
    rows: Sequence[int]  # as in its `MicroBatch`


def in_data_order(name: str, towers: list[Exposed], *, needs_order: bool = True) -> list[Any]:
    """Return the pieces whose concatenation is the value of `name` for one batch.

    A value without a row for each example cannot be reordered. That is an error if the caller `needs_order`.
    """
    pieces = [tower.values[name] for tower in towers]
    rows = [row for tower in towers for row in tower.rows]
    if rows == sorted(rows):
        return pieces
    counts = [set(_row_counts(piece)) for piece in pieces]
    sizes = [len(tower.rows) for tower in towers]
    # A scalar from a tower of one example is that example's row, as after `squeeze`.
    if all(own and own <= ({1, None} if size == 1 else {size}) for own, size in zip(counts, sizes, strict=True)):
        runs = [(*run, piece) for piece, tower in zip(pieces, towers, strict=True) for run in _runs(tower.rows)]
        return [_sliced(piece, start, stop) for _, start, stop, piece in sorted(runs, key=lambda run: run[0])]
    if needs_order and any(own - {None} for own in counts):
        raise TurretError(
            f"With `lengths`, Turret has to put `{name}` back into the order of the data, but not all of its parts "
            "have one row for each example. Expose lists with an item per example, or leave out `lengths` here. Note "
            "that `squeeze()` removes the rows of a tower that has one example."
        )
    return pieces


def _runs(rows: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Yield each run of consecutive rows: its first row, and where it starts and stops within `rows`."""
    for _, run in groupby(range(len(rows)), lambda at: rows[at] - at):
        places = list(run)
        yield rows[places[0]], places[0], places[-1] + 1


def _row_counts(value: Any) -> Iterator[int | None]:
    """Yield the number of rows of each part of a value: None for a scalar, and -1 if it cannot be sliced."""
    if isinstance(value, torch.Tensor) and (value.is_nested or value.layout != torch.strided):
        yield -1
    elif isinstance(value, torch.Tensor | np.ndarray):
        yield len(value) if value.ndim else None
    elif isinstance(value, list | Number):
        yield len(value) if isinstance(value, list) else None
    elif found := branches(value):
        for child in found[1]:
            yield from _row_counts(child)
    elif not (value is None or isinstance(value, str)):
        yield -1  # an object, which may hold the tower's examples


def _sliced(value: Any, start: int, stop: int) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray | list):
        return value[start:stop] if getattr(value, "ndim", 1) else value
    found = branches(value)
    return found[2]([_sliced(child, start, stop) for child in found[1]]) if found else value
