"""Cut a ready-made batch along its examples, and make a batch out of examples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from turret.errors import TurretError
from turret.objects.trees import branches
from turret.tensors import is_dense

Rows = torch.Tensor  # indices of examples
Take = Callable[[Rows], Any]


def is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0


def _is_list(node: Any, path: str) -> bool:
    """Whether `node` may hold one item per example. At the top, a list is the tower's arguments."""
    if not path or not isinstance(node, Sequence) or isinstance(node, str | bytes | torch.Size):
        return False
    if isinstance(node, tuple):
        return not hasattr(node, "_fields") and all(isinstance(item, str | bytes | Number) for item in node)
    return True


def _lengths(node: Any, path: str) -> Iterator[tuple[str, int, bool]]:
    """(path, length, whether it is an array) of each field, without looking inside lists."""
    if is_array(node) or _is_list(node, path):
        yield path, len(node), is_array(node)
    elif found := branches(node):
        for key, child in zip(found[0], found[1], strict=True):
            yield from _lengths(child, f"{path}[{key!r}]")


class Fields:
    """A batch, or an entire dataset, whose fields can be indexed by example.

    Tensors and arrays are indexed along their first dimension, and so are lists with an item per example.
    Anything else is repeated.
    """

    def __init__(self, batch: Any, name: str, habits: dict[str, bool] | None = None) -> None:
        """`habits` remembers from earlier batches which lists of tensors held an item per example."""
        self._name = name
        self._habits = {} if habits is None else habits
        lengths = sorted(_lengths(batch, ""), key=lambda field: not field[2])
        if not lengths:
            raise TurretError(
                f"{name} is a {type(batch).__name__} with no tensor, array or list to cut into towers. "
                "If the data yields single examples, pass `batch_size`."
            )
        self._measure, self.size, self._by_array = lengths[0]
        self.take = self._taker(batch, "")

    def cut(self, start: int, stop: int) -> Any:
        """A copy of examples `start` to `stop`."""
        return self.take(torch.arange(start, stop, device="cpu"))

    def _taker(self, node: Any, path: str) -> Take:
        if is_array(node):
            if len(node) != self.size:
                raise self._mismatch(path, len(node))
            return _array_taker(node)
        if _is_list(node, path) and self._per_example(node, path):
            return lambda rows: [node[row] for row in rows.tolist()]
        found = branches(node)
        if found is None:
            if isinstance(shape := getattr(node, "shape", None), tuple) and shape[:1] == (self.size,):
                raise TurretError(
                    f"{self._name}{path} is a {type(node).__name__}, which Turret cannot cut into towers. "
                    "Convert it to a tensor or a NumPy array."
                )
            return lambda rows: node
        keys, children, rebuild = found
        takers = [self._taker(child, f"{path}[{key!r}]") for key, child in zip(keys, children, strict=True)]
        return lambda rows: rebuild([take(rows) for take in takers])

    def _per_example(self, items: Sequence[Any], path: str) -> bool:
        if isinstance(items, tuple):  # a constant, such as an image size, may happen to be as long as one batch
            self._habits[path] = self._habits.get(path, True) and len(items) == self.size
            return self._habits[path]
        if not isinstance(items, list):  # a range, or a column that is read on demand
            if len(items) != self.size:
                raise self._mismatch(path, len(items))
            return True
        inner = [length for item in items for _, length, array in _lengths(item, "?") if array]
        of_fields = bool(inner) and set(inner) == {self.size}
        if len(items) != self.size:
            if items and not of_fields:
                raise self._mismatch(path, len(items))
            self._habits[path] = False
        elif not of_fields or not self._by_array:
            self._habits[path] = True
        elif path not in self._habits and self.size > 1:
            raise TurretError(
                f"{self._name}{path} is a list of {self.size} items whose tensors each have {self.size} rows, so "
                "it could hold one item per example, or several fields. For fields, use a tuple or a dict; "
                "for examples, stack them."
            )
        return self._habits.get(path, True)

    def _mismatch(self, path: str, length: int) -> TurretError:
        return TurretError(
            f"The fields of {self._name} have different lengths: {self._name}{self._measure} has {self.size} "
            f"examples, but {self._name}{path} has {length}. Put examples along the first dimension of each."
        )


def _array_taker(array: torch.Tensor | np.ndarray) -> Take:
    if isinstance(array, torch.Tensor):
        if array.dim() > 3 and is_dense(array) and not array.is_contiguous() and array.movedim(1, -1).is_contiguous():
            take = _array_taker(array.movedim(1, -1))
            return lambda rows: take(rows).movedim(-1, 1)  # its channels stay last
        if array.is_cpu:
            return lambda rows: array.index_select(0, rows)
        return lambda rows: array.index_select(0, rows.clone().pin_memory().to(array.device, non_blocking=True))
    if array.dtype.kind not in "biufc":
        return lambda rows: array[rows.numpy()].tolist()
    native = array.dtype.newbyteorder("=")
    return lambda rows: torch.from_numpy(np.array(array[rows.numpy()], dtype=native, order="C"))


def collate(examples: list[Any]) -> Any:
    """As torch's default, but a list of numbers in a dict becomes one row, as Hugging Face data needs."""
    try:
        return default_collate([_rows_as_tensors(example) for example in examples])
    except (RuntimeError, TypeError, ValueError, KeyError) as error:
        raise TurretError(
            f"Could not stack examples into a batch ({error}). "
            "To pad or convert them, pass a DataLoader with a `collate_fn`."
        ) from error


def _rows_as_tensors(example: Any) -> Any:
    if not isinstance(example, Mapping):
        return example
    return {key: torch.tensor(value) if _is_row(value) else _rows_as_tensors(value) for key, value in example.items()}


def _is_row(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and (isinstance(value[0], Number) or _is_row(value[0]))


def dimensions(tree: Any) -> int | None:
    """Return the `ndim` of the first tensor or array in a tree. A batch has one more dimension than an example."""
    if isinstance(tree, torch.Tensor | np.ndarray):
        return tree.ndim
    children = (branches(tree) or ([], []))[1]
    return next((found for child in children if (found := dimensions(child)) is not None), None)
