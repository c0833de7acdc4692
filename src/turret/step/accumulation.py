"""One worker's sum of weight · gradient over its towers.

Backward starts from 1, times any loss scale, so hooks and custom functions see what they would in a plain loop.
Each gradient is then moved out of `.grad`, into memory that nothing else can see, and weighted there.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from turret import torch_internals
from turret.errors import TurretError
from turret.gradients.finite import SAFE, first_nonfinite, magnitude
from turret.gradients.half import recast, sum_dtype
from turret.gradients.summation import Gradients, Number, Partials, add_gradients, add_pieces, scale
from turret.gradients.transforms import Transform
from turret.step.captured import Captured, toward_host
from turret.step.metrics import TowerMetrics, is_large
from turret.step.transform_logs import TransformLogs
from turret.step.transforming import by_name, copies, transform
from turret.strategies.base import Collect
from turret.strategies.plan import Plan
from turret.tower.gathering import Gatherer
from turret.tower.results import Log, scalar

_LARGE = 1 << 18  # bytes. Such a gradient is added as it arrives, so that no second full gradient is ever held.
_CALLED_BACKWARD = "It called backward() itself. Return the loss instead; for other gradients, use torch.autograd.grad."


class Sums(NamedTuple):
    dense: list[Gradients]  # one for each of this worker's spans of the summation tree
    pieces: list[tuple[int, torch.Tensor]]  # each tower's gradients that are sparse, or may be, by parameter index
    handed: dict[int, bool]  # the gradients already given to the strategy: whether each was found non-finite

    def reached(self) -> list[tuple[int, ...]]:
        found = list(map(tuple, self.dense))
        return [*found, tuple(self.handed)] if self.handed else found

    def nonfinite(self, tower_metrics: list[TowerMetrics]) -> tuple[int, int] | None:
        """Return the first tower and parameter index with a non-finite gradient. The metrics must hold floats."""
        if not is_large(tower_metrics):
            return None
        here = first_nonfinite([*(item for each in self.dense for item in each.items()), *self.pieces])
        indices = [index for index, bad in self.handed.items() if bad] + ([] if here is None else [here])
        tower = next((row.tower for row in tower_metrics if not math.isfinite(row.magnitude)), tower_metrics[-1].tower)
        return (tower, min(indices)) if indices else None


@dataclass(slots=True)
class Pass:
    """One tower's backward pass."""

    tower: int
    share: Number  # what its gradient is multiplied by
    whole: bool  # whether its complete gradient is needed at once
    held: Gradients = field(default_factory=dict)  # out of `.grad`, and not yet added
    reached: set[int] = field(default_factory=set)
    size: Number = 0.0  # the `magnitude` of what has been added
    weight: Number = 1.0
    logs: list[Log] = field(default_factory=list)  # the tower's, and then its transforms'


class Accumulator:
    """Sums one worker's weighted gradients. Call `begin`, then `backward` for each tower, then `finish`."""

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        towers: range,
        transforms: Sequence[Transform],
        undo: ExitStack | None = None,
    ) -> None:
        """`towers` are this worker's. Until `undo` is closed, hooks take gradients as they arrive."""
        self._plan = plan
        self._towers = towers
        self._transforms = transforms
        self._on_gpu = any(parameter.is_cuda for parameter in plan.parameters)
        self._every = range(len(plan.parameters))
        # The dtypes of the parameters whose sum is kept in float32. Under `exact`, sums are pairwise, and need not be.
        dtypes = {index: plan.parameters[index].dtype for index in plan.dense if not plan.exact}
        self._narrow = {index: dtype for index, dtype in dtypes.items() if sum_dtype(dtype, len(towers)) != dtype}
        self._wide = dict.fromkeys(self._narrow, torch.float32)
        trained = set(plan.names)
        self._others = [p for name, p in model.named_parameters() if p.requires_grad and name not in trained]
        self._arriving: Pass | None = None  # the current one, if its gradients are added as they arrive
        for index, parameter in enumerate(plan.parameters):
            if undo and len(towers) > 1 and parameter.nbytes >= _LARGE:
                undo.callback(parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index)).remove)

    def begin(self, reference: float | None, loss_scale: float, synchronous: bool, captured: Captured | None) -> None:
        """The sums will be of weight / `reference` · `loss_scale` · gradient; with no reference, each weight is 1.

        If `synchronous`, the host reads the size of each tower's gradient.
        """
        self._reference, self._loss_scale, self._synchronous = reference, loss_scale, synchronous
        self._captured = captured if captured and captured.request.tower_gradients else None
        self._sum: Gradients = {}
        self._partials = Partials() if self._plan.exact else None
        self._pieces: dict[int, list[tuple[int, torch.Tensor]]] = {}  # by tower
        self._handed: dict[int, bool] = {}

    def backward(
        self,
        tower: int,
        loss: torch.Tensor,
        weight: Number,
        logs: list[Log],
        gatherers: Mapping[int, Gatherer],
        overlap: Callable[[Collect], None] | None = None,
    ) -> TowerMetrics:
        """Add `weight` times the gradient of one tower's loss, and return that tower's metrics.

        `gatherers` has the towers that have called `gather`. `overlap` is told how to collect the sums as they form.
        """
        value, gatherer = scalar("The loss", loss), gatherers.get(tower)
        for parameter in self._plan.parameters:
            if parameter.grad is not None:
                raise TurretError(_CALLED_BACKWARD)
        share = weight / self._reference if self._reference else 1.0
        own = Pass(tower, share, whole=bool(self._transforms or self._captured), weight=weight, logs=logs)
        seed: Number = self._loss_scale
        if gatherer:  # its backward pass carries other towers' losses too, so the weight has to go in first
            seed, own.share = seed * share, 1.0
            own.whole |= self._plan.exact and _is_reentrant((loss,))  # a gradient may then come in several parts
            gatherer.before_meeting = partial(self._drain, own)
        in_turn = self._begin_pass(own, gatherer is None)
        if in_turn and overlap:
            overlap(partial(self._collect, own))
        try:
            counts = loss.requires_grad and (isinstance(weight, torch.Tensor) or weight > 0)
            self._run_backward(loss if counts else None, seed, gatherer)
        finally:
            self._end_pass(own)
        if in_turn:  # checking the sum once covers all that has been added to it
            self._add(own, self._take(own, self._every))
            pieces = [piece for each in self._pieces.values() for _, piece in each] if self._pieces else ()
            own.size += self._magnitude([*self._sum.values(), *pieces])
        else:
            self._hold(own, self._take(own, self._every))
            self._add_held(own, weight if gatherer else None)
        return TowerMetrics(own.tower, weight, value, own.size, len(own.reached), logs)

    def backward_only(self, loss: torch.Tensor, weight: Number, gatherer: Gatherer | None) -> None:
        """Run the same backward pass as `backward`, but leave the gradients in `.grad`."""
        share = weight / self._reference if self._reference and gatherer else 1.0
        self._run_backward(loss if loss.requires_grad and weight > 0 else None, self._loss_scale * share, gatherer)

    def finish(self) -> Sums:
        dense = self._partials.finish(self._towers) if self._partials else [self._narrowed(self._sum)]
        pieces = [piece for tower in sorted(self._pieces) for piece in self._pieces[tower]] if self._pieces else []
        sums = Sums(dense, pieces, self._handed)
        del self._sum, self._pieces
        return sums

    def _begin_pass(self, own: Pass, alone: bool) -> bool:
        """Start a tower's backward pass, and return whether its gradients go straight into the sum."""
        self._arriving = own if alone and not (own.whole or self._plan.exact) else None
        return self._arriving is own

    def _end_pass(self, own: Pass) -> None:
        self._arriving = None

    def _run_backward(self, loss: torch.Tensor | None, seed: Number, gatherer: Gatherer | None) -> None:
        if loss is not None and loss.dtype is torch.float16:
            loss = loss.float()  # a GPU refuses to fill float16 with a seed above 65504; the cast back gives inf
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
            self._add(self._arriving, self._take(self._arriving, [index]))

    def _collect(self, own: Pass, indices: list[int]) -> Gradients:
        self._add(own, self._take(own, indices))
        gradients = {index: self._sum.pop(index) for index in indices if index in self._sum}
        own.size += (size := self._magnitude(gradients.values()))
        self._note_handed(gradients, size)
        return self._narrowed(gradients)

    def _narrowed(self, sums: Gradients) -> Gradients:
        """Cast the sums that were kept in float32 back to their parameters' dtypes."""
        return dict(item for chunk in recast(sums, self._narrow) for item in chunk.items()) if self._narrow else sums

    def _note_handed(self, gradients: Gradients, size: Number) -> None:
        bad = first_nonfinite(gradients.items()) if self._synchronous and not size < SAFE else None
        self._handed.update({index: index == bad or self._handed.get(index, False) for index in gradients})

    def _drain(self, own: Pass) -> None:
        """Empty `.grad` before other towers run, since each tower would otherwise keep a full gradient."""
        gradients = self._take(own, self._every)
        self._hold(own, gradients) if own.whole else self._measure_and_add(own, gradients)

    def _take(self, own: Pass, indices: Iterable[int]) -> Gradients:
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
        own.reached.update(gradients)
        return gradients

    def _hold(self, own: Pass, gradients: Gradients) -> None:
        for index, gradient in gradients.items():
            earlier = own.held.get(index)
            own.held[index] = gradient if earlier is None else add_pieces([(0, earlier), (0, gradient)])[0]

    def _add_held(self, own: Pass, weighted_by: Number | None) -> None:
        """Add the rest of a tower's gradient, which may first be transformed or shown."""
        gradients, own.held = own.held, {}
        if self._transforms and gradients:
            # A transform could hide an overflow, as clipping would. On the device, the size remembers it.
            own.size = own.size + (size := self._magnitude(gradients.values()))
            if not (self._synchronous and _overflowed(size, gradients)):
                scale(gradients.values(), 1 / self._loss_scale)
                heard = TransformLogs(own.weight)
                gradients = transform(self._plan, self._transforms, copies(gradients, self._transforms), heard)
                own.logs += heard.users
                scale(gradients.values(), self._loss_scale)
        if self._captured:
            shown = {index: g.coalesce().clone() if g.is_sparse else g.clone() for index, g in gradients.items()}
            seed = float(weighted_by) / self._reference if weighted_by is not None and self._reference else 1.0
            scale(shown.values(), 1 / ((seed or 1.0) * self._loss_scale))
            on_host = {index: toward_host(gradient) for index, gradient in shown.items()}
            self._captured.tower_gradients[own.tower] = by_name(self._plan, on_host)
        self._add_rest(own, gradients)
        own.size = own.size * (own.share.clamp(min=1) if isinstance(own.share, torch.Tensor) else max(own.share, 1.0))

    def _add_rest(self, own: Pass, gradients: Gradients) -> None:
        self._measure_and_add(own, gradients)
        if self._partials:
            self._partials.close(own.tower)

    def _measure_and_add(self, own: Pass, gradients: Gradients) -> None:
        own.size += self._magnitude(gradients.values())
        self._add(own, gradients)

    def _add(self, own: Pass, gradients: Gradients) -> None:
        for chunk in recast(gradients, self._wide) if self._wide else [gradients]:
            if self._sum and isinstance(own.share, float) and 1 != own.share < SAFE:
                self._add_scaled(chunk, own.share)
            self._weigh(own, chunk)
            if self._partials:
                self._partials.add((own.tower, 1), chunk)
            else:
                self._sum = add_gradients(self._sum, chunk) if self._sum else chunk

    def _add_scaled(self, gradients: Gradients, share: float) -> None:
        """Take out the gradients that have a sum already, and scale and add them in one pass over memory.

        The kernel casts `share` to the gradient's dtype, so those in half precision are left out.
        """
        wide = (
            index for index, g in gradients.items() if g.dtype in (torch.float32, torch.float64) and not g.is_sparse
        )
        if both := [index for index in wide if index in self._sum]:
            sums, terms = [self._sum[index] for index in both], [gradients.pop(index) for index in both]
            torch_internals.foreach_add_(sums, terms, alpha=share)

    def _weigh(self, own: Pass, gradients: Gradients) -> None:
        """Scale the gradients by the tower's share, and set aside those that are or may be sparse."""
        scale(gradients.values(), own.share)
        for index in [i for i, gradient in gradients.items() if gradient.is_sparse or i in self._plan.sparse]:
            self._pieces.setdefault(own.tower, []).append((index, gradients.pop(index)))

    def _magnitude(self, gradients: Iterable[torch.Tensor]) -> Number:
        size = magnitude(gradients, self._on_gpu)
        return float(size) if self._synchronous else size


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
                ("_Joined", "_CastWeight", "CompiledFunction")
            ):
                return True  # any custom function may run a backward pass of its own
            pending += [following for following, _ in node.next_functions]
    return False
