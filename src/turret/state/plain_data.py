"""The form in which a checkpoint holds a value of the script's state. It never holds code or a credential."""

import copy
import enum
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from turret import credentials
from turret.checkpoint import codec
from turret.errors import CheckpointError, TurretError, refusal
from turret.objects import frames
from turret.objects.fields import (
    SCALARS,
    WHOLE,
    Absent,
    assign,
    attributes_of,
    fields,
    get,
    is_a,
    is_code,
    is_library,
    items_of,
)

# Keys that no dict of the user's has.
_OBJECT, _FRAME, _PARAMETER, _SECRET, _LOST = (
    ("an object of",),
    ("a frame",),
    ("a parameter",),
    ("a secret",),
    ("lost",),
)
_COPY = ("a copy of the module",)
_DEPTH = 15


class NotPlainError(Exception):
    pass


class SecretError(Exception):
    pass


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


class Converter:
    """`to_plain` takes numbers, strings, tensors, arrays, frames, containers, and the script's own records of those."""

    def __init__(
        self, linked: Collection[int], lost_as: str | None, *, originals: Mapping[str, nn.Module] | None
    ) -> None:
        """Objects whose `id` is `linked` are left out. With `lost_as`, a `Lost` stands in for what is not plain.

        A callback may also keep copies of parameters, and of the `originals`, which are the model's modules by name.
        """
        self._linked, self._lost_as, self._originals = linked, lost_as, originals
        self._secrets = credentials.in_environment()
        self.has_objects = False

    def is_secret(self, text: str, name: str) -> bool:
        """Whether `text` looks like a credential. `name` holds the keys that lead to it."""
        return credentials.masked(text, name, self._secrets) != text

    def to_plain(self, value: Any, name: str, depth: int = 0) -> Any:
        kind = type(value)
        if kind in (str, bytes) and self.is_secret(value.decode("latin-1") if kind is bytes else value, name):
            return {_SECRET: name}
        if kind in SCALARS:
            return value
        if id(value) in self._linked:
            return None
        try:
            if depth > _DEPTH:
                raise NotPlainError
            return self._converted(value, name, depth + 1)
        except NotPlainError:
            if self._lost_as is None:
                raise
            return {_LOST: self._lost_as}

    def _converted(self, value: Any, name: str, depth: int) -> Any:
        kind = type(value)
        if kind is nn.Parameter and self._originals:
            return {_PARAMETER: value.requires_grad, "data": value.detach()}
        if is_a(value, torch.Tensor):
            if kind is not torch.Tensor or value.is_meta or value.is_nested or any(n[0] != "_" for n in vars(value)):
                raise NotPlainError  # it would come back as a plain copy
            return value
        if is_a(value, nn.Module):
            for original, module in (self._originals or {}).items():
                if type(module) is kind and _layout(module) == _layout(value):
                    flags = (
                        [each.training for each in value.modules()],
                        [each.requires_grad for each in value.parameters()],
                    )
                    return {_COPY: original, "state": dict(value.state_dict()), "flags": flags}
        if is_a(value, np.ndarray) and value.dtype.kind in "biufU":
            return value
        if kind in (list, tuple, set, frozenset, deque):
            is_flat = {int, float, bool}.issuperset(map(type, value))
            items = value if is_flat else [self.to_plain(item, name, depth) for item in value]
            return deque(items, value.maxlen) if kind is deque else _hashed(kind, items)
        if is_a(value, dict):
            items = {
                _key(key): self.to_plain(item, f"{name} {key}" if type(key) is str else name, depth)
                for key, item in items_of(value).items()
            }
            if not is_library(kind.__module__):
                self.has_objects, own = True, attributes_of(value)
                attributes = None if own is value else self.to_plain(dict(own or {}), name, depth)
                return {_OBJECT: class_name(kind), "items": items, "fields": attributes}
            if kind is defaultdict:
                return defaultdict(value.default_factory, items)
            return kind(items) if kind in (Counter, OrderedDict) else items
        if is_a(value, frames.kinds()) and (frame := frames.to_plain(value)):
            return {_FRAME: _key(frame)}
        if _is_a_record(value):
            self.has_objects = True
            own = value.name if is_a(value, enum.Enum) else fields(value)
            own = {k: v for k, v in own.items() if k != "__class__"} if type(own) is dict else own
            return {_OBJECT: class_name(kind), "fields": self.to_plain(own, name, depth)}
        return _key(value)


def _layout(module: nn.Module) -> list[Any]:
    return [*map(type, module.modules()), *((name, each.shape, each.dtype) for name, each in module.named_parameters())]


def _copy_of(original: nn.Module, saved: dict[Any, Any]) -> nn.Module:
    module = copy.deepcopy(original)
    if saved["state"]:
        module.to(next(iter(saved["state"].values())).device).load_state_dict(saved["state"])
    for each, training in zip(module.modules(), saved["flags"][0], strict=True):
        each.training = training
    for parameter, requires_grad in zip(module.parameters(), saved["flags"][1], strict=False):
        parameter.requires_grad_(requires_grad)
    return module


def _hashed(kind: type, items: Any) -> Any:
    try:
        return kind(items)
    except TypeError:  # a set of objects
        raise NotPlainError from None


def _key(value: Any) -> Any:
    """Return `value` if the codec can store it as it is; otherwise raise NotPlainError."""
    if type(value) not in SCALARS:
        try:
            if is_a(value, torch.Tensor):
                raise NotPlainError
            codec.encode(value, "", {})
        except CheckpointError:
            raise NotPlainError from None
    return value


def _is_a_record(value: Any) -> bool:
    """Whether `value` consists only of its fields, so that it can be rebuilt without running any code."""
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


def from_plain(value: Any, classes: Mapping[str, Any], scripted: Any = Absent) -> Any:
    """The inverse of `to_plain`. Raises NotPlainError for a record whose class is not among `classes`.

    `classes` has the classes by `class_name`, and also the model's modules by their names.
    A string that was taken for a secret comes from the same place in the `scripted` value.
    """
    kind = type(value)
    if kind in (list, tuple, deque):
        items = [
            item if type(item) in SCALARS else from_plain(item, classes, get(scripted, at))
            for at, item in enumerate(value)
        ]
        return deque(items, value.maxlen) if kind is deque else kind(items)
    if not isinstance(value, dict):
        return value
    if _LOST in value:
        return Lost(value[_LOST])
    if _SECRET in value:
        return scripted if type(scripted) in (str, bytes) else Lost(value[_SECRET])
    if _PARAMETER in value:
        return nn.Parameter(value["data"], value[_PARAMETER])
    if _COPY in value:
        return _copy_of(classes[value[_COPY]], value)
    if _FRAME in value:
        return frames.from_plain(value[_FRAME])
    for key, item in value.items():
        value[key] = from_plain(item, classes, scripted if _OBJECT in value else get(scripted, key))
    if _OBJECT not in value:
        return value
    standard = {class_name(each): each for each in (SimpleNamespace, Namespace)}
    record: Any = standard.get(value[_OBJECT]) or classes.get(value[_OBJECT])
    if record is None:
        raise NotPlainError
    if issubclass(record, enum.Enum):
        return record[value["fields"]]
    if issubclass(record, tuple):
        return tuple.__new__(record, value["fields"])
    made = record.__new__(record)
    if "items" in value:
        assign(made, WHOLE, value["items"])
    for key, item in ({"__dict__": made} if value["fields"] is None else value["fields"]).items():
        object.__setattr__(made, key, item)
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
