"""Give every tower the same attributes of the model, and keep what the first one wrote.

Each worker keeps its own first tower's writes, and sends nothing. Where all towers write the same, as to a counter or
in a set-up on first use, that is what tower 0 wrote. Where they do not, a replay shows whether the loss depends on it.
"""

import pickle
from collections.abc import Callable, Collection
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from turret.distributed.transport import shipping
from turret.objects.assignments import Assignment, Root, carry_out
from turret.objects.contents import fingerprint
from turret.objects.fields import SCALARS, WHOLE, Absent, is_a, is_code
from turret.objects.record import Difference, Record, redo, undo
from turret.objects.trees import tensors_in
from turret.objects.walking import LARGE, is_writer, length
from turret.state.places import module_roots
from turret.tower.side_effects import is_metric

Writes = list[Difference]


def _is_left_alone(value: Any) -> bool:
    """Whether writes to `value` are neither tracked nor undone."""
    return length(value) > LARGE.items or is_metric(value) or is_writer(value)


def _holds_no_flag(value: Any) -> bool:
    return is_a(value, (type, ModuleType, torch.Tensor)) or _is_left_alone(value)


class Attributes:
    """For each batch, call `save`, then `keep` after the first tower, `reset` before each later one, and `commit`."""

    def __init__(self, model: nn.Module, tower: Callable[..., Any]) -> None:
        modules = module_roots(model)
        metrics = {id(part) for module in modules.values() if is_metric(module) for part in module.modules()}
        self._modules = {root: module for root, module in modules.items() if id(module) not in metrics}
        self._tower = {Root("tower", "code", ""): tower}
        self._inside = Record(
            self._modules, lambda value: is_code(value) or _is_left_alone(value), known=modules.values()
        )
        self._known = [*modules.values(), *(node.value for node in self._inside.nodes)]
        self._outside = Record(self._tower, _holds_no_flag, contents=False, known=self._known)
        self._globals: Record | None = None  # made when towers first interleave
        self.kept: Writes = []  # the first tower's writes
        self.last: Writes | None = None  # the last tower's writes, if it is not also the first
        self._others_ran = False

    def save(self) -> None:
        """Record the model's current attributes as the state that every tower starts from."""
        self._inside.catch_up()
        if not self._outside.is_alike():  # only its flags matter
            self._outside.catch_up()
        if self._globals:
            self._globals.catch_up()
        self.kept, self.last, self._others_ran = [], None, False

    def _writes(self) -> Writes:
        """Return the writes to the model, and any flag outside it that marks those writes as done."""
        if not (found := self._inside.differences()):
            return []
        return [each for each in (*found, *filter(is_raised, self._outside.differences())) if each.can_be_undone]

    def keep(self, with_buffers: Callable[[], Collection[tuple[int, str]]], *, is_first: bool) -> None:
        """Record the running tower's writes. Call this after the first tower, and after the last if that is another.

        `with_buffers` returns the attributes to leave to `Buffers`, each as (module's `id`, name).
        """
        theirs = with_buffers() if (writes := self._writes()) else ()
        own = [each.kept() for each in writes if (id(each.owner), each.key) not in theirs]
        if is_first:
            self.kept = own
            self._others_ran |= len(own) < len(writes)
        else:
            self.last = own

    def reset(self) -> None:
        self._others_ran = True
        undo(self._writes())

    def commit(self) -> None:
        if self._others_ran:
            undo(self._writes())
            redo(self.kept)

    def unequal(self) -> list[str]:
        """The attributes that this worker's first and last tower have left with different values."""
        first, last = ({each.place: each for each in writes} for writes in (self.kept, self.last or ()))
        either = {} if self.last is None else first | last
        return [
            str(each)
            for place, each in either.items()
            if place not in first or place not in last or _mark(first[place].new) != _mark(last[place].new)
        ]

    # Towers that gather are interleaved. Each has its own attributes, and its own tensors in any global.

    def own(self) -> Writes:
        """Return what the running tower has written."""
        if self._globals is None:
            holders = {Root("model", "code", ""): list(map(_code_of, self._modules.values()))}
            self._globals = Record(self._tower | holders, _is_left_alone, contents=False, known=self._known)
        features = [each for each in self._globals.differences() if _is_a_feature(each)]
        return [each.kept() for each in self._writes() + features]

    def switch(self, writes: Writes) -> None:
        """Undo the running tower's writes, and apply another tower's `writes`, which came from `own`."""
        self._others_ran = True
        undo(self.own())
        redo(writes)

    # A worker that ran no tower needs the same writes, so that counters stay equal.

    def for_idle_workers(self) -> bytes | None:
        """Serialize the first tower's plain-data writes. A first-use set-up is not sent: each worker does its own."""
        writes = [each for each in self.kept if each.path[0].kind == "module" and _is_data(each.old)]
        writes = [each for each in writes if not any(tensor.requires_grad for tensor in tensors_in(each.new))]
        if not writes or not all(_is_data(each.new) for each in writes):
            return None
        return shipping.dumps([Assignment(each.path, each.key, each.new) for each in writes])

    def follow(self, message: bytes) -> None:
        carry_out(pickle.loads(message), self._modules)
        self.kept = [each.kept() for each in self._writes()]


def _code_of(module: nn.Module) -> list[Any]:
    own = [
        *vars(module).values(),
        *(hook for each in vars(module).values() if is_a(each, dict) for hook in dict.values(each)),
    ]
    return [type(module), *(each for each in own if is_a(each, (FunctionType, MethodType)))]


def is_raised(change: Difference) -> bool:
    """Whether the change may be the setting of a flag that marks something as done."""
    if change.key == WHOLE:
        return is_a(change.owner, set)
    return change.old is None or change.old is False or change.old is Absent


def _is_a_feature(change: Difference) -> bool:
    """Whether the change replaces a tensor, rather than appending one to a collection."""
    is_list = change.key == WHOLE and type(change.old) is list
    only_adds = is_list and list(map(id, change.old)) == list(map(id, change.new))[: len(change.old)]
    return not only_adds and is_a(change.new, (torch.Tensor, list, tuple, dict)) and bool(tensors_in(change.new))


def _is_data(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_data, value.values() if type(value) is dict else value))
    return value is Absent or type(value) in SCALARS or is_a(value, (torch.Tensor, np.ndarray, np.generic))


def _mark(value: Any) -> int:
    return fingerprint([value, *(tensor.detach() for tensor in tensors_in(value))])
