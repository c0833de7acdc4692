"""For a DataLoader over a stream: keep a batch whole where it can be cut rightly, and else collate it per tower."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from turret import seeding
from turret.data.fields import Fields, is_array
from turret.errors import TurretError
from turret.trees import branches, map_tensors

_TRIALS = 8  # the first batches of a pass, in which cutting is compared with collating halves


class Examples(NamedTuple):
    """Given in place of a batch that cannot be cut."""

    examples: list[Any]
    by_rows: bool  # whether a tower's size is that of its collated slice, as where collating drops or packs examples


def fresh(examples: list[Any]) -> list[Any]:
    """In new containers, since a `collate_fn` may pop their fields."""
    return map_tensors(lambda tensor: tensor, examples)


def rows_of(batch: Any) -> int | None:
    try:
        return Fields(batch, "batch").size
    except TurretError:
        return None


def _alike(cut: Any, collated: Any) -> bool:
    """Whether two slices have the same fields, rows and constants. Padding may differ."""
    if is_array(cut) or is_array(collated):
        return is_array(cut) and is_array(collated) and len(cut) == len(collated)
    one, other = branches(cut), branches(collated)
    if one and other:
        return one[0] == other[0] and all(map(_alike, one[1], other[1]))
    return not (one or other) and type(cut) is type(collated) and (cut is collated or (cut == collated) is True)


class _Deciding:
    """The `collate_fn` for one pass. It may run in a loader process."""

    def __init__(self, collate: Callable[[list[Any]], Any]) -> None:
        self._collate = collate
        self._trials = 0
        self._by_rows: bool | None = None  # None for as long as batches can be cut

    def __call__(self, examples: list[Any]) -> Any:
        if self._by_rows is None:
            self._trials += 1
            halves = self._halves(examples) if self._trials <= _TRIALS and len(examples) > 1 else []
            whole, half = self._collate(fresh(examples)), len(examples) // 2
            rows = rows_of(whole)
            if rows == len(examples):
                cut = Fields(whole, "batch").cut
                if not halves or (_alike(cut(0, half), halves[0]) and _alike(cut(half, rows), halves[1])):
                    return whole
            sizes = [rows_of(each) or 0 for each in halves or self._halves(examples)]
            self._by_rows = sum(sizes) == rows
        return Examples(examples, self._by_rows)

    def _halves(self, examples: list[Any]) -> list[Any]:
        halves = []
        for half in filter(None, (examples[: len(examples) // 2], examples[len(examples) // 2 :])):
            try:
                with seeding.preserved():
                    halves.append(self._collate(fresh(half)))
            except Exception:  # it takes only whole batches, which can then only be cut
                return []
        return halves


@contextmanager
def deciding(iterable: Any) -> Iterator[None]:
    """An iterator that is made meanwhile gives `Examples` where need be."""
    is_loader = isinstance(iterable, DataLoader) and type(iterable).__iter__.__module__.startswith("torch")
    if not (is_loader and isinstance(iterable.dataset, IterableDataset) and iterable.batch_sampler is not None):
        yield
        return
    collate, iterable.collate_fn = iterable.collate_fn, _Deciding(iterable.collate_fn)
    try:
        yield
    finally:
        iterable.collate_fn = collate
