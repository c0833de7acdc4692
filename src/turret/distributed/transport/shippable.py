"""Find out, without copying any array, whether an object can be shipped, and what stands in the way."""

import io
from types import CellType
from typing import Any

import numpy as np
import torch
from torch import nn

from turret.distributed.transport.shipping import Pickler
from turret.errors import TurretError
from turret.torch_internals import gradient_hooks


class _DryRun(Pickler):
    """Pickles all but the contents of arrays, and notes whether weights or GPU memory were among them."""

    live = has_text_file = False
    enters_parameters = True

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            self.live = self.live or isinstance(value, nn.Parameter) or not value.is_cpu
            if isinstance(value, nn.Parameter) and not self.enters_parameters:  # a strategy may have hooked it
                return list, ()
            return list, (), None, iter([vars(value), *gradient_hooks(value)])
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return list, ()
        if isinstance(value, io.TextIOWrapper):  # cloudpickle takes it, as a copy of its text
            self.live = self.has_text_file = True
        return super().reducer_override(value)


def check(name: str, value: Any) -> None:
    """Raise an error that calls `value` by `name`, if it cannot be shipped."""
    try:
        _DryRun(io.BytesIO()).dump(value)
    except Exception as error:
        raise TurretError(
            f"`{name}` cannot be shipped to the other workers: {error}{_culprit(value)}. "
            "Create such objects (locks, open files, connections, generators) where they are used, "
            "or keep them in a callback, which stays in this process."
        ) from error


def _culprit(value: Any) -> str:
    """The path of attributes, items and variables that leads to what cannot be pickled."""
    path: list[str] = []
    seen = {id(value)}
    while len(path) < 12:
        for name, child in _children(value):
            if id(child) in seen:
                continue
            seen.add(id(child))
            try:
                _DryRun(io.BytesIO()).dump(child)
            except Exception:
                path.append(str(name))
                value = child
                break
        else:
            break
    return f" (at `{'.'.join(name for name in path if name != '_modules')}`)" if path else ""


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value[:100]))
    if hasattr(value, "__code__") and hasattr(value, "__globals__"):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        used = [(name, value.__globals__[name]) for name in value.__code__.co_names if name in value.__globals__]
        return [(name, cell.cell_contents) for name, cell in cells if _is_filled(cell)] + used
    return list(getattr(value, "__dict__", {}).items())


def _is_filled(cell: CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def _dry_run(value: Any, *, closing_handles: bool) -> _DryRun | None:
    trial = _DryRun(io.BytesIO())
    trial.closes_handles, trial.enters_parameters = closing_handles, False
    try:
        trial.dump(value)
    except Exception:
        return None
    return trial


def holds_a_handle(value: Any) -> bool:
    """Whether `value` holds an open file, a connection, or anything else that cannot be shipped."""
    trial = _dry_run(value, closing_handles=True)
    return trial is None or trial.has_text_file


def is_self_contained(value: Any) -> bool:
    """Whether `value` holds no open handle, no weights and no GPU memory, so that a fork may use it."""
    trial = _dry_run(value, closing_handles=False)
    return trial is not None and not trial.live
