"""Match a batch to a tower function's parameters."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import torch

from turret.errors import TurretError
from turret.objects.trees import branches
from turret.tower.context import active

Arguments = tuple[tuple[Any, ...] | list[Any], dict[str, Any]]
_Kind = inspect.Parameter


class Input(NamedTuple):
    """One input of a tower. The first dimension, which counts examples, is None."""

    dtype: torch.dtype | type
    shape: tuple[int | None, ...]

    @classmethod
    def of(cls, value: Any) -> "Input":
        if isinstance(value, torch.Tensor):
            return cls(value.dtype, (None, *value.shape[1:]) if value.dim() else ())
        return cls(type(value), (None,) if isinstance(value, list) else ())


def sketch(value: Any, depth: int = 2) -> str:
    """A short description of a batch or a result, for messages."""
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    found = branches(value)
    if found is None or depth == 0:
        return "None" if value is None else type(value).__name__
    keys, children = found[0][:8], found[1][:8]
    items = [
        ("" if isinstance(k, int) else f"{k}=") + sketch(c, depth - 1) for k, c in zip(keys, children, strict=True)
    ]
    return f"{type(value).__name__}({', '.join(items)}{', ...' if len(found[0]) > 8 else ''})"


class Missing:
    """Stands for an input that a prediction was not given. Any use of it is an error that names it."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def refuse(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        shortfall = active.capture.shortfall() if active.capture else ""
        raise TurretError(
            f"The tower uses its input `{self.__name}`, which was not given. {shortfall} "
            "Give that input, or check the names, or call turret.expose earlier."
        )

    __getattr__ = refuse

    @classmethod
    def __torch_function__(cls, _function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        pending = [args, kwargs]
        while not isinstance(value := pending.pop(), Missing):
            pending += (branches(value) or ([], []))[1]
        value.refuse()


for _name in "add sub mul truediv floordiv mod pow matmul and or xor".split():  # noqa: SIM905
    setattr(Missing, f"__{_name}__", Missing.refuse)
    setattr(Missing, f"__r{_name}__", Missing.refuse)
for _name in "eq ne lt le gt ge neg abs invert bool int float index len iter getitem contains call".split():  # noqa: SIM905
    setattr(Missing, f"__{_name}__", Missing.refuse)


class Binding:
    """A tower function and the parameters that it takes after `model`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TurretError(f"`tower` must be a function (model, *batch) -> loss, but it is {function!r}.")
        self.function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        every = list(inspect.signature(getattr(function, "forward", function)).parameters.values())
        if not every or every[0].kind in (_Kind.KEYWORD_ONLY, _Kind.VAR_KEYWORD):
            raise TurretError(f"Tower `{self.name}` must take the model as its first parameter.")
        self._text = f"{self.name}({', '.join(str(p.replace(annotation=p.empty)) for p in every)})"
        rest = every if every[0].kind is _Kind.VAR_POSITIONAL else every[1:]
        named = [p for p in rest if p.kind not in (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD)]
        self.names = [p.name for p in named]
        self._positional = [p.name for p in named if p.kind is not _Kind.KEYWORD_ONLY]
        self._required = [p.name for p in named if p.default is p.empty]
        self._any_count = any(p.kind is _Kind.VAR_POSITIONAL for p in rest)
        self.any_name = any(p.kind is _Kind.VAR_KEYWORD for p in rest)

    def bind(self, batch: Any, *, partial: bool = False) -> Arguments:
        """Return the tower's arguments for a batch. If `partial`, required ones that the batch lacks are `Missing`."""
        args: tuple[Any, ...] | list[Any] = ()
        kwargs = {}
        if isinstance(batch, tuple | list):
            args = batch
        elif isinstance(batch, Mapping):
            kwargs = self.taken(batch)
        else:
            args = (batch,)
        given = self._positional[: len(args)]
        lacking = [name for name in self._required if name not in given and name not in kwargs]
        if len(args) > len(given) and not self._any_count:
            raise self._mismatch(batch, f"It has {len(args)} fields, but the tower takes {len(given)} by position.")
        if lacking and not partial:
            advice = " A dict binds by name; to take it whole, write **batch." if isinstance(batch, Mapping) else ""
            raise self._mismatch(batch, f"It has nothing for `{'`, `'.join(lacking)}`.{advice}")
        return args, (kwargs | {name: Missing(name) for name in lacking} if lacking else kwargs)

    def taken(self, batch: Mapping[Any, Any]) -> dict[Any, Any]:
        """Return the items of `batch` that the tower has a parameter for."""
        return {key: batch[key] for key in batch if self.any_name or key in self.names}

    def _mismatch(self, batch: Any, problem: str) -> TurretError:
        return TurretError(
            f"The batch does not fit the tower. {problem}\n  tower: {self._text}\n  batch: {sketch(batch)}"
        )

    def inputs(self, batch: Any) -> dict[str, Input]:
        """The name, dtype and shape of each input that this batch gives."""
        args, kwargs = self.bind(batch)
        names = self._positional + [f"args[{at}]" for at in range(len(args) - len(self._positional))]
        return {name: Input.of(value) for name, value in (dict(zip(names, args, strict=False)) | kwargs).items()}
