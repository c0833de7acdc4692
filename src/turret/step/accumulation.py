"""One worker's half of an update: the weighted sum of its towers' gradients."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import _engine_run_backward

from turret.cluster.group import WorkerGroup
from turret.data.source import Batch, Part
from turret.errors import TurretError, listed
from turret.gradients.finite import SAFE, first_nonfinite, magnitude
from turret.gradients.summation import Gradients, Tree, add_gradients, merge_kinds, scale
from turret.state.buffers import Buffers
from turret.state.job import CaptureRequest, Job, Task
from turret.step.towers import Runner, StepContext, to_host
from turret.step.transforming import by_name, transform
from turret.strategies.plan import Plan, towers_of
from turret.tower.capture import Capture
from turret.tower.compiling import compiled
from turret.tower.results import checked_logs, loss_and_weight, scalar
from turret.trees import map_tensors


@dataclass
class Captured:
    """What callbacks asked to see of some towers."""

    exposed: dict[int, dict[str, Any]] = field(default_factory=dict)
    tower_gradients: dict[int, dict[str, torch.Tensor]] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)  # all that the towers exposed

    def include(self, other: "Captured") -> None:
        for mine, theirs in ((self.exposed, other.exposed), (self.tower_gradients, other.tower_gradients)):
            for tower, named in theirs.items():
                mine.setdefault(tower, {}).update(named)
        self.names |= other.names


class Backprop:
    """After `run`, `sums` holds Σ weight · gradient · loss_scale / reference, and `rows` the towers' numbers."""

    def __init__(self, job: Job, task: Task, plan: Plan, group: WorkerGroup, buffers: Buffers) -> None:
        self.runner = Runner(job, group, task.binding, buffers, plan.parameters)
        self.runner.no_gather = "tower_grad_transforms" if task.tower_grad_transforms else ""
        if job.compile:
            self.runner.function = compiled(task.binding.function)
        self.narrow = job.precision == "fp16" or any(p.dtype is torch.float16 for p in plan.parameters)
        self.runner.copies_inputs = self.narrow  # an overflow means a second run, and a tower may write to them
        self.before_last_backward: Callable[[], None] = lambda: None
        self._transforms = task.tower_grad_transforms
        self._plan = plan
        self._clock = group.clock
        self._buffers = buffers
        self._towers = towers_of(group.index, group.size, job.towers)
        self._on_gpu = group.device.type == "cuda"
        self._names, self._everything = zip(*job.model.named_parameters(), strict=True)
        trained = set(plan.names)
        self._others = [p for name, p in job.model.named_parameters() if p.requires_grad and name not in trained]

    def run(
        self, batch: Batch, moment: StepContext, reference: float | None, loss_scale: float, wants: CaptureRequest
    ) -> None:
        """With no `reference`, each tower that weighs anything counts as 1."""
        self._batch, self._reference, self._loss_scale, self._wants = batch, reference, loss_scale, wants
        self.looks = Captured() if wants.exposed or wants.tower_gradients else None
        self._rows: list[list[Any]] = []  # [tower, weight, loss, logs, magnitude of the gradient]
        self._apart: dict[int, Gradients] = {}
        self._tree, self._next = Tree(add_gradients), self._towers.start
        # Otherwise autograd adds each tower's gradient to `.grad`, which takes the least memory.
        self._one_by_one = self._plan.exact or bool(self._transforms) or wants.tower_gradients

        versions = self._versions()
        self.runner.run(batch.parts, moment, self._tower)
        if versions != self._versions():
            self._blame_write(versions)

        left = self._take()
        if self._plan.exact:
            self._file(self._towers.stop)
            self.sums = self._tree.values
        else:
            self.sums = [left]
            for tower in sorted(self._apart):
                add_gradients(left, self._apart[tower])
        self._apart, self._tree = {}, Tree(add_gradients)
        self._read_rows()

    def _versions(self) -> list[int]:
        """A number per parameter that a write changes, and so does `p.data = ...`."""
        return [parameter._version + parameter.data_ptr() for parameter in self._everything]

    def _tower(self, part: Part) -> None:
        runner, parameters = self.runner, self._plan.parameters
        # The earlier towers' sum is kept out of reach of this one, which may call zero_grad().
        earlier = [(p, p.grad) for p in parameters if p.grad is not None] if self._rows else []
        for parameter, _ in earlier:
            parameter.grad = None
        capture = Capture(self._wants.exposed) if self._wants.exposed else None
        result, logs = runner.forward(part, capture)
        loss, weight = loss_and_weight(result, part.size)
        row = [part.tower, weight, scalar("The loss", loss), checked_logs(logs, weight) if logs else logs, 0.0]
        if part.tower == self._batch.first:
            self._buffers.keep()
        if capture and self.looks:
            self.looks.exposed[part.tower] = map_tensors(torch.Tensor.cpu, capture.found)
            self.looks.names.update(capture.seen)
        if any(parameter.grad is not None for parameter in parameters):
            raise TurretError(
                "It called backward() itself. Return the loss instead; for other gradients, use torch.autograd.grad."
            )
        for parameter, gradient in earlier:
            parameter.grad = gradient
        self._rows.append(row)
        self._clock.mark("forward")

        share = weight / self._reference if self._reference else 1.0
        apart = self._one_by_one or runner.relay.interleaved
        if not apart and part is self._batch.parts[-1]:
            self.before_last_backward()
        seed = self._loss_scale * (1.0 if self._transforms else share)
        self._backward(part.tower, loss if weight and loss.requires_grad else None, seed)
        if apart:
            self._set_apart(row, share)
        else:
            row[4] = magnitude([g for p in self._plan.parameters if (g := p.grad) is not None], self._on_gpu)
        self._clock.mark("backward")

    def _backward(self, tower: int, loss: torch.Tensor | None, seed: float) -> None:
        if type(loss) is torch.Tensor and not self._others and not self.runner.gatherers:
            # The usual case, without the argument checks of torch.autograd.backward, which a tiny model notices.
            _engine_run_backward(
                (loss,), (torch.full_like(loss, seed),), False, False, (), allow_unreachable=True, accumulate_grad=True
            )
            return
        roots, inputs = [], []
        if loss is not None:
            roots.append((loss, torch.full_like(loss, seed)))
        gatherer = self.runner.gatherers.get(tower)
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

    def _take(self) -> Gradients:
        """Move the gradients out of `.grad`."""
        gradients = {}
        for index, parameter in enumerate(self._plan.parameters):
            gradient = parameter.grad
            if gradient is not None:
                parameter.grad = None
                if gradient.is_sparse:
                    gradients[~index] = gradient.coalesce()
                else:
                    gradients[index] = gradient
        return gradients

    def _set_apart(self, row: list[Any], share: float) -> None:
        tower, gradients = row[0], self._take()
        row[4] = magnitude(gradients.values(), self._on_gpu)
        # A transform could hide an overflow, as clipping would. On a GPU, the host waits here.
        if self._transforms and gradients and (row[4] < SAFE or first_nonfinite(gradients) is None):
            scale(gradients.values(), 1 / self._loss_scale)
            changed = transform(self._plan, self._transforms, merge_kinds(gradients))
            gradients = {~index if g.is_sparse else index: g for index, g in changed.items()}
            scale(gradients.values(), share * self._loss_scale)
            row[4] = magnitude(gradients.values(), self._on_gpu)
        if self.looks and self._wants.tower_gradients:
            copies = merge_kinds({key: gradient.to("cpu", copy=True) for key, gradient in gradients.items()})
            scale(copies.values(), 1 / ((share or 1.0) * self._loss_scale))
            self.looks.tower_gradients[tower] = by_name(self._plan, copies)
        self._apart[tower] = gradients
        if self.runner.relay.interleaved:
            return
        if self._plan.exact:
            self._file(tower + 1)
        elif len(self._apart) > 1:
            add_gradients(self._apart[min(self._apart)], self._apart.pop(tower))

    def _file(self, stop: int) -> None:
        """Put the towers before `stop` into the summation tree."""
        for tower in range(self._next, stop):
            self._tree.push((tower, 1), self._apart.pop(tower, {}))
        self._next = stop

    def _read_rows(self) -> None:
        """Set `rows`, `large` (whether summing might overflow) and `nonfinite` (tower and parameter, if any)."""
        rows = sorted(self._rows)
        if self._on_gpu:
            to_host(rows + [entry for row in rows for entry in row[3]])
        self.rows = [tuple(row[:4]) for row in rows]
        self.large = not all(row[4] < SAFE for row in rows)
        self.nonfinite: tuple[int, str] | None = None
        if self.large and (found := [i for sums in self.sums if (i := first_nonfinite(sums)) is not None]):
            tower = next((row[0] for row in rows if not math.isfinite(row[4])), rows[-1][0])
            self.nonfinite = tower, self._plan.names[min(found)]

    def _blame_write(self, versions: list[int]) -> None:
        written = [n for n, new, old in zip(self._names, self._versions(), versions, strict=True) if new != old]
        self.runner.failure = None  # an error from autograd about this write would be less clear
        self.runner.fail(
            self._towers.start,
            f"It wrote to {listed(written)}, but parameters are read-only in a tower. "
            "Change them in a callback or in a hook on the optimizer's step.",
        )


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
