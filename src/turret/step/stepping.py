"""Step an objective's optimizers, through its strategy."""

import pickle
from contextlib import closing

import torch

from turret.distributed.transport import shipping
from turret.gradients.summation import Gradients
from turret.state.snapshot import Snapshot
from turret.step.objective import ActiveObjective
from turret.step.stats import Stats
from turret.step.towers import StepContext


def device_can_skip(objective: ActiveObjective, stats: Stats) -> bool:
    """Whether the rest of the update changes nothing on the host, so that a GPU can skip it without being asked."""
    unstepped = objective.not_yet_stepped
    makes_state = unstepped and not unstepped.isdisjoint([*stats.gradient.union(), *stats.gradient.sparse])
    replaces_buffers = stats.writes and (stats.writes.slots or stats.writes.attributes)
    return objective.steps_on_device and not (makes_state or replaces_buffers)


def step_optimizers(
    objective: ActiveObjective, at: StepContext, gradients: Gradients | None, only_if: torch.Tensor | None
) -> None:
    """Step the optimizers. If only the chief runs their hooks, it sends on their changes to the model. Collective."""
    seed = objective.seed_of_transforms(at) + 1
    if not objective.hooks_on_chief:
        objective.reducer.step(gradients, seed, only_if)
        return
    group, state = objective.group, objective.state
    before = Snapshot(state, objective.buffers, objective.reducer.weights, alone=group.index > 0, scalars=True)
    with closing(before):
        objective.reducer.step(gradients, seed)
        before.look()
    changes = before.changes()
    message = group.exchange(shipping.dumps(changes) if changes else None)[0]
    if message and group.index:
        pickle.loads(message).apply(state, group.device)
