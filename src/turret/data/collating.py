"""For a DataLoader over a stream: collate a batch once if it can be cut correctly, and otherwise once per tower."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from turret import seeding
from turret.checksums import checksum
from turret.data.fields import Fields, has_fields, is_array
from turret.errors import TurretError
from turret.objects.fields import is_code
from turret.objects.trees import branches, map_tensors
from turret.objects.walking import NOTHING_IS_LARGE, walk

_TRIALS = 8  # the first batches of a pass, in which cutting is compared with collating halves


class Examples(NamedTuple):
    """The uncollated examples, which the loader yields in place of a batch that cannot be cut."""

    examples: list[Any]
    by_rows: bool  # whether a tower's size is that of its collated slice, as where collating drops or packs examples


def fresh(examples: list[Any]) -> list[Any]:
    """Copy the examples, since a `collate_fn` may change them."""
    tensors = [
        node.value for node in walk({0: examples}, is_code, NOTHING_IS_LARGE) if type(node.value) is torch.Tensor
    ]
    try:  # by itself, `deepcopy` would copy the entire storage of each view
        return copy.deepcopy(examples, {id(tensor): tensor.clone() for tensor in tensors})
    except TypeError:
        return map_tensors(torch.clone, examples)


def rows_of(batch: Any) -> int | None:
    try:
        return Fields(batch, "batch").size
    except TurretError:
        return None


def size_of(collated: Any, examples: int) -> int:
    """How many examples a collated slice counts for, where collating may have dropped or packed some."""
    if (rows := rows_of(collated)) is not None:
        return rows
    return examples if has_fields(collated) else 0


def _alike(cut: Any, collated: Any, repeatable: bool) -> bool:
    """Whether two slices have the same fields, rows and constants, and positions in the batch. Padding may differ."""
    if is_array(cut) or is_array(collated):
        if not (is_array(cut) and is_array(collated) and len(cut) == len(collated)):
            return False
        may_be_positions = isinstance(cut, torch.Tensor) and cut.dim() == 1 and not cut.is_floating_point()
        return not (repeatable and may_be_positions) or cut.tolist() == collated.tolist()
    one, other = branches(cut), branches(collated)
    if one and other:
        return one[0] == other[0] and all(map(partial(_alike, repeatable=repeatable), one[1], other[1]))
    return not (one or other) and type(cut) is type(collated) and (cut is collated or (cut == collated) is True)


class _Deciding:
    """The `collate_fn` for one pass. It may run in a loader process."""

    def __init__(self, collate: Callable[[list[Any]], Any], never_cuts: bool) -> None:
        self._collate = collate
        self._never_cuts = never_cuts
        self._trials = 0
        self._by_rows: bool | None = None  # None for as long as batches can be cut

    def __call__(self, examples: list[Any]) -> Any:
        if self._by_rows is None and self._never_cuts:
            self._by_rows = self._decide(examples) is not False
        if self._by_rows is None and self._trials < _TRIALS:
            self._trials += 1
            self._by_rows = self._decide(examples)
        if self._by_rows is None:
            untouched = map_tensors(lambda tensor: tensor, examples)  # it may pop their fields
            whole = self._collate(examples)
            if (rows := rows_of(whole)) == len(examples) or self._trials > _TRIALS:
                return whole
            examples, self._by_rows = untouched, rows is not None and bool(self._decide(untouched))
        return Examples(examples, self._by_rows)

    def _tried(self, examples: list[Any]) -> tuple[Any, bool]:
        """Collate a copy of the examples. Return the batch, and whether collating drew no random numbers."""
        with seeding.preserved():
            before = checksum(seeding.get_state(seeding.CPU))
            return self._collate(fresh(examples)), checksum(seeding.get_state(seeding.CPU)) == before

    def _decide(self, examples: list[Any]) -> bool | None:
        """Return None if the collated batch can be cut, and otherwise the value for `Examples.by_rows`."""
        (whole, repeatable), count = self._tried(examples), len(examples)
        rows, edges = rows_of(whole), [(0, count // 2), (count // 2, count)] if count > 1 else [(0, 1)]
        try:
            halves = [self._tried(examples[start:stop])[0] for start, stop in edges]
        except Exception:  # the `collate_fn` needs full batches, so cutting is the only option
            self._trials = _TRIALS + 1
            return None
        if rows == count:
            cuts = (Fields(whole, "batch").cut(*edge) for edge in edges)
            if all(_alike(cut, half, repeatable) for cut, half in zip(cuts, halves, strict=True)):
                return None
        return sum(rows_of(half) or 0 for half in halves) == rows


def collates(iterable: Any) -> bool:
    """Whether `iterable` is a loader that is known to make each batch by calling its `collate_fn`."""
    is_loader = isinstance(iterable, DataLoader) and type(iterable).__iter__.__module__.startswith("torch")
    return is_loader and iterable.batch_sampler is not None


@contextmanager
def deciding(iterable: Any, *, never_cuts: bool = False) -> Iterator[None]:
    """A loader's iterator that is made within this context yields `Examples` for batches that cannot be cut."""
    if not (collates(iterable) and (never_cuts or isinstance(iterable.dataset, IterableDataset))):
        yield
        return
    collate, iterable.collate_fn = iterable.collate_fn, _Deciding(iterable.collate_fn, never_cuts)
    try:
        yield
    finally:
        iterable.collate_fn = collate
