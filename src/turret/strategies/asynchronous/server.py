"""The chief as parameter server: it assigns towers to workers, and applies each gradient as it arrives."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from turret.data.source import MicroBatch
from turret.distributed.group import WorkerGroup
from turret.errors import NonFiniteError, TowerError
from turret.gradients.average import average_gradients
from turret.gradients.finite import SAFE
from turret.gradients.summation import Gradients, scale
from turret.state import hyper
from turret.state.loss_scale import LossScale
from turret.state.train_state import PRIMARY
from turret.step.captured import Captured, CaptureRequest
from turret.step.metrics import TowerMetrics, beside, check_reductions, reduce_metrics
from turret.step.objective import DataEndedError
from turret.step.schedulers import Schedulers
from turret.step.stats import first_nonfinite_loss, nonfinite_error
from turret.step.transform_logs import TransformLogs
from turret.step.transforming import by_name, copies, transform_average
from turret.strategies.local import LocalReducer
from turret.strategies.plan import Plan
from turret.strategies.wrappers import within
from turret.worker.executor import ChiefHooks, Executor

_STOCK = 16  # the most towers that are loaded ahead for each worker, however large `max_staleness` is


class Ticket(NamedTuple):
    """One tower of one step."""

    step: int
    epoch: int
    micro_batch: MicroBatch
    request: CaptureRequest | None
    loss_scale: float = 1.0
    weights: Any = None


class Result(NamedTuple):
    gradients: Any
    buffers: dict[str, torch.Tensor | None]
    tower_metrics: list[TowerMetrics]
    nonfinite: tuple[int, int] | None  # tower and parameter
    captured: Captured | None
    failure: TowerError | None
    signal: int = 0


@dataclass
class _Step:
    """A step whose towers are not all in."""

    size: int
    waiting: int
    tower_metrics: list[TowerMetrics] = field(default_factory=list)
    gradients: list[tuple[dict[str, torch.Tensor], float]] = field(default_factory=list)
    transformed: dict[str, list[float]] = field(default_factory=dict)  # what transforms logged, update by update
    staleness: int = 0
    skipped: int = 0


class Server:
    """Steps a master copy of the weights, so that the chief can run towers on the model meanwhile."""

    def __init__(self, executor: Executor, plan: Plan) -> None:
        self._executor = executor
        self._job, self._state, self._group = executor.job, executor.state, executor.group
        self._feed = executor.feeds[PRIMARY]
        self._loss_scale = executor.state.loss_scales[PRIMARY]
        self._bound: int = executor.job.strategy.max_staleness  # type: ignore[attr-defined]
        self._parameters = plan.parameters
        self._plan = replace(plan, parameters=[nn.Parameter(p.detach().clone()) for p in plan.parameters])
        with self._on_masters():
            self._reducer = LocalReducer(WorkerGroup(self._group.device), self._plan)
        self._reducer.reuses_gradients = self._group.size > 1  # they arrive in the links' shared memory
        self._turn = threading.Condition()
        self._version = 0  # updates applied

    @contextmanager
    def _on_masters(self) -> Iterator[None]:
        def swap(old: Sequence[torch.Tensor], new: Sequence[torch.Tensor]) -> None:
            twins = dict(zip(old, new, strict=True))
            for optimizer in (each for outer in self._plan.optimizers for each in within(outer)):
                for group in optimizer.param_groups:
                    group["params"] = [twins.get(parameter, parameter) for parameter in group["params"]]
                for parameter in [parameter for parameter in optimizer.state if parameter in twins]:
                    optimizer.state[twins[parameter]] = optimizer.state.pop(parameter)

        swap(self._parameters, self._plan.parameters)
        try:
            yield
        finally:
            swap(self._plan.parameters, self._parameters)

    @contextmanager
    def serving(self, step: int, captured: Captured | None, chief: ChiefHooks) -> Iterator[None]:
        """Serve from `step` until the chief pauses. Every step that is begun is finished, after an error too."""
        self._chief, self._captured, self._next, self._paused = chief, captured, step, False
        self._schedulers = Schedulers(self._job, self._state, on_chief=True)
        self.edits: tuple[int, list[int]] = step, []  # the last step begun, and the edits that follow it
        self._queue: deque[Ticket] = deque()
        self._steps: dict[int, _Step] = {}
        self._out: dict[int, tuple[Ticket, int]] = {}  # by worker: its ticket, and the version that it read
        self._broken: BaseException | None = None
        self._buffers = self._executor.buffers.changing()
        for master, parameter in zip(self._plan.parameters, self._parameters, strict=True):
            master.detach().copy_(parameter.detach())
        with self._on_masters():
            try:
                yield
            except BaseException as error:
                self.break_off(error)
                raise
        if self._broken:
            raise self._broken

    def break_off(self, error: BaseException) -> None:
        """Note that a link has broken, and hand out no more tickets."""
        with self._turn:
            self._broken = self._broken or error
            self._turn.notify_all()

    def take_weights(self, receive: Callable[[Gradients, Any], Any]) -> Any:
        return receive({index: master.detach() for index, master in enumerate(self._plan.parameters)}, self._buffers)

    def take(self, worker: int, receive: Callable[[Gradients, Any], Any]) -> Ticket | None:
        """The next ticket, with what `receive` made of the weights; None when there are no more."""
        with self._turn:
            while not self._broken:
                if worker == 0:
                    self._stock()
                if not self._queue and (self._paused or self._executor.fault):
                    break
                # The oldest ticket out must still be within the bound if all the others overtake it.
                oldest = min((version for _, version in self._out.values()), default=self._version)
                if self._queue and self._version - oldest + len(self._out) <= self._bound:
                    ticket = self._queue.popleft()._replace(loss_scale=self._loss_scale.scale)
                    self._out[worker] = ticket, self._version
                    return ticket._replace(weights=self.take_weights(receive))
                self._turn.wait()
            return None

    def _stock(self) -> None:
        """Queue the towers that the bound lets others run while the chief runs one.

        Only the chief's own thread loads data, since seeding the loading would disturb its tower's draws.
        """
        enough = min(self._bound, _STOCK * self._group.size)
        while len(self._queue) <= enough and not (self._paused or self._executor.fault):
            self._executor.guarded(self._open_step)
            self._turn.notify_all()

    def _open_step(self) -> None:
        feed, step = self._feed, self._next
        epoch = self._job.epoch_of(step, feed.passes)
        batch = feed.next_batch() if feed.source.foreseeable else feed.peek()
        if batch is None:
            self._paused = True
            if feed.dry:
                raise DataEndedError("")
            return
        pause, edits = self._chief.plan(step, batch.last)
        self._paused, self.edits = pause or bool(edits), (step, edits)
        request = self._captured.request if self._captured else None
        self._queue.extend(Ticket(step, epoch, micro_batch, request) for micro_batch in batch.micro_batches)
        self._steps[step] = _Step(batch.size, len(batch.micro_batches))
        self._next = step + 1
        feed.advance()
        self._close_steps()

    def give(self, worker: int, result: Result) -> None:
        """Apply a worker's gradient. One that cannot be applied counts as skipped."""
        with self._turn:
            ticket, version = self._out.pop(worker)
            self._group.signal = self._group.signal or result.signal
            self._group.beats += 1
            self._turn.notify_all()
            if self._overflowed(ticket, result):
                self._queue.appendleft(ticket)
            elif not self._broken:
                step = self._steps[ticket.step]
                step.skipped += not self._executor.guarded(self._apply, ticket, version, result)
                step.tower_metrics += result.tower_metrics
                if self._captured and result.captured:
                    self._captured.include(result.captured)
                step.waiting -= 1
                self._close_steps()

    def _overflowed(self, ticket: Ticket, result: Result) -> bool:
        """Whether the tower is to be run again with a lower loss scale."""
        if (
            self._job.precision != "fp16"
            or not result.nonfinite
            or result.failure
            or first_nonfinite_loss(result.tower_metrics)
        ):
            return False
        if ticket.loss_scale > self._loss_scale.scale or self._loss_scale.lower():
            return True
        self._loss_scale.scale = LossScale.initial("fp16").scale
        return False

    def _apply(self, ticket: Ticket, version: int, result: Result) -> bool:
        step = self._steps[ticket.step]
        gradient = result.nonfinite and (result.nonfinite[0], self._plan.names[result.nonfinite[1]])
        try:
            if error := result.failure or nonfinite_error(
                self._job.primary.title, ticket.step, result.tower_metrics, gradient
            ):
                raise error
            if result.tower_metrics[0].weight:
                step.staleness = max(step.staleness, self._version - version)
                self._update(ticket, step, result)
        except NonFiniteError:
            if self._job.nonfinite == "raise":
                raise
            return False
        return True

    def _update(self, ticket: Ticket, step: _Step, result: Result) -> None:
        objective, plan, gradients, (row,) = self._job.primary, self._plan, result.gradients, result.tower_metrics
        if self._state.unreached:
            self._state.unreached -= {plan.names[index] for index in gradients}
        scale(gradients.values(), 1 / ticket.loss_scale)
        if ticket.request and ticket.request.gradients:
            step.gradients.append(({name: g.clone() for name, g in by_name(plan, gradients).items()}, row.weight))
        gradients = copies(gradients, objective.grad_transforms)
        logs = TransformLogs()
        gradients = transform_average(objective, plan, ticket.step, gradients, not row.magnitude < SAFE, logs)
        logs.send_to_host({})
        for name, value in logs.metrics().items():
            step.transformed.setdefault(name, []).append(value)
        scale(gradients.values(), ticket.micro_batch.size / step.size)
        self._reducer.step(gradients, None)
        self._buffers = self._buffers | result.buffers
        self._version += 1
        if self._job.precision == "fp16":
            self._loss_scale.succeed()

    def _close_steps(self) -> None:
        """Record the finished steps, in order."""
        guarded = self._executor.guarded
        while self._steps and not self._steps[number := min(self._steps)].waiting:
            step = self._steps.pop(number)
            guarded(check_reductions, step.tower_metrics)
            metrics = beside(reduce_metrics(sorted(step.tower_metrics)), hyper.learning_rates(self._plan.optimizers))
            metrics |= {"staleness": float(step.staleness)}
            beside(metrics, {name: sum(values) / len(values) for name, values in step.transformed.items()})
            metrics |= {"skipped": float(step.skipped)} if step.skipped else {}
            if self._captured and step.gradients:
                self._captured.gradients = average_gradients(*zip(*step.gradients, strict=True))
            guarded(self._schedulers.advance, PRIMARY)
            guarded(self._chief.record, number, metrics, step.size)
