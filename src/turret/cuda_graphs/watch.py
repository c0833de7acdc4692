"""Run one update's towers while looking for anything that a replay would get wrong."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from turret.cuda_graphs import graph_capture, hazards
from turret.cuda_graphs.guards import SEEDED_GENERATORS, Guards
from turret.cuda_graphs.hazards import Hazard
from turret.cuda_graphs.trace import Call, Trace, UncapturableError
from turret.data.source import Batch, MicroBatch
from turret.objects.trees import map_tensors
from turret.step.metrics import TowerMetrics
from turret.step.objective import ActiveObjective
from turret.step.stats import Stats
from turret.tower.context import Context, WatchedContext
from turret.tower.lines import users_line


class Watch:
    """The `Watcher` that traces the towers of an eager update or of a capture, and notes any hazard."""

    def __init__(
        self,
        objective: ActiveObjective,
        guards: Guards,
        seed: Callable[[MicroBatch], None],
        *,
        capturing: bool = False,
        for_waits: bool = False,
    ) -> None:
        """`seed` seeds a tower."""
        self.trace = Trace(objective.group.device, capturing=capturing, exact=objective.job.exact)
        self.probe: Callable[[], object] | None = None  # used to find the source line of the trace's hazard
        self._objective = objective
        self._guards = guards
        self._seed = seed
        self._for_waits = for_waits
        self._listening = ExitStack()
        self._is_first = True
        if guards.has_trainer:
            self.trace.note(hazards.SEES_TRAINER)

    def staged(self, batch: Batch) -> Batch:
        """Return `batch` with its micro-batches on the GPU, since that copy is not part of a graph."""
        micro_batches = [
            micro_batch._replace(data=self._objective.towers.staged(micro_batch.data))
            for micro_batch in batch.micro_batches
        ]
        return batch._replace(micro_batches=micro_batches)

    def run(self, body: Callable[[MicroBatch], Any], micro_batch: MicroBatch) -> None:
        if recording := graph_capture.current:
            (recording.first if self._is_first else recording.now)(partial(self._seed, micro_batch._replace(data=None)))
            recording.has_kernels, self._is_first = True, False  # compiled kernels bypass the dispatcher
            # Copy it out of the slots, which share a storage.
            micro_batch = micro_batch._replace(data=map_tensors(torch.clone, micro_batch.data))
        else:
            self._seed(micro_batch)
        try:
            if not self.trace.hazard:  # there always is one once towers have gathered, and so interleave
                self._watch(body, micro_batch)
            elif recording:
                raise UncapturableError(self.trace.hazard.what)
            else:
                body(micro_batch)
        except Exception:
            if recording:
                recording.recover()
            raise

    def _watch(self, body: Callable[[MicroBatch], Any], micro_batch: MicroBatch) -> None:
        self.trace.own(micro_batch.data)
        states = {name: read() for name, read in SEEDED_GENERATORS.items()}
        with self._listening:
            self._listening.enter_context(self.trace.listening(for_waits=self._for_waits))
            row = body(micro_batch)
        self._note_numbers(row)
        for name, read in SEEDED_GENERATORS.items():
            if read() != states[name]:
                self._note_unlocated(hazards.draws(name), read)
        if change := self._guards.changed_object():
            hazard = hazards.draws(f"`{change.place}`") if change.is_draw else hazards.writes(change.place)
            self._note_unlocated(hazard, change.probe)

    def _note_unlocated(self, hazard: Hazard, probe: Callable[[], object]) -> None:
        if not self.trace.hazard:
            self.trace.note(hazard)
            self.probe = None if self._objective.job.compile else probe

    def _note_numbers(self, row: TowerMetrics) -> None:
        """Trace the tower's weight and logs, since a replay would repeat any that are Python numbers."""
        named = [("the weight of its turret.Loss", [row.weight])]
        named += [(f"the Python number that it logs as {name!r}", numbers) for name, _, *numbers in row.logs]
        for name, numbers in named:
            self.trace.calls.append(Call(name, ["a tensor" if torch.is_tensor(n) else repr(n) for n in numbers], None))

    def end_forward(self, context: Context) -> None:
        if isinstance(context, WatchedContext) and context.frozen:
            self.trace.note(hazards.reads(context.frozen), context.line)
        if context.state or context.tower in self._objective.towers.drafts:
            self.trace.note(hazards.CARRIES)
        if self.trace.hazard and not graph_capture.current:
            self._listening.close()  # so that the backward pass is just as without graphs

    def gathers(self) -> None:
        self.trace.note(hazards.GATHERS, users_line())
        if graph_capture.current:
            raise UncapturableError(hazards.GATHERS.what)
        self._listening.close()

    def hazard(self, stats: Stats, earlier: Trace | None) -> Hazard | None:
        """Return the finished update's hazard, if any. Any difference from an `earlier` trace is one too."""
        if stats.writes and (stats.writes.slots or stats.writes.attributes):
            self.trace.note(hazards.RESHAPES)
        return self.trace.hazard or (self.trace.difference(earlier) if earlier else None)
