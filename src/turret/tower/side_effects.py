"""Notice what a tower does to things of which each worker has its own copy."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from turret import reachable, torch_internals
from turret.errors import listed
from turret.tensors import checksum
from turret.tower.context import active

Notice = tuple[str, str]  # what it is about, and a warning for the chief to give once

_taken: list[tuple[nn.Parameter, torch.Tensor]] = []  # each `.data` that the towers in hand have asked for
_watchers = 0


def _data(parameter: nn.Parameter) -> torch.Tensor:
    alias = torch_internals.data_of(parameter)
    if active.context is not None and active.context.training and not alias.is_inference():
        _taken.append((parameter, alias))
    return alias


@contextmanager
def watching_data() -> Iterator[None]:
    """Wrap `Parameter.data`, since torch does not count a write through it against the parameter."""
    global _watchers
    if not _watchers:
        setattr(nn.Parameter, "data", property(_data, torch_internals.set_data))  # noqa: B010
    _watchers += 1
    try:
        yield
    finally:
        _watchers -= 1
        if not _watchers:
            del nn.Parameter.data
            _taken.clear()


def _is_metric(value: Any) -> bool:
    kind = type(value)
    named = kind.__name__.endswith(("Meter", "Metric")) and hasattr(kind, "reset")
    return hasattr(kind, "update") and (hasattr(kind, "compute") or named) and hasattr(value, "__dict__")


def _is_a_loss(metric: Any) -> bool:
    """A torchmetrics module keeps the value of its latest call, which has a gradient if it is used as a loss."""
    own = vars(metric).values() if isinstance(metric, nn.Module) else ()
    return any(isinstance(value, torch.Tensor) and value.grad_fn is not None for value in own)


def _stamp(metric: Any) -> list[Any]:
    own = vars(metric).values()
    return [len(v) if type(v) is list else v if type(v) in (int, float) else id(v) for v in own]


class SideEffects:
    """Call `found` after a worker's towers, and `begin` before them while `needs_begin`."""

    def __init__(self, model: nn.Module, roots: Mapping[Any, Any], compares_weights: bool) -> None:
        # NumPy writes past `.data` too, so the first runs compare the weights themselves.
        self._compared = {name: p for name, p in model.named_parameters() if p.is_cpu and compares_weights}
        self._runs = 0
        self._names = {id(parameter): name for name, parameter in model.named_parameters()}
        self.metrics = {reachable.spelled(n.path): n.value for n in reachable.walk(roots) if _is_metric(n.value)}

    @property
    def needs_begin(self) -> bool:
        return bool(self.metrics or self._compared)

    def begin(self) -> None:
        self._checksums = {name: checksum(parameter) for name, parameter in self._compared.items()}
        self._stamps = {name: _stamp(metric) for name, metric in self.metrics.items()}

    def found(self) -> list[Notice]:
        notices = []
        if _taken or self._compared:
            written = {self._names.get(id(p)) for p, alias in _taken if torch_internals.version(alias)}
            written |= {name for name, p in self._compared.items() if checksum(p) != self._checksums[name]}
            self._runs += 1
            self._compared = self._compared if self._runs < 2 else {}
            _taken.clear()
            if names := sorted(filter(None, written)):
                notices.append(("data", _WRITTEN.format(listed(names))))
        if self.metrics and (
            names := [
                n for n, metric in self.metrics.items() if _stamp(metric) != self._stamps[n] and not _is_a_loss(metric)
            ]
        ):
            self.metrics = {}
            notices.append(("metric", _UPDATED.format(listed(names))))
        return notices


_WRITTEN = (
    "A tower wrote to {} through `.data` or NumPy. Which other towers see that depends on the devices. "
    "Make the change in a callback or in a hook on the optimizer's step; for a mask, use `weight * mask` instead."
)
_UPDATED = (
    "A tower updated the metric object {}. Each worker has its own copy, which sees only that worker's examples. "
    "Use turret.log for a mean or a sum. For other metrics, expose the outputs and score trainer.predict(...), or "
    "update the object from trainer.exposed in a callback."
)
