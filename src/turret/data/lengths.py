"""The argument `lengths`: a number for each example of the data, or a function of an example."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence, Set
from numbers import Real
from typing import Any

import numpy as np
import torch

from turret.checksums import checksum
from turret.data.cutting import Slice
from turret.errors import TurretError

GivenLengths = Sequence[float] | np.ndarray | torch.Tensor | Callable[[Any], Any] | None
_FORMS = 'a number for each example, or a function of an example, such as lambda example: len(example["input_ids"])'


class Lengths:
    """Checked lengths. Either there is a `function`, or they are known by index."""

    def __init__(self, given: Any) -> None:
        self.function: Callable[[Any], Any] | None = given if callable(given) else None
        self._by_index = np.zeros(0) if self.function else _numbers(given)

    def check_count(self, examples: int | None) -> None:
        """Raise unless there is a length for each of the data's `examples`. A stream's number is None."""
        if self.function is None and examples is None:
            raise TurretError(
                "`lengths` is a list, but this data is read as a stream, whose examples have no index. So is a "
                "DataLoader with its own `__iter__`, such as torchdata's. Pass a function of an example."
            )
        if self.function is None and examples != len(self._by_index):
            raise TurretError(
                f"`lengths` has {len(self._by_index)} numbers, but the data has {examples} examples. Give one for "
                "each, in the data's order, after any filter or split."
            )

    def at(self, indices: Any) -> np.ndarray:
        """Return the lengths of the examples with these indices."""
        try:
            rows = np.asarray(indices) if len(indices) else np.zeros(0, int)
            if rows.ndim == 1 and rows.dtype.kind in "iu":
                return self._by_index[rows]
        except (IndexError, ValueError):
            pass
        raise TurretError(
            f"`lengths` has a number for each index below {len(self._by_index)}, but a batch has the indices "
            f"{indices!r:.100}. Pass a function of an example instead."
        )

    def of(self, examples: list[Any]) -> np.ndarray:
        """Return what the function gives for each example."""
        assert self.function is not None
        if self.function is len and examples and _has_fields(examples[0]):
            raise TurretError(f"`lengths=len` would count the fields of each example. Pass {_FORMS}.")
        return np.array([_number(self.function(example)) for example in examples], dtype=np.float64)

    def checksum(self) -> int | None:
        """The checksum of all lengths, if they are known by index."""
        return None if self.function else checksum(self._by_index)


def _has_fields(example: Any) -> bool:
    return isinstance(example, Mapping) or (isinstance(example, tuple) and not all(isinstance(x, int) for x in example))


def _numbers(given: Any) -> np.ndarray:
    if isinstance(given, str | bytes | Mapping | Set) or not hasattr(given, "__len__"):
        column = f" For a dataset's column, pass dataset[{given!r}]." if isinstance(given, str) else ""
        raise TurretError(f"`lengths` must be {_FORMS}, not a {type(given).__name__}.{column}")
    try:
        found = np.asarray(given.detach().cpu().double() if isinstance(given, torch.Tensor) else given)
    except (TypeError, ValueError):
        found = np.asarray(None)
    if found.ndim != 1 or found.dtype.kind not in "iuf":
        raise TurretError(f"`lengths` must be {_FORMS}, but it is {given!r:.100}.")
    if len(wrong := np.flatnonzero(~np.isfinite(found) | (found < 0))):
        raise TurretError(f"`lengths[{wrong[0]}]` is {found[wrong[0]]}, but a length is finite and not negative.")
    return found.astype(np.float64)


def _number(length: Any) -> float:
    if isinstance(length, torch.Tensor | np.ndarray) and math.prod(length.shape) == 1:
        length = length.item()
    if not isinstance(length, Real) or not 0 <= float(length) < math.inf:
        raise TurretError(
            f"`lengths` gave {length!r:.100} for an example, but a length is one number, finite and not negative."
        )
    return float(length)


def checksum_of_cut(slices: list[Slice]) -> int:
    """A number by which workers, which each cut the batch themselves, tell that they agree."""
    return zlib.crc32(repr([each.rows for each in slices]).encode())


def refusal(data: str, repair: str) -> TurretError:
    return TurretError(f"`lengths` needs single examples to cut into towers, but {data}. {repair}")
