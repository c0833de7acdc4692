"""Tell in one pass, which runs in C, that no field of many objects has changed.

A live view of each container is compared with a copy of the references that it held when recorded.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, compress
from operator import call, is_, is_not
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from turret import torch_internals
from turret.objects.fields import attributes_of, closure_of, readers, slots_of


def views_of(value: Any) -> list[Any] | None:
    """Return containers and `readers` that change whenever `value`'s fields do, or None if there are no such views."""
    kind: Any = type(value)
    if kind in (list, deque, set):
        return [value]
    if kind is dict or kind is OrderedDict:
        return [value.keys(), value.values()] if value else [value]
    if kind is FunctionType:
        return readers(value) if len(closure_of(value)) == len(value.__closure__ or ()) else None
    if issubclass(kind, tuple | MethodType | property | staticmethod | classmethod):
        return []
    if issubclass(kind, nn.Module) and not issubclass(kind, torch.jit.ScriptModule):
        own = vars(value)
        hooks = (each for name in torch_internals.MODULE_HOOKS if type(each := own.get(name)) is OrderedDict)
        return [own.keys(), own.values(), *(each.values() if each else each for each in hooks)]
    if issubclass(kind, type | ModuleType):
        return [vars(value).keys(), vars(value).values()]
    is_plain = not (issubclass(kind, dict | list | set | deque | nn.Module) or slots_of(kind))
    own = attributes_of(value) if is_plain else None
    return None if own is None else views_of(own)


class Views:
    """The live views of some objects, with a copy of what each view held."""

    def __init__(self, values: list[Any], views: list[Any]) -> None:
        self._values, self._classes = values, list(map(type, values))
        self._readers = [each for each in views if type(each) is partial]
        self._empty = [each for each in views if not each]
        self._filled = [each for each in views if each and type(each) is not partial]
        self._lengths = list(map(len, self._filled))
        self.read_again()

    @classmethod
    def joined(cls, parts: Iterable["Views"]) -> "Views":
        joined = cls([], [])
        for part in parts:
            for name, own in vars(joined).items():
                own += vars(part)[name]
        return joined

    def read_again(self) -> None:
        """Refresh the copy. Items may have been replaced, but none added or removed."""
        self._items, self._results = list(chain.from_iterable(self._filled)), list(map(call, self._readers))

    def _have_their_form(self) -> bool:
        return (
            not any(self._empty)
            and list(map(len, self._filled)) == self._lengths
            and all(map(is_, map(type, self._values), self._classes))
        )

    def _now(self) -> Iterator[Any]:
        return chain(chain.from_iterable(self._filled), map(call, self._readers))

    def are_unchanged(self) -> bool:
        try:
            return self._have_their_form() and all(map(is_, self._now(), chain(self._items, self._results)))
        except ValueError:  # a variable of a closure has been deleted
            return False

    def are_alike(self) -> bool:
        """Like `are_unchanged`, but tensors and floats may have been replaced by others."""
        try:
            before, now = self._items + self._results, list(self._now())
        except ValueError:
            return False
        replaced = compress(zip(before, now, strict=False), map(is_not, before, now))
        return self._have_their_form() and all(type(a) is type(b) in (torch.Tensor, float) for a, b in replaced)
