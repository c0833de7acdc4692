"""One update of one objective, as every synchronous strategy makes it. docs/reference/towers.md has its definition.

Retries, running ahead of a GPU, CUDA graphs and replays all wrap `update` from outside: see `worker/executor.py`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from turret.data.source import Batch, MicroBatch
from turret.errors import NonFiniteError
from turret.step.averaging import Average, average_gradients, transform_gradients
from turret.step.metrics import TowerMetrics
from turret.step.objective import ActiveObjective
from turret.step.reports import exchange_reports
from turret.step.stats import Stats, StepControl
from turret.step.stepping import device_can_skip, step_optimizers
from turret.step.towers import StepContext


def update(
    objective: ActiveObjective,
    batch: Batch,
    at: StepContext,
    control: Callable[[], StepControl | None],
    *,
    synchronous: bool = False,
    check: Callable[[StepContext, list[TowerMetrics]], None] | None = None,
) -> Stats:
    """Make one update, on every worker. Unless it is `synchronous`, the host reads no value from a GPU."""
    own_metrics = forward_and_backward(objective, batch, at, synchronous)
    # Ordinarily the only exchange of messages. It carries each tower's loss and weight, and the chief's `control`.
    # If a tower has raised, on any worker, all workers raise here.
    stats = exchange_reports(objective, batch, at, own_metrics, control(), synchronous)
    if stats.ok is False:  # a loss or a gradient is not finite, or all weights are 0
        return stats
    if check:  # it raises if the model must not be changed
        check(at, own_metrics)
    average = average_gradients(objective, at, stats)  # Σ weight · gradient / Σ weight, over all workers' towers
    return apply_gradients(objective, at, stats, average)


def forward_and_backward(
    objective: ActiveObjective, batch: Batch, at: StepContext, synchronous: bool
) -> list[TowerMetrics]:
    """Add up weight · gradient over this worker's towers, and return each one's loss, weight and logs."""
    towers, buffers, gradient_sum = objective.towers, objective.buffers, objective.gradient_sum
    own_metrics: list[TowerMetrics] = []

    def run_tower(micro_batch: MicroBatch) -> TowerMetrics:  # each starts from the model as it was before the update
        tower = micro_batch.tower
        loss, weight, logs = towers.forward(micro_batch, read_weight=synchronous)  # the user's tower function
        if tower == batch.first and buffers:
            buffers.keep()  # such as batch norm's running statistics, which follow the first tower
        is_last = micro_batch is batch.micro_batches[-1] and not at.watcher  # so collectives may overlap its backward
        overlap = partial(objective.reducer.before_last_backward, towers.announce_collectives) if is_last else None
        own_metrics.append(metrics := gradient_sum.backward(tower, loss, weight, logs, towers.gatherers, overlap))
        objective.group.clock.mark("backward")
        return metrics

    buffers.save()
    gradient_sum.begin(objective.reference(batch), objective.loss_scale.scale, synchronous, at.captured)
    towers.run(batch.micro_batches, at, run_tower)  # one after another, or interleaved if they gather
    return own_metrics


def apply_gradients(objective: ActiveObjective, at: StepContext, stats: Stats, average: Average) -> Stats:
    """Change the model. While only a GPU knows whether all is finite, its kernels look at `stats.only_if`."""
    if stats.readback and not device_can_skip(objective, stats) and not stats.read():
        return stats
    objective.group.finishing = objective.keeps_everything  # from here on the update counts, even if a worker dies
    if stats.writes:
        objective.buffers.commit(stats.writes, stats.only_if)
    try:
        gradients, logs = transform_gradients(objective, at, stats, average)  # such as clipping
    except NonFiniteError as error:
        return replace(stats, ok=False, error=error)
    step_optimizers(objective, at, gradients, stats.only_if)
    return replace(stats, transform_logs=logs.send_to_host(objective.reducer.measured)) if logs else stats
