"""Find a `generate` whose examples depend on what its earlier calls have left on this worker."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from turret.errors import listed
from turret.objects.assignments import Place, Root
from turret.objects.record import Record, redo, undo
from turret.objects.walking import is_writer
from turret.state.job import Job
from turret.state.places import iterators_in

_FURTHER = 1001  # odd, so that a counter's parity is what it would be
_REMEMBERS = (
    "changes {} as it runs, and its examples depend on that. Each worker has its own copy, so the result would depend "
    "on the devices. Work the value out from turret.context().step, or change it in `score`."
)
_ENTROPY = (
    "gave other examples for the same prompts and seed, which rules out `exact`. Draw from torch's, NumPy's or "
    "Python's global generator, or from one that is made before `fit`, and leave out times and other such values."
)


def _exaggerated(old: Any, new: Any) -> Any:
    """Take each number much further the way it has moved, since a small change seldom shows in samples."""
    if type(old) is type(new) is list and len(old) == len(new):
        return list(map(_exaggerated, old, new))
    are_numbers = isinstance(new, int | float | np.number) and isinstance(old, int | float | np.number)
    are_arrays = isinstance(new, torch.Tensor | np.ndarray) and type(old) is type(new) and old.shape == new.shape
    if not (are_numbers or are_arrays):
        return new
    try:
        return new if isinstance(new, bool) else old + _FURTHER * (new - old)
    except (TypeError, RuntimeError, OverflowError):  # an array of flags, text or narrow integers
        return new


class GenerateCheck:
    """Call `begin` before a round's towers, and `problem` after them."""

    def __init__(self, job: Job, generate: Callable[..., Any], model: nn.Module) -> None:
        self._roots, self._model = {Root("", "code", ""): generate}, model
        self._exact, self._before = job.exact, self._record()
        self._iterators = iterators_in(job, self._roots)
        self._cleared: set[Place] | None = None  # whose changes have made no difference; None before the first round

    def _record(self) -> Record:
        return Record(self._roots, is_writer, known=self._model.modules())

    def begin(self) -> None:
        self._before.catch_up()

    def problem(self, is_repeated: Callable[[], bool]) -> str | None:
        """Say why the examples would depend on the devices. `is_repeated` runs a tower again, and compares them."""
        changes, cleared = [each.kept() for each in self._before.differences()], self._cleared
        self._cleared = (cleared or set()) | {each.place for each in changes}
        if self._cleared == (cleared or set()) and not (cleared is None and (self._exact or self._iterators)):
            return None
        after = self._record()
        redo([each._replace(new=_exaggerated(each.old, each.new)) for each in changes if each.can_be_undone])
        is_same = is_repeated()
        after.undo()
        if is_same:
            return None
        written = [*map(str, changes), *self._iterators]
        if undo(changes) or self._iterators or (written and is_repeated()):  # the first two cannot be tried anew
            return _REMEMBERS.format(listed(written))
        return _ENTROPY if self._exact else None
