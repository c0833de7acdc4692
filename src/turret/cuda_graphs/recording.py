"""One update, captured without being run, and then replayed for any batch of the same signature."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch

from turret.cuda_graphs import hazards
from turret.cuda_graphs.graph_capture import GraphCapture
from turret.cuda_graphs.guards import Guards
from turret.cuda_graphs.hazards import Hazard
from turret.cuda_graphs.trace import Trace
from turret.cuda_graphs.watch import Watch
from turret.data.source import Batch, MicroBatch
from turret.data.staging import Slots
from turret.errors import TurretError
from turret.gradients.summation import Gradients
from turret.objects.trees import map_tensors, tensors_in
from turret.out_of_memory import let_go
from turret.state import hyper
from turret.step.averaging import Average, average_gradients, transform_gradients
from turret.step.objective import ActiveObjective
from turret.step.reports import exchange_control, exchange_reports
from turret.step.stats import Stats, StepControl
from turret.step.stepping import device_can_skip, step_optimizers
from turret.step.towers import StepContext
from turret.step.update import apply_gradients, forward_and_backward

Control = Callable[[], StepControl | None]

_UNHEEDED = StepControl(pause=False, run_ahead=False, hyper_parameters=[], edits=[])


class _CurrentUpdate:
    """The update that is being replayed. The capture calls these methods, and must not keep the `Recording` alive."""

    batch: Batch
    at: StepContext
    control: Control
    stats: Stats

    def __init__(self, objective: ActiveObjective) -> None:
        self._objective = objective

    def seed(self, micro_batch: MicroBatch) -> None:
        self._objective.towers.seed(micro_batch, self.at)

    def apply_control(self, captured: Stats, includes_step: bool) -> None:
        """Exchange the chief's control in mid-replay, while all can still be undone if the chief cancels the step."""
        objective, self.stats = self._objective, captured.again()
        objective.group.clock.mark("backward")
        self.stats.control = exchange_control(objective, self.batch, self.control())
        self.stats.learning_rates = hyper.learning_rates(objective.plan.optimizers)
        objective.group.finishing = objective.keeps_everything and includes_step


class Recording:
    def __init__(self, objective: ActiveObjective, batch: Batch, pool: Any) -> None:
        self.graphs = GraphCapture(objective.group.device, pool)
        self._objective = objective
        self._slots = Slots(_inputs(batch), objective.group.device)
        self._current = _CurrentUpdate(objective)
        self._gradients: Gradients = {}
        # Whether the graphs finish the update, which they cannot if that runs the user's code.
        self._includes_step = False

    def capture(self, batch: Batch, at: StepContext, guards: Guards, earlier: Trace) -> Hazard | None:
        """Capture the update, and return the hazard if this worker could not. No state changes. Collective."""
        objective, group = self._objective, self._objective.group
        watch = Watch(objective, guards, self._current.seed, capturing=True)
        self._slots.fill(_inputs(batch))
        objective.buffers.save()  # outside the capture, so that `reset` has something to go back to
        try:
            with group.clock.paused(), self.graphs.recording():
                slots = iter(self._slots.tensors)
                micro_batches = [
                    micro_batch._replace(data=map_tensors(lambda _: next(slots), micro_batch.data))
                    for micro_batch in batch.micro_batches
                ]
                hazard = self._record(
                    batch._replace(micro_batches=micro_batches), at._replace(watcher=watch), watch, earlier
                )
        finally:
            objective.reducer.offered = []
            for parameter in objective.plan.parameters:
                parameter.grad = None
            if objective.reducer.fused:
                objective.reducer.fused.divisor.cache_clear()  # one that was made in the graph capture has no value yet
            guards.restore()
            objective.buffers.reset()
        self._held = watch.trace.memory, objective.buffers.pin_copies()  # which the graphs read and write
        return hazard or (hazards.fails(self.graphs.error) if self.graphs.error else None)

    def _record(self, batch: Batch, at: StepContext, watch: Watch, earlier: Trace) -> Hazard | None:
        objective, group = self._objective, self._objective.group
        control = _UNHEEDED if group.index == 0 else None
        exchanges = group.beats
        try:
            try:
                tower_metrics = forward_and_backward(objective, batch, at, synchronous=False)
                stats = exchange_reports(objective, batch, at, tower_metrics, control, synchronous=False)
                self._record_rest(at, stats)
            except RuntimeError as error:  # after the reports, the others hear of it at their next `agree`
                if group.size > 1 and group.beats == exchanges:
                    raise
                group.agree(partial(_raise, TurretError(f"{type(error).__name__}: {error}")))
            group.agree(lambda: None)
        except TurretError as error:
            if error is not group.shared_error:
                raise
            let_go(error)
            self.graphs.recover()
            objective.reducer.discard()
            return watch.trace.hazard or hazards.fails(error)
        return watch.hazard(stats, earlier)

    def _record_rest(self, at: StepContext, stats: Stats) -> None:
        objective = self._objective
        average = average_gradients(objective, at, stats)
        self._divisor, gradients = objective.reducer.divisor, average.gradients
        self._includes_step = device_can_skip(objective, stats)
        if self._includes_step:  # as in `apply_gradients`, but the chief's control has to come before the optimizers
            if stats.writes:
                objective.buffers.commit(stats.writes, stats.only_if)
            gradients, logs = transform_gradients(objective, at, stats, average)
            stats = replace(stats, transform_logs=logs and logs.send_to_host({}))
        self._gradients, self._is_complete = dict(gradients or {}), average.is_complete
        self.graphs.now(partial(self._current.apply_control, stats, self._includes_step))
        if self._includes_step:
            step_optimizers(objective, at, gradients, stats.only_if)

    def replay(self, batch: Batch, at: StepContext, control: Control) -> Stats:
        """Replay the graphs on `batch`, with the same effect as `update`. Collective."""
        objective, current, clock = self._objective, self._current, self._objective.group.clock
        current.batch, current.at, current.control, objective.towers.drafts = batch, at, control, {}
        self._slots.fill(_inputs(batch))
        clock.mark("data")
        self.graphs.play()
        if self._includes_step:
            clock.mark("optimizer")
            return current.stats
        objective.reducer.divisor = self._divisor
        return apply_gradients(objective, at, current.stats, Average(dict(self._gradients), self._is_complete))


def hazard_now(
    objective: ActiveObjective, batch: Batch, at: StepContext, guards: Guards, earlier: Trace
) -> Hazard | None:
    """Return a hazard if this worker's towers now differ from their `earlier` trace.

    They are captured once more, and the graphs thrown away. So no kernel runs, and no other worker is needed.
    """
    group, towers = objective.group, objective.towers
    watch = Watch(objective, guards, lambda _: None, capturing=True)
    batch, scratch = watch.staged(batch), GraphCapture(group.device, torch.cuda.graph_pool_handle())
    drafts = towers.drafts
    try:
        with objective.buffers.preserved(), group.clock.paused(), torch.enable_grad(), scratch.recording():
            forward_and_backward(objective, batch, at._replace(watcher=watch), synchronous=False)
            objective.gradient_sum.finish()
    finally:
        for parameter in objective.plan.parameters:
            parameter.grad = None
        guards.restore()
        scratch.erase()
    failure, towers.failure, towers.drafts = towers.failure, None, drafts
    return watch.trace.hazard or (hazards.fails(failure) if failure else watch.trace.difference(earlier))


def _inputs(batch: Batch) -> list[Any]:
    return tensors_in([micro_batch.data for micro_batch in batch.micro_batches])


def _raise(error: Exception) -> NoReturn:
    raise error
