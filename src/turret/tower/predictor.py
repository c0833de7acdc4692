"""Inference from a training tower, in this process."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from turret import torch_internals
from turret.errors import TurretError, listed
from turret.objects.trees import map_tensors, to_device
from turret.tower import modes
from turret.tower.binding import Binding
from turret.tower.capture import Capture, Finished
from turret.tower.context import Active, Context, active


def names_of(what: str, names: Sequence[str] | str) -> list[str]:
    """One name or several, as a list."""
    found = [names] if isinstance(names, str) else list(names)
    if not all(isinstance(name, str) for name in found) or (what == "outputs" and not found):
        raise TurretError(f"`{what}` must be a list of names, but it is {names!r}.")
    return found


class _Call(nn.Module):
    """Lets `functional_call` run a function of the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[nn.Module], Any]) -> Any:
        return function(self.model)


class Predictor:
    """Runs the tower until it has exposed `outputs`, with the model's weights as they are at each call."""

    def __init__(
        self,
        model: nn.Module,
        binding: Binding,
        inputs: list[str],
        outputs: list[str],
        device: torch.device | None,
        precision: str | None,
        context: Callable[[torch.device], Context],
        eval_weights: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._eval_weights = eval_weights
        self._model = model
        self._binding = binding
        self._inputs = inputs
        self._outputs = outputs
        self._device = device
        self._precision = precision
        self._context = context

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        given = dict(zip(self._inputs, args, strict=False)) | kwargs
        if len(args) + len(kwargs) != len(self._inputs) or set(given) != set(self._inputs):
            raise TurretError(
                f"This predictor takes {listed(self._inputs, 40) or 'no inputs'}, but it was given "
                f"{len(args)} by position and {listed(list(kwargs)) or 'none'} by name."
            )
        with self._eval_weights():
            return self._predict(given)

    def _predict(self, given: dict[str, Any]) -> dict[str, Any]:
        device = self._device or next(self._model.parameters()).device
        given = {name: torch.tensor(v) if isinstance(v, np.ndarray) else v for name, v in given.items()}
        given = to_device(given, device, lambda tensor: tensor.to(device))
        strangers = [name for name in given if name not in self._binding.names]
        capture = Capture(self._outputs, stop=True, given={name: given[name] for name in strangers})
        outer = vars(active).copy()
        vars(active).update(vars(Active()), context=self._context(device), capture=capture)
        try:
            with modes.evaluating(self._model), torch.no_grad(), modes.autocast(self._precision, device):
                self._run(given, device)
        except Finished:
            self._check_inputs(strangers, capture)
            return {name: map_tensors(self._independent, capture.found[name]) for name in self._outputs}
        except TurretError:
            self._check_inputs(strangers, capture)
            raise
        finally:
            vars(active).update(outer)
        self._check_inputs(strangers, capture)
        raise capture.unknown()

    def _run(self, given: dict[str, Any], device: torch.device) -> None:
        args, kwargs = self._binding.bind(given, partial=True)
        call = _Call(self._model)
        # Buffers are always copies: a write to one would reach this worker alone.
        copies = {name: tensor.to(device, copy=True) for name, tensor in call.named_buffers()}
        copies |= {name: tensor.to(device) for name, tensor in call.named_parameters() if tensor.device != device}
        torch.func.functional_call(call, copies, (lambda model: self._binding.function(model, *args, **kwargs),))

    def _independent(self, tensor: torch.Tensor) -> torch.Tensor:
        weights = chain(self._model.parameters(), self._model.buffers())
        shares = torch_internals.is_view(tensor) or any(tensor is weight for weight in weights)
        shares = shares or (tensor.layout == torch.strided and torch_internals.has_other_users(tensor))
        return tensor.detach().clone() if shares else tensor.detach()

    def _check_inputs(self, strangers: list[str], capture: Capture) -> None:
        unknown = [name for name in strangers if name not in capture.seen]
        if unknown and not self._binding.any_name:
            raise TurretError(
                f"The predictor's input {listed(unknown)} is neither a parameter of the tower "
                f"({listed(self._binding.names, 40)}) nor a name that it exposed "
                f"({listed(capture.seen, 40) or 'none so far'}). To replace an exposed tensor, also give the "
                "inputs that the tower uses before it."
            )
