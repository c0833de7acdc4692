"""Cut a ready-made batch along its examples, and make a batch out of examples."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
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


def has_fields(batch: Any) -> bool:
    return next(_lengths(batch, ""), None) is not None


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

    def examples(self, rows: Rows) -> list[Any]:
        """Return these examples one by one, each in the form of the batch."""

        def example(node: Any, at: int, path: str) -> Any:
            if is_array(node) or (path and isinstance(node, list) and self._habits.get(path, True)):
                return node[at]
            keys, children, rebuild = branches(node) or ([], [], lambda _: node)
            return rebuild([example(child, at, f"{path}[{key!r}]") for key, child in zip(keys, children, strict=True)])

        batch = self.take(rows)
        return [example(batch, at, "") for at in range(len(rows))]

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


def collate_loosely(examples: list[Any]) -> Any:
    """Collate field by field. One that cannot be stacked, such as text, stays a list with an item for each example."""
    first = examples[0]
    if not (isinstance(first, Mapping | tuple) or (isinstance(first, list) and first and all(map(is_array, first)))):
        return (_column(0, examples),)
    keys = [(branches(each) or ([],))[0] for each in examples]
    if odd := next((own for own in keys if set(own) != set(keys[0])), None):
        raise TurretError(f"One example has the fields {keys[0]}, and another {odd}. Give all the same ones.")
    columns = {
        key: _column(key, [each[key] for each in examples])
        for key in (first if isinstance(first, Mapping) else range(len(first)))
    }
    return columns if isinstance(first, Mapping) else tuple(columns.values())


def _column(key: Any, values: list[Any]) -> Any:
    try:
        return collate([{key: each} for each in values])[key] if all(map(_is_numeric, values)) else values
    except (TurretError, OverflowError) as error:
        if not all(map(is_array, values)):
            return values
        raise TurretError(
            f"The field {key!r} cannot be stacked ({error.__cause__}). To pad it, give the Rollouts a `collate_fn`, or "
            "for prompts pass a DataLoader that has one."
        ) from None


def _is_numeric(node: Any) -> bool:
    found = branches(node)
    return all(map(_is_numeric, found[1] or [None])) if found else isinstance(node, Number | torch.Tensor | np.ndarray)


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


def dimensions_by_field(tree: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], int]:
    """Return the number of dimensions of each array, number or list of numbers in an example or a batch."""
    if isinstance(tree, torch.Tensor | np.ndarray | Number):
        return {path or (0,): getattr(tree, "ndim", 0)}
    if path and isinstance(tree, list) and _is_row(tree):
        return {path: 1 + dimensions_by_field(tree[0], path)[path]}
    keys, children, _ = branches(tree) or ([], [], None)
    found = (dimensions_by_field(child, (*path, key)) for key, child in zip(keys, children, strict=True))
    return {field: count for each in found for field, count in each.items()}


def is_example(item: Any, of_batch: dict[tuple[Any, ...], int]) -> bool | None:
    """Whether `item` is an example or a batch, given the dimensions of a training batch. None if it is like neither."""
    gaps = {of_batch[field] - count for field, count in dimensions_by_field(item).items() if of_batch.get(field)}
    return True if gaps == {1} else False if gaps == {0} else None


def may_be_example(item: Any) -> bool:
    """Whether `item` has the usual form of one example: it has only vectors, or one array and a number."""
    counts = list(dimensions_by_field(item).values())
    return max(counts, default=0) < 2 or (len(counts) > 1 and sum(map(bool, counts)) == 1)


class ObjectBatch:
    """A batch that consists of objects, such as a batch of graphs. It is cut by slicing them, if it has to be cut."""

    def __init__(self, batch: Any, objects: list[Any], *, needs_size: bool) -> None:
        self._batch, self._objects = batch, objects
        self._name = type(objects[0]).__name__
        sizes = {len(each) for each in objects if isinstance(each, Sized)}
        if len(sizes) != 1 and needs_size:
            raise self._refusal("has no length that says how many examples it holds. Give it a `__len__`")
        self.size = sizes.pop() if len(sizes) == 1 else 1

    def cut(self, start: int, stop: int) -> Any:
        return self._batch if (start, stop) == (0, self.size) else self._sliced(self._batch, start, stop)

    def _sliced(self, node: Any, start: int, stop: int) -> Any:
        if found := branches(node):
            return found[2]([self._sliced(child, start, stop) for child in found[1]])
        if not (isinstance(node, Sized) and any(node is each for each in self._objects)):
            return node
        with suppress(Exception):
            if isinstance(piece := node[start:stop], type(node)) and len(piece) == stop - start:  # type: ignore[index]
                return piece
        raise self._refusal("cannot be cut into towers, since a slice of it is no such batch. Use towers=1")

    def _refusal(self, problem: str) -> TurretError:
        return TurretError(
            f"batch is or holds a {self._name}, which {problem}, or pass a DataLoader of the examples, whose "
            "`collate_fn` then makes each tower's batch. If it is a single example, pass such a DataLoader too."
        )


def _objects_in(node: Any) -> list[Any]:
    if found := branches(node):
        return [each for child in found[1] for each in _objects_in(child)]
    return [] if node is None or isinstance(node, str | bytes | Number | torch.Tensor | np.ndarray) else [node]


def ready_made(batch: Any, habits: dict[str, bool], *, needs_size: bool) -> Fields | ObjectBatch:
    """Return what cuts a stream's batch. Only training on one tower can do without the number of its examples."""
    if not has_fields(batch) and (objects := _objects_in(batch)):
        return ObjectBatch(batch, objects, needs_size=needs_size)
    return Fields(batch, "batch", habits)
