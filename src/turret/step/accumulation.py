"""One worker's sum of weight · gradient over its towers.

Backward starts from 1, times any loss scale, so hooks and custom functions see what they would in a plain loop.
Each gradient is then moved out of `.grad`, into memory that nothing else can see, and weighted there.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import nn

from turret import torch_internals
from turret.errors import TurretError
from turret.gradients.finite import SAFE, first_nonfinite, magnitude
from turret.gradients.summation import Gradients, Number, Tree, add_gradients, scale
from turret.gradients.transforms import Transform
from turret.step.captured import Captured, toward_host
from turret.step.metrics import Row, is_large
from turret.step.transforming import by_name, copies, transform
from turret.strategies.plan import Plan
from turret.tower.gathering import Gatherer
from turret.tower.results import Output, checked, scalar

_LARGE = 1 << 18  # bytes. Such a gradient is added as it arrives, so that no second whole gradient is ever held.


class Sums(NamedTuple):
    dense: list[Gradients]  # one for each of this worker's spans of the summation tree
    pieces: list[tuple[int, torch.Tensor]]  # each tower's gradients that are sparse, or may be, by parameter index

    def nonfinite(self, rows: list[Row]) -> tuple[int, int] | None:
        """The first tower, and the first parameter's index, with a gradient that is not finite. Rows hold floats."""
        if not is_large(rows):
            return None
        index = first_nonfinite([*(item for each in self.dense for item in each.items()), *self.pieces])
        tower = next((row.tower for row in rows if not math.isfinite(row.magnitude)), rows[-1].tower)
        return None if index is None else (tower, index)


class Accumulator:
    """`begin`, then `backward` for each tower in order, then `finish`."""

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        towers: range,
        transforms: Sequence[Transform],
        undo: ExitStack | None = None,
    ) -> None:
        """`towers` are this worker's. Until `undo`, hooks take gradients as they arrive."""
        self._plan = plan
        self._towers = towers
        self._transforms = transforms
        self._on_gpu = any(parameter.is_cuda for parameter in plan.parameters)
        self._every = range(len(plan.parameters))
        trained = set(plan.names)
        self._others = [p for name, p in model.named_parameters() if p.requires_grad and name not in trained]
        self._arriving: Number | None = (
            None  # during a backward pass whose gradients are added as they arrive: its share
        )
        for index, parameter in enumerate(plan.parameters):
            if undo and len(towers) > 1 and parameter.nbytes >= _LARGE:
                undo.callback(parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index)).remove)

    def begin(self, reference: float | None, loss_scale: float, careful: bool, captured: Captured | None) -> None:
        """The sums will be of weight / `reference` · `loss_scale` · gradient; with no reference, each weight is 1.

        If `careful`, the host reads each tower's weight and the size of its gradient.
        """
        self._reference, self._loss_scale, self._careful = reference, loss_scale, careful
        self._captured = captured if captured and captured.request.tower_gradients else None
        self._one_by_one = self._plan.exact or bool(self._transforms or self._captured)
        self._sum: Gradients = {}
        self._pieces: list[tuple[int, torch.Tensor]] = []
        if self._plan.exact:
            self._tree, self._next = Tree(add_gradients), self._towers.start

    def backward(
        self,
        output: Output,
        gatherer: Gatherer | None = None,
        overlap: Callable[[Callable[[list[int]], Gradients]], None] | None = None,
    ) -> Row:
        """Add one tower's gradient, and return its numbers. `overlap` is told how to collect the sums as they form."""
        tower = output.part.tower
        loss, weight, logs = checked(output, read_weight=self._careful)
        value = scalar("The loss", loss)
        if any(parameter.grad is not None for parameter in self._plan.parameters):
            raise TurretError(
                "It called backward() itself. Return the loss instead; for other gradients, use torch.autograd.grad."
            )
        share = weight / self._reference if self._reference else 1.0
        seed: Number = self._loss_scale
        if gatherer:  # its backward pass carries other towers' losses too, so the weight has to go in first
            seed, share = seed * share, 1.0
        elif not self._one_by_one:
            self._arriving = share
            if overlap:
                overlap(self._collect)
        self._reached: set[int] = set()
        try:
            counts = loss.requires_grad and (isinstance(weight, torch.Tensor) or weight > 0)
            self._run_backward(loss if counts else None, seed, gatherer)
        finally:
            self._arriving = None
        if self._one_by_one:
            size = self._add_whole(tower, self._take(self._every), share, weight if gatherer else None)
        else:
            self._add(self._take(self._every), share)
            size = self._magnitude(chain(self._sum.values(), map(itemgetter(1), self._pieces)))
        return Row(tower, weight, value, size, len(self._reached), logs)

    def finish(self) -> Sums:
        if self._plan.exact:
            self._file(self._towers.stop)
            sums = Sums(self._tree.values, self._pieces)
            del self._tree
        else:
            sums = Sums([self._sum], self._pieces)
        del self._sum, self._pieces
        return sums

    def _run_backward(self, loss: torch.Tensor | None, seed: Number, gatherer: Gatherer | None) -> None:
        if type(loss) is torch.Tensor and not self._others and not gatherer:
            torch_internals.backward(loss, torch.full_like(loss, seed))  # type: ignore[arg-type]
            return
        roots, inputs = [], []
        if loss is not None:
            roots.append((loss, torch.empty_like(loss).fill_(seed)))
        if gatherer and gatherer.last_token is not None:
            gatherer.chaining = False
            roots.append((gatherer.last_token, torch.empty_like(gatherer.last_token)))
            inputs.append(gatherer.first_token)
        if not roots or not (self._plan.parameters or inputs):
            return
        outputs, seeds = zip(*roots, strict=True)
        if self._others and not _is_reentrant(outputs):
            torch.autograd.backward(outputs, seeds, inputs=self._plan.parameters + inputs)
        else:
            torch.autograd.backward(outputs, seeds)
            for parameter in self._others:
                parameter.grad = None

    def _on_gradient(self, index: int, _parameter: torch.Tensor) -> None:
        if self._arriving is not None and index in self._sum:
            self._add(self._take([index]), self._arriving)

    def _collect(self, indices: list[int]) -> Gradients:
        assert self._arriving is not None
        self._add(self._take(indices), self._arriving)
        return self._sum

    def _take(self, indices: Iterable[int]) -> Gradients:
        """Move gradients out of `.grad`. Autograd may have given the same memory to two parameters, or to the user."""
        gradients, parameters = {}, self._plan.parameters
        for index in indices:
            gradient = parameters[index].grad
            if gradient is not None:
                parameters[index].grad = None
                if gradient.is_sparse:  # on a GPU, coalescing makes the host wait, so it is done once, at the end
                    gradients[index] = (gradient.coalesce() if gradient.is_cpu else gradient).clone()
                else:
                    gradients[index] = gradient if torch_internals.owns_its_memory(gradient) else gradient.clone()
        self._reached.update(gradients)
        return gradients

    def _add(self, gradients: Gradients, share: Number) -> None:
        scale(gradients.values(), share)
        for index in [
            index for index, gradient in gradients.items() if gradient.is_sparse or index in self._plan.sparse
        ]:
            self._pieces.append((index, gradients.pop(index)))
        self._sum = add_gradients(self._sum, gradients) if self._sum else gradients

    def _add_whole(self, tower: int, gradients: Gradients, share: Number, weighted_by: Number | None) -> Number:
        """Add a gradient that is first transformed or shown, or that has its own place in the summation tree."""
        size = self._magnitude(gradients.values())
        # A transform could hide an overflow, as clipping would. On the device, `size` remembers it.
        if self._transforms and gradients and not (self._careful and _overflowed(size, gradients)):
            scale(gradients.values(), 1 / self._loss_scale)
            gradients = transform(self._plan, self._transforms, copies(gradients, self._transforms))
            scale(gradients.values(), self._loss_scale)
            size = size + self._magnitude(gradients.values())
        if self._captured:
            own = {index: g.coalesce().clone() if g.is_sparse else g.clone() for index, g in gradients.items()}
            seed = float(weighted_by) / self._reference if weighted_by is not None and self._reference else 1.0
            scale(own.values(), 1 / ((seed or 1.0) * self._loss_scale))
            self._captured.tower_gradients[tower] = by_name(self._plan, {i: toward_host(g) for i, g in own.items()})
        if self._plan.exact:
            self._file(tower)
        self._add(gradients, share)
        if self._plan.exact:
            self._file(tower + 1)
        return size * max(share, 1.0) if not isinstance(share, torch.Tensor) else size * share.clamp(min=1)

    def _file(self, stop: int) -> None:
        """Put the towers before `stop` into the summation tree. One that had no part is an empty leaf."""
        for tower in range(self._next, stop):
            self._tree.push((tower, 1), self._sum)
            self._sum = {}
        self._next = stop

    def _magnitude(self, gradients: Iterable[torch.Tensor]) -> Number:
        size = magnitude(gradients, self._on_gpu)
        return float(size) if self._careful else size


def _overflowed(size: Number, gradients: Gradients) -> bool:
    return not size < SAFE and first_nonfinite(gradients.items()) is not None


def _is_reentrant(outputs: tuple[torch.Tensor, ...]) -> bool:
    """Whether reentrant checkpointing hides part of the graph, where `backward(inputs=...)` cannot see."""
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if isinstance(node, torch.autograd.function.BackwardCFunction) and not type(node).__name__.startswith(
                ("_Joined", "CompiledFunction")
            ):
                return True  # any custom function may run a backward pass of its own
            pending += [following for following, _ in node.next_functions]
    return False
