"""Notice a tower's writes to parameters and to metric objects, of which each worker has its own copy."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from turret import torch_internals
from turret.checksums import checksum
from turret.errors import listed, refusal
from turret.objects.fields import attributes_of, spelled
from turret.objects.walking import walk
from turret.tower.context import active

_taken: list[tuple[torch.Tensor, torch.Tensor]] = []  # each `.data` that the current towers have asked for


def _note(tensor: torch.Tensor, alias: Any) -> None:
    is_training = active.context is not None and active.context.training
    if (
        is_training
        and isinstance(tensor, nn.Parameter)
        and isinstance(alias, torch.Tensor)
        and not alias.is_inference()
    ):
        _taken.append((tensor, alias))


def watching_data() -> AbstractContextManager[None]:
    """Record uses of parameters' `.data` during training, since torch does not count a write made through it."""
    _taken.clear()
    return torch_internals.noticing_aliases(_note, nn.Parameter)


def is_metric(value: Any) -> bool:
    kind = type(value)
    if not hasattr(kind, "update"):
        return False
    named = kind.__name__.endswith(("Meter", "Metric")) and hasattr(kind, "reset")
    return (hasattr(kind, "compute") or named) and attributes_of(value) is not None


def _is_a_loss(metric: Any) -> bool:
    """Whether a metric is used as a loss: a torchmetrics module keeps its latest value, which then has a gradient."""
    own = vars(metric).values() if isinstance(metric, nn.Module) else ()
    return any(isinstance(value, torch.Tensor) and value.grad_fn is not None for value in own)


def _stamp(metric: Any) -> list[Any]:
    own = vars(metric).values()
    return [len(v) if type(v) is list else v if type(v) in (int, float) else id(v) for v in own]


class SideEffects:
    """Call `found` after a worker's towers, and `begin` before them while `needs_begin`."""

    def __init__(self, model: nn.Module, roots: Mapping[Any, Any], compared: Mapping[str, nn.Parameter]) -> None:
        """Metric objects are looked for among the `roots`."""
        # A write through NumPy bypasses `.data` too, so the first runs compare the weights themselves.
        self._compared = {name: p for name, p in compared.items() if p.is_cpu}
        self._runs = 0
        self._names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._metrics = {spelled(node.path): node.value for node in walk(roots) if is_metric(node.value)}

    @property
    def needs_begin(self) -> bool:
        return bool(self._metrics or self._compared)

    def begin(self) -> None:
        self._checksums = {name: checksum(parameter) for name, parameter in self._compared.items()}
        self._stamps = {name: _stamp(metric) for name, metric in self._metrics.items()}

    def found(self) -> str | None:
        """Return an error message if the towers wrote to a parameter or updated a metric object, else None."""
        if _taken or self._compared:
            written = {self._names.get(id(p)) for p, alias in _taken if torch_internals.version(alias)}
            written |= {name for name, p in self._compared.items() if checksum(p) != self._checksums[name]}
            self._runs += 1
            self._compared = self._compared if self._runs < 2 else {}
            _taken.clear()
            if names := sorted(filter(None, written)):
                return refusal("parameter", _WRITTEN.format(listed(names)))
        for name, metric in self._metrics.items():
            if _stamp(metric) != self._stamps[name] and not _is_a_loss(metric):
                return refusal("metric", _UPDATED.format(name))
        return None


_WRITTEN = (
    "It wrote to {} through `.data` or NumPy. Which other towers see that depends on the devices. "
    "Make the change in a callback or in a hook on the optimizer's step; for a mask, use `weight * mask` instead."
)
_UPDATED = (
    "It updated the metric object `{}`. Each worker has its own copy, which would count only that worker's examples. "
    "Use turret.log for a mean or a sum. For other metrics, expose the outputs and pass `metrics=` to evaluate, or "
    "update the object from trainer.exposed in a callback."
)
