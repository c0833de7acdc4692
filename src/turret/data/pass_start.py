"""Remember a sampler's or stream's state at the start of a pass, since reading may change it and a redraw needs it."""

import copy
import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from turret.objects.assignments import Assignment, Place, carry_out, current
from turret.objects.fields import WHOLE, Absent, find, get, is_a, is_code, is_library
from turret.objects.record import Difference, Record, undo
from turret.objects.walking import LARGE, NOTHING_IS_LARGE, length

ROOT = ("data",)


class Drawer(NamedTuple):
    """The object that gives the order of a pass."""

    given: Any
    but: list[Any]  # its parts that do not affect the order
    is_stream: bool  # a stream may hold all its data, and a sampler does not

    def record(self) -> Record:
        large = LARGE if self.is_stream else NOTHING_IS_LARGE
        return Record({ROOT: self.given}, _is_foreign, large, known=self.but).take_digests()


def _is_foreign(value: Any) -> bool:
    """Whether to leave `value` unrecorded. A library's stream with a `state_dict` follows `set_epoch` by itself."""
    has_state = hasattr(type(value), "state_dict") and is_library(type(value).__module__)
    return is_code(value) or is_a(value, nn.Module) or has_state


@contextmanager
def rewinding(drawer: Drawer | None) -> Iterator[None]:
    """Undo, on exit, any change to the drawer. This is for reads of the data that are not part of training."""
    record = drawer and drawer.record()
    try:
        yield
    finally:
        if record:
            undo(record.differences(thorough=True))


class PassStart:
    """One source's state at the start of a pass. `begin` each pass, and then `finish` or `rewind` it."""

    def __init__(self) -> None:
        self._drawer: Drawer | None = None
        self._record: Record | None = None  # during a pass
        self._scripted: dict[Place, Difference] = {}  # the first change of each place that a finished pass has written
        self._values: list[Assignment] = []  # copies of what those places held when the latest pass was finished
        self._edited: set[tuple[int, Any]] = set()  # fields that callbacks set in this pass: (owner's `id`, key)
        self._kept_an_iterator = False
        self.is_spoilt = False  # whether a sampler has been cut off in a pass that it cannot draw again

    def __reduce__(self) -> tuple[Any, ...]:
        return PassStart, ()

    def begin(self, drawer: Drawer | None) -> None:
        self._drawer, self._record, self._edited = drawer, drawer and drawer.record(), set()

    def spare(self, owner: Any, key: Any) -> None:
        """A callback has set this field, so it is not to be put back."""
        if self._drawer:
            self._edited.add((id(owner), key))
            where = {ROOT: self._drawer.given}
            self._values = [each for each in self._values if not (each.key == key and find(where, each.path) is owner)]

    def _written(self) -> list[Difference]:
        record, self._record = self._record, None
        differences = record.differences(thorough=True) if record else []
        return [each for each in differences if (id(each.owner), each.key) not in self._edited]

    def rewind(self) -> None:
        self.is_spoilt = bool(self._record and self._drawer and not self._drawer.is_stream and self.keeps_an_iterator())
        undo(self._written())

    def finish(self) -> None:
        self._kept_an_iterator = self.keeps_an_iterator()
        for each in self._written():
            self._scripted.setdefault(each.place, each)
        self._copy_values()

    def _copy_values(self) -> None:
        if not (drawer := self._drawer):
            return
        values, self._values = current(self._scripted, {ROOT: drawer.given}), []
        caches = [
            each for each in values if drawer.is_stream and _is_a_cache(self._scripted[each.place].old, each.value)
        ]
        for each in values:
            goes_with_cache = type(each.value) is bool and any(
                cache.path[: len(each.path)] == each.path for cache in caches
            )
            if not (goes_with_cache or any(each is cache for cache in caches) or is_a(each.value, Iterator)):
                with suppress(Exception):  # such as an open file
                    same = {id(part): part for part in (drawer.given, *drawer.but)}
                    self._values.append(each._replace(value=copy.deepcopy(each.value, same)))

    def values(self) -> list[Assignment]:
        """Return the assignments that bring the script's object to its state at the start of the current pass."""
        return [] if self.keeps_an_iterator() else self._values

    def restore(self, drawer: Drawer | None, values: list[Assignment]) -> None:
        """Restore the object as the script built it, and then apply the `values` of a checkpoint."""
        undo(list(self._scripted.values()))
        self._scripted = {}
        self.begin(drawer)
        if drawer:
            carry_out(values, {ROOT: drawer.given})
        self.finish()
        self._kept_an_iterator = False

    def keeps_an_iterator(self) -> bool:
        """Whether the drawer continues an iterator from before this pass, so that the pass cannot be redrawn alone."""
        if self._kept_an_iterator or not (self._record):
            return self._kept_an_iterator
        return any(
            is_a(value, Iterator)
            and not is_a(value, (io.IOBase, itertools.count))
            and find(self._record.roots, path) is value
            for path, value, *_ in self._record.nodes[1:]
            if path[-1] != "_iterator"  # that of a loader with persistent workers, which begins again in each pass
        )


def _is_a_cache(scripted: Any, now: Any) -> bool:
    """Whether a stream has filled an empty place with data, rather than with a count or an order."""
    was_empty = scripted is None or scripted is Absent or (is_a(scripted, (list, dict, set)) and not length(scripted))
    if not was_empty or now is Absent or is_a(now, (Number, str, type(None))):
        return False
    if is_a(now, (torch.Tensor, np.ndarray)):
        return now.ndim > 1 or "int" not in str(now.dtype)
    return not (is_a(now, (list, tuple, set)) and all(is_a(item, (Number, str)) for item in get(now, WHOLE)))
