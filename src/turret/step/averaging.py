"""Turn the workers' sums into the gradient that the optimizers get: average them, and apply `grad_transforms`."""

from typing import NamedTuple

from turret import seeding
from turret.distributed.transport.collectives import PeerLostError
from turret.gradients.summation import Gradients
from turret.gradients.transforms import are_built_in
from turret.out_of_memory import as_turret_error
from turret.step.metrics import is_large
from turret.step.objective import ActiveObjective
from turret.step.stats import Stats
from turret.step.towers import StepContext
from turret.step.transform_logs import TransformLogs
from turret.step.transforming import by_name, copies, transform_average


class Average(NamedTuple):
    """The averaged gradient, in the form in which the strategy steps with it."""

    gradients: Gradients | None  # None where the strategy keeps them to itself, or leaves them to the chief
    is_complete: bool  # whether the strategy had to give every gradient in one piece, as for a user's transform


def average_gradients(objective: ActiveObjective, at: StepContext, stats: Stats) -> Average:
    """Have the strategy add up all workers' sums, and divide by the total weight. Collective."""
    is_shown = at.captured and at.captured.request.gradients
    is_complete = bool(objective.transforms_unsharded or is_shown or _may_overflow(objective, stats))
    gradients = objective.reducer.average(stats.gradient, is_complete)
    if objective.keeps_everything:
        _skip_if_aborted(objective, stats)
    return Average(gradients, is_complete)


def _may_overflow(objective: ActiveObjective, stats: Stats) -> bool:
    """Whether the average could overflow although every tower's gradient is finite."""
    return objective.has_fp16_weights or (not stats.readback and is_large(stats.tower_metrics))


def _skip_if_aborted(objective: ActiveObjective, stats: Stats) -> None:
    """Drop the update if an NCCL collective was aborted. Later kernels still run, and must not step with garbage."""
    if (intact := objective.group.intact()) is None:
        return
    if stats.readback:
        stats.require(intact)
    elif not intact.item():
        raise PeerLostError


def transform_gradients(
    objective: ActiveObjective, at: StepContext, stats: Stats, average: Average
) -> tuple[Gradients | None, TransformLogs | None]:
    """The gradients for the optimizers, and what the transforms log. Collective.

    If the average is not complete, all transforms are built in, and the strategy applies them as it steps.
    """
    logs = TransformLogs() if objective.checked.grad_transforms else None
    if not average.is_complete:
        return average.gradients, logs
    return objective.group.agree(lambda: _transformed(objective, at, stats, average.gradients, logs)), logs


def _transformed(
    objective: ActiveObjective, at: StepContext, stats: Stats, gradients: Gradients | None, logs: TransformLogs | None
) -> Gradients | None:
    if gradients is None:
        return None
    transforms, plan = objective.checked.grad_transforms, objective.plan
    with as_turret_error(f"Worker {objective.group.index}"):
        if at.captured and at.captured.request.gradients and objective.group.index == 0:
            named = by_name(plan, gradients).items()
            at.captured.gradients = {
                name: (each.coalesce() if each.is_sparse else each).clone() for name, each in named
            }
        gradients.update(copies(gradients, transforms))  # replacing them frees Turret's own
        if not are_built_in(transforms):
            seeding.seed_all(objective.seed_of_transforms(at), objective.group.device)
        large = _may_overflow(objective, stats)
        result = transform_average(objective.checked, plan, at.step, gradients, large, logs or TransformLogs())
    if result is not gradients:
        gradients.clear()  # or the caller's `Average` would keep a second gradient in memory through the step
    return result
