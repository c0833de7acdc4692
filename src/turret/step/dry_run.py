"""Run the first step's towers without an update, to see whether they fit in memory."""

from contextlib import suppress

import torch

from turret import seeding
from turret.errors import TowerError
from turret.objects.record import Record
from turret.objects.trees import map_tensors
from turret.objects.walking import is_writer
from turret.out_of_memory import as_turret_error, let_go
from turret.state.places import tower_roots
from turret.step.objective import ActiveObjective
from turret.step.reports import CalledOffError
from turret.step.towers import StepContext
from turret.step.update import update
from turret.strategies.fused import state_to_come


def dry_run(objectives: list[ActiveObjective], spares: bool) -> None:
    """Run the towers with memory reserved for the optimizers' later state, and raise what they raise. Collective."""
    job, group, model = objectives[0].job, objectives[0].group, objectives[0].state.model

    def reserve() -> torch.Tensor | None:
        size = sum(state_to_come(each.plan, each.reducer.stepped_bytes()) for each in objectives)
        size += spares * objectives[0].reducer.weights.held_bytes(model) // 4  # for prefetching, and the like
        with as_turret_error(f"Worker {group.index}"):
            return torch.empty(size, dtype=torch.uint8, device=group.device)

    for parameter in model.parameters():
        parameter.grad = None
    _reserved, before = group.agree(reserve), Record(tower_roots(job, objectives[0].state), is_writer)
    try:
        for objective in objectives:
            batch = objective.next_batch()
            copies = [
                micro_batch._replace(data=map_tensors(torch.clone, micro_batch.data))
                for micro_batch in batch.micro_batches
            ]
            copied = batch._replace(micro_batches=copies)
            at = StepContext(1, 1, seeding.tower_key(job.seed, 1, objective.name, 0, job.towers))
            try:
                with suppress(CalledOffError), torch.enable_grad():
                    update(objective, copied, at, lambda: None, synchronous=objective.always_synchronous)
            except TowerError:
                _reserved = None
                objective.roll_back()
                raise
            objective.roll_back()
    finally:
        _reserved = None  # the error that the group keeps refers to this frame, and to those with the gradients
        let_go(group.shared_error)
        before.undo()
