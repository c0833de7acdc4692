"""The chief as parameter server: it deals out towers, and applies each gradient as it arrives."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from turret.cluster.group import WorkerGroup
from turret.data.feed import Feed
from turret.data.source import Part
from turret.errors import NonFiniteError, TowerError
from turret.gradients.average import average_gradients
from turret.gradients.summation import Gradients, merge_kinds, scale
from turret.state import hyper
from turret.state.changes import buffers_of
from turret.state.job import NOTHING, CaptureRequest, Job
from turret.state.loss_scale import LossScale
from turret.step.accumulation import Captured
from turret.step.executor import Command, DataEndedError
from turret.step.metrics import reduce_rows
from turret.step.transforming import by_name
from turret.step.update import Outcome, finish, has_nonfinite_loss, nonfinite_error
from turret.strategies.base import Agreed
from turret.strategies.choice import Async
from turret.strategies.local import LocalReducer
from turret.strategies.plan import Plan


class Ticket(NamedTuple):
    """One tower of one step."""

    step: int
    epoch: int
    part: Part
    wants: CaptureRequest
    loss_scale: float = 1.0
    weights: Any = None


class Result(NamedTuple):
    gradients: Any
    buffers: dict[str, torch.Tensor | None]
    rows: list[Any]
    nonfinite: tuple[int, str] | None
    large: bool
    looks: Captured | None
    failure: TowerError | None
    signal: int = 0


@dataclass
class _Step:
    """A step whose towers are not all in."""

    size: int
    waiting: int
    rows: list[Any] = field(default_factory=list)
    looks: Captured = field(default_factory=Captured)
    gradients: list[tuple[dict[str, torch.Tensor], float]] = field(default_factory=list)
    staleness: int = 0
    skipped: int = 0


class Server:
    """It steps a master copy of the weights, so that the chief can run towers on the model meanwhile."""

    def __init__(self, job: Job, plan: Plan, group: WorkerGroup, feed: Feed, scaling: LossScale) -> None:
        assert isinstance(job.strategy, Async)
        self.unreached = set(range(len(plan.names)))
        self._job = job
        self._group = group
        self._feed = feed
        self._scaling = scaling
        self._bound = job.strategy.max_staleness
        self._parameters = plan.parameters
        self._plan = replace(plan, parameters=[nn.Parameter(p.detach().clone()) for p in plan.parameters])
        with self._on_masters():
            self._reducer = LocalReducer(WorkerGroup(group.device), self._plan)
        self._turn = threading.Condition()
        self._version = 0  # updates applied

    @contextmanager
    def _on_masters(self) -> Iterator[None]:
        def swap(old: Sequence[torch.Tensor], new: Sequence[torch.Tensor]) -> None:
            optimizer, twins = self._plan.optimizer, dict(zip(old, new, strict=True))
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
    def serving(self, step: int, wants: CaptureRequest, command: Command) -> Iterator[None]:
        """Serve from `step` until the chief pauses. Every step that is begun is finished."""
        self._command, self._wants, self._next, self._paused = command, wants, step, False
        self._queue: deque[Ticket] = deque()
        self._steps: dict[int, _Step] = {}
        self._out: dict[int, tuple[Ticket, int]] = {}  # by worker: its ticket, and the version that it read
        self._error: Exception | None = None
        self._broken: BaseException | None = None
        self._buffers = {name: None if b is None else b.clone() for name, b in buffers_of(self._job.model).items()}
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
        if self._error:
            raise self._group.together(self._error)
        if self._feed.dry:
            raise self._group.together(DataEndedError(""))

    def break_off(self, error: BaseException) -> None:
        """A link has broken: deal out nothing more."""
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
                if not self._queue and (self._paused or self._error):
                    break
                # The oldest ticket out must still be within the bound if all the others overtake it.
                oldest = min((version for _, version in self._out.values()), default=self._version)
                if self._queue and self._version - oldest + len(self._out) <= self._bound:
                    ticket = self._queue.popleft()._replace(loss_scale=self._scaling.scale)
                    self._out[worker] = ticket, self._version
                    return ticket._replace(weights=self.take_weights(receive))
                self._turn.wait()
            return None

    def _stock(self) -> None:
        """Queue all the towers that the bound lets others run while the chief runs one.

        Only the chief's own thread loads data, since seeding the loading would disturb its tower's draws.
        """
        while len(self._queue) <= self._bound and not (self._paused or self._error):
            self._guarded(self._open_step)
            self._turn.notify_all()

    def _guarded(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """After an error no step is begun, but those in hand are finished, so that the run can go on later."""
        try:
            return action(*arguments)
        except Exception as error:
            self._error = self._error or error
            return None

    def _open_step(self) -> None:
        feed, step = self._feed, self._next
        epoch = self._job.epoch_of(step, feed.passes)
        batch = feed.next_batch() if feed.source.foreseeable else feed.peek()
        if batch is None:
            self._paused = True
            return
        self._paused = self._command.pause(step, batch.last)
        self._queue.extend(Ticket(step, epoch, part, self._wants) for part in batch.parts)
        self._steps[step] = _Step(batch.size, len(batch.parts))
        self._next, self._wants = step + 1, NOTHING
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
                step.skipped += not self._guarded(self._apply, ticket, version, result)
                step.rows += result.rows
                step.looks.include(result.looks or Captured())
                step.waiting -= 1
                self._close_steps()

    def _overflowed(self, ticket: Ticket, result: Result) -> bool:
        """Whether the tower is to be run again with a lower loss scale."""
        if self._job.precision != "fp16" or not result.nonfinite or result.failure or has_nonfinite_loss(result.rows):
            return False
        if ticket.loss_scale > self._scaling.scale or self._scaling.lower():
            return True
        self._scaling.scale = LossScale.initial("fp16").scale
        return False

    def _apply(self, ticket: Ticket, version: int, result: Result) -> bool:
        step = self._steps[ticket.step]
        try:
            if error := result.failure or nonfinite_error(
                self._job.primary, ticket.step, result.rows, result.nonfinite
            ):
                raise error
            if result.rows[0][1]:
                step.staleness = max(step.staleness, self._version - version)
                self._update(ticket, step, result)
        except NonFiniteError:
            if self._job.nonfinite == "raise":
                raise
            return False
        return True

    def _update(self, ticket: Ticket, step: _Step, result: Result) -> None:
        gradients = merge_kinds(result.gradients)
        self.unreached.difference_update(gradients)
        scale(gradients.values(), 1 / ticket.loss_scale)
        if ticket.wants.gradients:
            step.gradients.append((by_name(self._plan, gradients, copy=True), result.rows[0][1]))
        gradients = finish(self._job.primary, self._plan, ticket.step, result.large, gradients)
        scale(gradients.values(), ticket.part.size / step.size)
        self._reducer.step(gradients, Agreed((), [], {}, 1.0, None))
        self._buffers = result.buffers
        self._version += 1
        if self._job.precision == "fp16":
            self._scaling.succeed()

    def _close_steps(self) -> None:
        """Record the finished steps, in order."""
        while self._steps and not self._steps[number := min(self._steps)].waiting:
            step, task = self._steps.pop(number), self._job.primary
            metrics = {"loss": math.nan} | (self._guarded(reduce_rows, sorted(step.rows)) or {})
            metrics |= {"lr": hyper.learning_rate(task.optimizer), "staleness": float(step.staleness)}
            metrics |= {"skipped": float(step.skipped)} if step.skipped else {}
            gradients = average_gradients(*zip(*step.gradients, strict=True)) if step.gradients else None
            self._guarded(self._command.advance, task)
            self._guarded(
                self._command.record, number, Outcome(metrics, step.size, looks=step.looks, gradients=gradients)
            )
