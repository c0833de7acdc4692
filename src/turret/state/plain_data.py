"""The form in which a checkpoint holds a value of the script's state. It never holds code or a credential."""

import enum
import os
import re
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from turret.errors import CheckpointError, TurretError, refusal
from turret.objects import frames
from turret.objects.fields import SCALARS, assign, fields, is_a, is_code, is_library, items_of
from turret.runs import codec

_OBJECT, _FRAME, _LOST = ("an object of",), ("a frame",), ("lost",)  # keys that no dict of the user's has
_DEPTH = 25
_SECRET_NAME = re.compile(
    r"(?i)passw|secret|credential|authorization|(api|access|auth|hf|session)_?(key|token)|^_*token$"
)
_SECRET_VARIABLE = re.compile(r"(?i)passw|secret|credential|token$|key$")
_PASSWORD_IN_URL = re.compile(r"://[^/\s:]*:[^/\s]*@")


class NotPlainError(Exception):
    pass


class SecretError(Exception):
    pass


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


class Converter:
    """`to_plain` takes numbers, strings, tensors, arrays, frames, containers, and the script's own records of those."""

    def __init__(self, linked: Collection[int], lost_as: str | None = None) -> None:
        """Objects whose `id` is `linked` are left out. With `lost_as`, a `Lost` stands in for what is not plain."""
        self._linked, self._lost_as = linked, lost_as
        self._secrets = [
            value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name) and len(value) > 7
        ]
        self.has_objects = False

    def to_plain(self, value: Any, name: Any = None, depth: int = 0) -> Any:
        kind = type(value)
        if kind is str:
            is_named = type(name) is str and _SECRET_NAME.search(name)
            if value and (is_named or _PASSWORD_IN_URL.search(value) or any(each in value for each in self._secrets)):
                raise SecretError
        if kind in SCALARS:
            return value
        if id(value) in self._linked:
            return None
        try:
            if depth > _DEPTH:
                raise NotPlainError
            return self._converted(value, depth + 1)
        except NotPlainError:
            if self._lost_as is None:
                raise
            return {_LOST: self._lost_as}

    def _converted(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if is_a(value, torch.Tensor):
            if kind is not torch.Tensor or value.is_meta or value.is_nested or any(n[0] != "_" for n in vars(value)):
                raise NotPlainError  # it would come back as a plain copy
            return value
        if is_a(value, np.ndarray) and value.dtype.kind in "biufU":
            return value
        if kind in (list, tuple, set, frozenset, deque):
            is_flat = {int, float, bool}.issuperset(map(type, value))
            items = value if is_flat else [self.to_plain(item, None, depth) for item in value]
            return deque(items, value.maxlen) if kind is deque else _hashed(kind, items)
        if is_a(value, dict):
            items = {_key(key): self.to_plain(item, key, depth) for key, item in items_of(value).items()}
            if kind is defaultdict:
                return defaultdict(value.default_factory, items)
            return kind(items) if kind in (Counter, OrderedDict) else items
        if is_a(value, frames.kinds()) and (frame := frames.to_plain(value)):
            return {_FRAME: _key(frame)}
        if _is_a_record(value):
            self.has_objects = True
            own = value.name if is_a(value, enum.Enum) else fields(value)
            own = {k: v for k, v in own.items() if k != "__class__"} if type(own) is dict else own
            return {_OBJECT: class_name(kind), "fields": self.to_plain(own, None, depth)}
        return _key(value)


def _hashed(kind: type, items: Any) -> Any:
    try:
        return kind(items)
    except TypeError:  # a set of objects
        raise NotPlainError from None


def _key(value: Any) -> Any:
    """A value that the codec takes as it is."""
    if type(value) not in SCALARS:
        try:
            if is_a(value, torch.Tensor):
                raise NotPlainError
            codec.encode(value, "", {})
        except CheckpointError:
            raise NotPlainError from None
    return value


def _is_a_record(value: Any) -> bool:
    """Whether it is nothing but its fields, so that it can be made again without running any code."""
    kind: Any = type(value)
    if kind in (SimpleNamespace, Namespace):
        return True
    if is_code(value) or is_library(kind.__module__) or is_a(value, nn.Module):
        return False
    if is_a(value, enum.Enum) or (is_a(value, tuple) and hasattr(kind, "_fields")):
        return True
    is_ordinary = kind.__new__ is object.__new__ and kind.__reduce_ex__ is object.__reduce_ex__
    return (
        is_ordinary
        and kind.__reduce__ is object.__reduce__
        and not hasattr(kind, "__del__")
        and fields(value) is not None
    )


def from_plain(value: Any, classes: Mapping[str, type]) -> Any:
    """The inverse of `to_plain`. A NotPlainError for a record whose class is not among `classes`."""
    kind = type(value)
    if kind in (list, tuple, deque):
        items = [from_plain(item, classes) for item in value]
        return deque(items, value.maxlen) if kind is deque else kind(items)
    if not isinstance(value, dict):
        return value
    if _LOST in value:
        return Lost(value[_LOST])
    if _FRAME in value:
        return frames.from_plain(value[_FRAME])
    value.update({key: from_plain(item, classes) for key, item in value.items()} if kind is not Counter else {})
    if _OBJECT not in value:
        return value
    record = {class_name(each): each for each in (SimpleNamespace, Namespace)}.get(value[_OBJECT]) or classes.get(
        value[_OBJECT]
    )
    if record is None:
        raise NotPlainError
    if issubclass(record, enum.Enum):
        return record[value["fields"]]
    if issubclass(record, tuple):
        return tuple.__new__(record, value["fields"])
    made = record.__new__(record)
    for key, item in value["fields"].items():
        assign(made, key, item)
    return made


class Lost:
    """Stands in for a value that no checkpoint can hold. Code that only replaces it, as it does a feature, is fine."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def __refuse(self, *_arguments: Any, **_options: Any) -> NoReturn:
        raise TurretError(
            refusal(
                "state",
                f"`{self.__name}` is read, but the checkpoint could not hold its value, since a checkpoint holds only "
                "plain data. Keep it as numbers and tensors, or give its owner a `state_dict`.",
            )
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_Lost")):
            raise AttributeError(name)
        self.__refuse()

    __bool__ = __call__ = __getitem__ = __iter__ = __len__ = __add__ = __radd__ = __mul__ = __rmul__ = __refuse
