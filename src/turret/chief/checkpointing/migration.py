"""Load old checkpoints, which saved modules' numbers and flags but not the set-up that those describe."""

from typing import Any

import torch

from turret import seeding
from turret.chief.preparation import first_micro_batch
from turret.chief.workers import Workers
from turret.distributed.group import WorkerGroup
from turret.objects.record import Record, undo
from turret.objects.walking import is_writer
from turret.state import plain_attributes
from turret.state.buffers import Buffers
from turret.state.job import Job
from turret.state.places import module_roots, tower_roots
from turret.state.train_state import TrainState
from turret.step.towers import StepContext, Towers


def load_attributes(workers: Workers, controls: dict[Any, Any], assignments: list[Any]) -> None:
    """Take on the `controls` of a checkpoint from release 0f07712 or earlier, and have later ones hold them too."""
    job, state = workers.job, workers.state
    record = Record(module_roots(state.model), is_writer)
    stored = {(each["path"][0][2], each["key"]) for each in assignments if len(each["path"]) == 1}
    if any(key[0] == "module" and key[2] != "training" and key[1:] not in stored for key in controls):
        plain_attributes.write(state, {key: value for key, value in controls.items() if key[0] == "setting"})
        _set_up(job, state, controls)
        workers.script.ledger.add(set_up := record.differences(), 0, by_callback=False)
        record.accept(set_up)
    plain_attributes.write(state, controls)
    workers.script.ledger.add(record.differences(), 0, by_callback=False)


def _set_up(job: Job, state: TrainState, controls: dict[Any, Any]) -> None:
    """Have the model set itself up, and take what belongs to that out of `controls`.

    It takes two forward passes, which are thrown away. What the second changes again is a counter, and is loaded.
    """
    device, buffers = next(state.model.parameters()).device, Buffers(state.model)
    record, changes = Record(tower_roots(job, state), is_writer), []
    for _ in range(2):
        for objective in job.objectives:
            towers = Towers(job, state, WorkerGroup(device), objective.binding, buffers, isolates=False)
            with seeding.preserved(device), buffers.preserved(), torch.enable_grad():
                towers.run([first_micro_batch(job, objective, device)], StepContext(1, 1, job.seed), towers.call)
        changes.append(record.differences())
        record.accept(changes[-1])
    counters = {each.place for each in changes[1]}
    undo([each for each in changes[0] + changes[1] if each.place in counters])
    owners = {
        each.path[0] for each in changes[0] if each.place not in counters and type(each.new) not in (bool, int, float)
    }
    for path, key, *_ in changes[0]:
        if (path, key) not in counters and path[0] in owners:  # such as the length of a table, which is as it was made
            controls.pop(("module", path[0].owner, key), None)
