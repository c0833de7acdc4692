"""A worker's training loop: steps, each a sequence of updates, until the chief says to pause."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from turret.cluster.group import WorkerGroup
from turret.data.feed import Feed
from turret.errors import TurretError
from turret.state import hyper
from turret.state.buffers import Buffers
from turret.state.job import NOTHING, CaptureRequest, Job, Task
from turret.state.loss_scale import LossScale
from turret.step.metrics import mean_of_repeats
from turret.step.update import CalledOffError, Outcome, Update
from turret.strategies.base import Strategy
from turret.strategies.choice import deploy


class DataEndedError(TurretError):
    """An objective's data has run dry."""


@dataclass
class Command:
    """What only the chief has: its say in the loop, and the schedulers."""

    pause: Callable[[int, bool], bool]  # after this step? The second argument says that it ends a pass.
    record: Callable[[int, Outcome], None]
    schedulers: dict[str, Any] = field(default_factory=dict)

    def advance(self, task: Task) -> None:
        """Step an objective's scheduler."""
        scheduler = self.schedulers.get(task.name)
        if scheduler is not None:
            task.optimizer._opt_called = True  # type: ignore[attr-defined]  # or torch warns, when Turret fuses
            scheduler.step()


class Training:
    """What the synchronous and the asynchronous loop have in common."""

    def __init__(self, job: Job, group: WorkerGroup, feeds: dict[str, Feed], scalings: dict[str, LossScale]) -> None:
        self.job = job
        self.group = group
        self.feeds = feeds
        self.scalings = scalings
        self.buffers = Buffers(job.model)
        self.weights_shared = False

    def train(self, step: int, wants: CaptureRequest, command: Command | None) -> None:
        """Run `step` and those after it, until the chief pauses. `wants` is for the first. Collective."""
        raise NotImplementedError

    def peek(self) -> bool:
        """Whether the primary's pass has another batch. Collective."""
        return self.feeds[""].peek() is not None

    def unreached(self) -> set[str]:
        """The trained parameters that have had no gradient since this object was made."""
        raise NotImplementedError

    def foreign_state(self) -> dict[str, dict[str, Any]]:
        """By objective and parameter, the optimizer state that this worker holds and the chief does not."""
        return {}

    def clear_gradients(self) -> None:
        """Drop whatever the user's code left in `.grad`, which autograd would add to."""
        for parameter in self.job.model.parameters():
            parameter.grad = None


class Synchronous(Training):
    def __init__(
        self, job: Job, group: WorkerGroup, feeds: dict[str, Feed], scalings: dict[str, LossScale], undo: ExitStack
    ) -> None:
        assert isinstance(job.strategy, Strategy)
        super().__init__(job, group, feeds, scalings)
        reducers = deploy(job.strategy, group, job.model, [job.plan(task, group.size) for task in job.tasks], undo)
        self.weights_shared = reducers[0].shares_weights
        self._updates = [
            Update(job, task, group, reducer, self.buffers, scalings[task.name])
            for task, reducer in zip(job.tasks, reducers, strict=True)
        ]
        for task in job.tasks:
            feeds[task.name].attach(job.place(group, task.name))
        self._fault: Exception | None = None

    def train(self, step: int, wants: CaptureRequest, command: Command | None) -> None:
        self.clear_gradients()
        self.buffers.settle()
        self.group.clock.mark("callbacks")
        self._fault = None
        try:
            with torch.enable_grad():
                while not self._step(step, wants, command):
                    step, wants = step + 1, NOTHING
        except CalledOffError:
            if self._fault is None:
                raise
        self.group.catch_up()
        if self._fault:
            raise self.group.together(self._fault)

    def _step(self, step: int, wants: CaptureRequest, command: Command | None) -> bool:
        *secondary, primary = self._updates
        epoch = self.job.epoch_of(step, self.feeds[""].passes)
        earlier: list[Outcome] = []
        metrics: dict[str, float] = {}
        for update in secondary:
            if step % update.task.every == 0:
                repeats = [self._update(update, step, epoch, n, wants, command) for n in range(update.task.repeat)]
                metrics |= mean_of_repeats(update.task.name, [outcome.metrics for outcome in repeats])
                earlier += repeats
        outcome = self._update(primary, step, epoch, 0, wants, command)
        if command:
            outcome.metrics |= metrics
            if wants is not NOTHING:
                _include_looks(outcome, earlier)
            self._guarded(command.record, step, outcome)
        return outcome.pause

    def _update(
        self, update: Update, step: int, epoch: int, repeat: int, wants: CaptureRequest, command: Command | None
    ) -> Outcome:
        task, feed = update.task, self.feeds[update.task.name]
        if task.source.runs_user_code:  # which may read the weights
            self.group.catch_up()
        batch = feed.next_batch()
        if batch is None:
            self.group.catch_up()
            raise self.group.together(DataEndedError(f" of `{task.name}`" if task.name else ""))

        def orders() -> Any:
            assert command is not None
            # The end of a stream shows only when the chief reads it, which it does between steps.
            pause = not task.name and (not task.source.foreseeable or self._guarded(command.pause, step, batch.last))
            scheduled = task.name in command.schedulers
            values = [hyper.of_group(group) for group in task.optimizer.param_groups] if scheduled else []
            return None if self._fault else (bool(pause), values)

        outcome = update.run(batch, step, epoch, repeat, wants, orders)
        feed.advance()
        if command and command.schedulers:
            self._guarded(command.advance, task)
        return outcome

    def _guarded(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """The others are running ahead, so an error on the chief waits until it can tell them to stop."""
        try:
            return action(*arguments)
        except Exception as error:
            self._fault = self._fault or error
            return None

    def unreached(self) -> set[str]:
        plans = [(update.reducer.plan.names, update.unreached) for update in self._updates]
        reached = {name for names, missed in plans for index, name in enumerate(names) if index not in missed}
        return {name for names, _ in plans for name in names} - reached

    def foreign_state(self) -> dict[str, dict[str, Any]]:
        return {
            update.task.name: {
                update.reducer.plan.names[i]: state for i, state in update.reducer.foreign_state().items()
            }
            for update in self._updates
        }


def _include_looks(outcome: Outcome, earlier: list[Outcome]) -> None:
    """Add what callbacks wanted from the secondary objectives. A later update's wins a clash of names."""
    for other in reversed(earlier):
        if other.looks and outcome.looks:
            other.looks.include(outcome.looks)
            outcome.looks = other.looks
        if other.gradients:
            outcome.gradients = other.gradients | (outcome.gradients or {})
