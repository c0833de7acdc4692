"""One update of one objective, as every synchronous strategy makes it."""

import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from turret import seeding
from turret.cluster.group import WorkerGroup
from turret.cluster.transport import serialization, shipping
from turret.data.source import Batch
from turret.errors import NonFiniteError, TowerError, TurretError
from turret.gradients.finite import SAFE, first_nonfinite, magnitude
from turret.gradients.summation import Gradients, add_gradients, scale, tree_sum
from turret.gradients.transforms import BuiltIn, Named
from turret.state import hyper, plain_attributes
from turret.state.buffers import Buffers
from turret.state.job import CaptureRequest, Job, Task
from turret.state.loss_scale import LossScale
from turret.step.accumulation import Backprop, Captured
from turret.step.metrics import Row, reduce_rows
from turret.step.towers import StepContext
from turret.step.transforming import by_name, transform
from turret.strategies.base import Agreed, Reducer
from turret.strategies.hooks import hook_count
from turret.strategies.plan import Plan


class Report(NamedTuple):
    """What a worker tells the others about an update. It travels as a plain tuple."""

    rows: list[Any]
    reached: list[tuple[int, ...]]  # for each of its sums: the dense gradients in it
    loose: list[dict[int, Any]]  # for each of its sums: the sparse gradients, packed
    note: Any  # the strategy's own
    nonfinite: tuple[int, str] | None
    large: bool
    buffers: Any  # from the worker that ran the first tower
    looks: bytes | None
    mark: int
    signal: int
    orders: Any  # from the chief


@dataclass
class Outcome:
    """What an update, or a whole step, came to."""

    metrics: dict[str, float]
    examples: int
    pause: bool = False
    looks: Captured | None = None
    gradients: Named | None = None


class CalledOffError(TurretError):
    """The chief has met an error between updates, and the others are to stop."""


def has_nonfinite_loss(rows: list[Row]) -> Row | None:
    """The first tower that counts and whose loss is not finite."""
    for row in rows:
        if row[1] and not math.isfinite(row[2]):
            return row
    return None


def nonfinite_error(task: Task, step: int, rows: list[Row], found: tuple[int, str] | None) -> NonFiniteError | None:
    """The error for the first tower whose loss, or else whose gradient, is not finite."""
    bad = has_nonfinite_loss(rows)
    if bad is None and found is None:
        return None
    tower, parameter = found or (0, None)
    problem = f"The gradient of `{parameter}` is not finite"
    if bad is not None:
        tower, problem = (
            bad[0],
            f"The loss is {bad[2]}" + (f", and the gradient of `{parameter}` is not finite," if found else ""),
        )
    return _nonfinite(f"{problem} on tower {tower}", task, step, tower, parameter)


def _nonfinite(problem: str, task: Task, step: int, tower: int | None, parameter: str | None) -> NonFiniteError:
    return NonFiniteError(
        f"{problem} at step {step} of `{task.name or task.binding.name}`. The model is as the last good update "
        'left it. Check the data and the learning rate, or pass nonfinite="skip" to drop such updates.',
        step=step,
        tower=tower,
        parameter=parameter,
    )


def finish(task: Task, plan: Plan, step: int, large: bool, gradients: Gradients) -> Gradients:
    """Transform the averaged gradient, and check it wherever it may have stopped being finite."""
    if task.grad_transforms:
        gradients = transform(plan, task.grad_transforms, gradients)
    if large or not all(isinstance(function, BuiltIn) for function in task.grad_transforms):
        on_gpu = not plan.parameters[0].is_cpu if plan.parameters else False
        index = None if magnitude(gradients.values(), on_gpu) < SAFE else first_nonfinite(gradients)
        if index is not None:
            problem = f"After averaging and transforms, the gradient of `{plan.names[index]}` is not finite"
            raise _nonfinite(problem, task, step, None, plan.names[index])
    return gradients


class Update:
    """Every worker has one per objective, and all reach the same decisions from the same reports."""

    def __init__(
        self, job: Job, task: Task, group: WorkerGroup, reducer: Reducer, buffers: Buffers, scaling: LossScale
    ) -> None:
        self.task = task
        self.reducer = reducer
        self.scaling = scaling
        self.unreached = set(range(len(reducer.plan.names)))
        self._job = job
        self._group = group
        self._plan = reducer.plan
        self._buffers = buffers
        self._backprop = Backprop(job, task, reducer.plan, group, buffers)
        self._backprop.before_last_backward = reducer.before_last_backward
        self._fp16 = job.precision == "fp16"
        self._narrow = self._backprop.narrow
        self._hooks_on_chief = hook_count(task.optimizer) > 0 and reducer.shares_weights

    def run(
        self, batch: Batch, step: int, epoch: int, repeat: int, wants: CaptureRequest, orders: Callable[[], Any]
    ) -> Outcome:
        """`orders` gives the chief's word: (whether to pause, hyper-parameters), or None to call it off."""
        job, scaling = self._job, self.scaling
        moment = StepContext(step, epoch, seeding.tower_key(job.seed, step, self.task.name, repeat, 0, job.towers))
        scale_before = scaling.scale
        self._buffers.save()
        while True:
            # Each worker sums weight · gradient over its towers, in units of a weight that all know already.
            reference = batch.size * scaling.unit if job.towers > 1 else None
            self._backprop.run(batch, moment, reference, scaling.scale, wants)
            reports = self._exchange(batch, orders)
            rows = [row for report in reports for row in report.rows]
            total = sum(row[1] for row in rows)
            error = nonfinite_error(self.task, step, rows, next((r.nonfinite for r in reports if r.nonfinite), None))
            if not (self._narrow and self._try_again(rows, total / batch.size if reference and total else 0, error)):
                break
            self._reject()

        outcome = self._outcome(batch, reports, rows)
        if error or not total:
            scaling.scale = scale_before
            self._reject()
            return self._skip(outcome, error)
        factor = (reference / total if reference else 1.0) / scaling.scale
        key = seeding.base(job.seed, "update", self.task.name, repeat) + 2 * step
        if self._buffers:
            exported = None if self._first_here else next(report.buffers for report in reports if report.buffers)
            self._buffers.commit(exported, self._group.device)
        before = plain_attributes.read(job) if self._hooks_on_chief and self._group.index == 0 else {}
        try:
            self._apply(reports, factor, key, step, outcome if wants.gradients else None)
        except TurretError as failure:
            self._buffers.reset()
            if isinstance(failure, NonFiniteError):
                return self._skip(outcome, failure)
            raise
        if self._buffers:
            self._buffers.settle()
        if self._hooks_on_chief:
            self._repeat_hooks(before)
        if self._fp16:
            scaling.succeed()
        return outcome

    def _exchange(self, batch: Batch, orders: Callable[[], Any]) -> list[Report]:
        backprop, group = self._backprop, self._group
        sums, backprop.sums = backprop.sums, []
        group.catch_up()  # a worker without a part has not yet, and others may still be reading what it last offered
        self._loose = [self._take_loose(gradients) for gradients in sums]
        first_here = bool(batch.parts) and batch.parts[0].tower == batch.first and not backprop.runner.failure
        self._first_here, others = first_here, group.size > 1
        report = (
            backprop.rows,
            [tuple(gradients) for gradients in sums],
            [{key: serialization.pack(g) for key, g in loose.items()} for loose in self._loose] if others else [],
            self.reducer.offer(sums),
            backprop.nonfinite,
            backprop.large,
            self._buffers.export() if first_here and others and self._buffers else None,
            shipping.dumps(backprop.looks) if backprop.looks and group.index else None,
            batch.mark,
            group.signal,
            None if group.index else orders(),
        )
        reports = [Report._make(told) for told in backprop.runner.report(report, self._reject)]
        if reports[0].orders is None:
            self._reject()
            raise group.together(CalledOffError())
        if any(report.mark != batch.mark for report in reports):
            self._reject()
            raise group.together(
                TowerError(
                    "The workers' samplers drew different batches. Have the sampler draw from torch, NumPy or "
                    "`random`, which Turret seeds, or seed its own generator in a `set_epoch` method."
                )
            )
        for group, values in zip(self.task.optimizer.param_groups, reports[0].orders[1], strict=False):
            hyper.assign(group, values)
        return reports

    def _take_loose(self, gradients: Gradients) -> Gradients:
        if not self._plan.loose and min(gradients, default=0) >= 0:
            return {}
        return {key: gradients.pop(key) for key in list(gradients) if key < 0 or key in self._plan.loose}

    def _reject(self) -> None:
        self.reducer.discard()
        self._buffers.reset()

    def _try_again(self, rows: list[Row], weight_per_example: float, error: NonFiniteError | None) -> bool:
        """In float16, a gradient that is out of range is routine, as long as the losses are finite."""
        if weight_per_example and self.scaling.refit(weight_per_example):
            return True
        return self._fp16 and bool(error) and not has_nonfinite_loss(rows) and self.scaling.lower()

    def _outcome(self, batch: Batch, reports: list[Report], rows: list[Row]) -> Outcome:
        group, looks = self._group, self._backprop.looks
        try:
            metrics = reduce_rows(rows)
        except TowerError as error:
            self._reject()
            raise group.together(error) from None
        metrics.setdefault("loss", math.nan)
        metrics["lr"] = hyper.learning_rate(self.task.optimizer)
        for report in reports:
            if report.signal and group.index == 0:
                group.signal = group.signal or report.signal
            if report.looks and looks and group.index == 0:
                looks.include(pickle.loads(report.looks))
        pause = reports[0].orders[0] or any(report.signal for report in reports)
        return Outcome(metrics, batch.size, pause, looks)

    def _skip(self, outcome: Outcome, error: NonFiniteError | None) -> Outcome:
        if error and self._job.nonfinite == "raise":
            raise self._group.together(error)
        outcome.metrics["skipped"] = 1.0
        return outcome

    def _apply(self, reports: list[Report], factor: float, key: int, step: int, watcher: Outcome | None) -> None:
        reached = tuple(indices for report in reports for indices in report.reached)
        loose = self._sum_loose(reports)
        scale(loose.values(), factor)
        large = any(report.large for report in reports)
        needed = self.task.grad_transforms or large or watcher
        agreed = Agreed(reached, [report.note for report in reports], loose, factor, key + 1)
        if self.unreached:
            self.unreached.difference_update(*reached, (max(key, ~key) for key in loose))
        self.reducer.update(agreed, partial(self._finish, key, step, large, watcher) if needed else None)

    def _sum_loose(self, reports: list[Report]) -> Gradients:
        sums, self._loose = self._loose, []
        if self._group.size > 1:
            packed = [loose for report in reports for loose in report.loose]
            sums = [
                {key: serialization.unpack(g, self._group.device) for key, g in loose.items()}
                for loose in packed
                if any(packed)
            ]
        return tree_sum(self._plan.all_spans, sums, add_gradients) if any(sums) else {}

    def _finish(self, key: int, step: int, large: bool, watcher: Outcome | None, gradients: Gradients) -> Gradients:
        if watcher and self._group.index == 0:
            watcher.gradients = by_name(self._plan, gradients, copy=True)
        seeding.seed_all(key, self._group.device)
        return finish(self.task, self._plan, step, large, gradients)

    def _repeat_hooks(self, before: controls.PlainAttributes) -> None:
        """Pass on what the optimizer's hooks have done to the chief's buffers and attributes."""
        buffers, group, effects = self._buffers, self._group, None
        if group.index == 0:
            buffers.keep()
            effects = (
                buffers.export(everything=True),
                pickle.dumps(plain_attributes.changed(before, plain_attributes.read(self._job))),
            )
        effects = group.exchange(effects)[0]
        if group.index and effects:
            buffers.commit(effects[0], group.device)
            buffers.settle()
            plain_attributes.write(self._job, pickle.loads(effects[1]))
