"""One update, captured without being run, and then replayed for any batch of the same form."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch

from turret.cuda_graphs import hazards
from turret.cuda_graphs.hazards import Hazard
from turret.cuda_graphs.surroundings import Surroundings
from turret.cuda_graphs.tape import Tape
from turret.cuda_graphs.trace import Trace
from turret.cuda_graphs.watch import Watch
from turret.data.source import Batch, Part
from turret.data.staging import Slots
from turret.errors import TurretError
from turret.gradients.summation import Gradients
from turret.objects.trees import map_tensors, tensors_in
from turret.out_of_memory import let_go
from turret.state import hyper
from turret.step import update
from turret.step.objective import ActiveObjective
from turret.step.reports import exchange_control, exchange_reports
from turret.step.stats import Stats, StepControl
from turret.step.towers import StepContext

Control = Callable[[], StepControl | None]

_UNHEEDED = StepControl(pause=False, run_ahead=False, hyper_parameters=[], edits=[])


class _InHand:
    """The update that is being replayed. The tape calls these methods, and must not keep the `Recording` alive."""

    batch: Batch
    at: StepContext
    control: Control
    stats: Stats

    def __init__(self, objective: ActiveObjective) -> None:
        self._objective = objective

    def seed(self, part: Part) -> None:
        self._objective.towers.seed(part, self.at)

    def heed(self, captured: Stats, is_settled: bool) -> None:
        """All that the tape has done so far can be taken back, should the chief call the update off."""
        objective, self.stats = self._objective, captured.again()
        objective.group.clock.mark("backward")
        self.stats.control = exchange_control(objective, self.batch, self.control())
        self.stats.learning_rates = hyper.learning_rates(objective.plan.optimizers)
        objective.group.finishing = objective.keeps_everything and is_settled


class Recording:
    def __init__(self, objective: ActiveObjective, batch: Batch, pool: Any) -> None:
        self.tape = Tape(objective.group.device, pool)
        self._objective = objective
        self._slots = Slots(_inputs(batch), objective.group.device)
        self._in_hand = _InHand(objective)
        self._gradients: Gradients = {}
        self._is_settled = False  # whether the tape finishes the update, which it cannot if that runs the user's code

    def capture(self, batch: Batch, at: StepContext, surroundings: Surroundings, earlier: Trace) -> Hazard | None:
        """Why this worker could not, if so. Nothing is changed either way. Collective."""
        objective, group = self._objective, self._objective.group
        watch = Watch(objective, surroundings, self._in_hand.seed, capturing=True)
        self._slots.fill(_inputs(batch))
        objective.buffers.save()  # for real, so that `reset` has something to go back to
        try:
            with group.clock.paused(), self.tape.recording():
                slots = iter(self._slots.tensors)
                parts = [part._replace(data=map_tensors(lambda _: next(slots), part.data)) for part in batch.parts]
                hazard = self._record(batch._replace(parts=parts), at._replace(watcher=watch), watch, earlier)
        finally:
            objective.reducer.offered = []
            for parameter in objective.plan.parameters:
                parameter.grad = None
            if objective.reducer.fused:
                objective.reducer.fused.divisor.cache_clear()  # one that was made on the tape has no value yet
            surroundings.restore()
            objective.buffers.reset()
        self._held = watch.trace.memory, objective.buffers.settle()  # which the graphs read and write
        return hazard or (hazards.fails(self.tape.error) if self.tape.error else None)

    def _record(self, batch: Batch, at: StepContext, watch: Watch, earlier: Trace) -> Hazard | None:
        objective, group = self._objective, self._objective.group
        control = _UNHEEDED if group.index == 0 else None
        exchanges = group.beats
        try:
            try:
                rows = update.run_towers(objective, batch, at, careful=False)
                stats = exchange_reports(objective, batch, at, rows, control, careful=False)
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
            self.tape.recover()
            objective.reducer.discard()
            return watch.trace.hazard or hazards.fails(error)
        return watch.hazard(stats, earlier)

    def _record_rest(self, at: StepContext, stats: Stats) -> None:
        objective = self._objective
        gradients = update.average(objective, at, stats)
        self._divisor = objective.reducer.divisor
        self._is_settled = update.can_be_taken_back(objective, stats)
        if self._is_settled:
            gradients = update.settle(objective, at, stats, gradients)
            if stats.transform_logs:
                stats.transform_logs.send_to_host({})
        self._gradients = dict(gradients or {})
        self.tape.now(partial(self._in_hand.heed, stats, self._is_settled))
        if self._is_settled:
            update.step(objective, at, stats, gradients)

    def replay(self, batch: Batch, at: StepContext, control: Control) -> Stats:
        """It does what `update` would. Collective."""
        objective, in_hand, clock = self._objective, self._in_hand, self._objective.group.clock
        in_hand.batch, in_hand.at, in_hand.control, objective.towers.drafts = batch, at, control, {}
        self._slots.fill(_inputs(batch))
        clock.mark("data")
        self.tape.play()
        if self._is_settled:
            clock.mark("optimizer")
            return in_hand.stats
        objective.reducer.divisor = self._divisor
        return update.finish(objective, at, in_hand.stats, dict(self._gradients))


def hazard_now(
    objective: ActiveObjective, batch: Batch, at: StepContext, surroundings: Surroundings, earlier: Trace
) -> Hazard | None:
    """How this worker's towers have come to differ from their `earlier` trace, if they have.

    They are captured once more, and the graphs thrown away. So no kernel runs, and no other worker is needed.
    """
    group, towers = objective.group, objective.towers
    watch = Watch(objective, surroundings, lambda _: None, capturing=True)
    batch, scratch = watch.staged(batch), Tape(group.device, torch.cuda.graph_pool_handle())
    drafts = towers.drafts
    try:
        with objective.buffers.preserved(), group.clock.paused(), torch.enable_grad(), scratch.recording():
            update.run_towers(objective, batch, at._replace(watcher=watch), careful=False)
            objective.sums.finish()
    finally:
        for parameter in objective.plan.parameters:
            parameter.grad = None
        surroundings.restore()
        scratch.erase()
    failure, towers.failure, towers.drafts = towers.failure, None, drafts
    return watch.trace.hazard or (hazards.fails(failure) if failure else watch.trace.difference(earlier))


def _inputs(batch: Batch) -> list[Any]:
    return tensors_in([part.data for part in batch.parts])


def _raise(error: Exception) -> NoReturn:
    raise error
