"""One update of one objective, as every synchronous strategy makes it. docs/towers.md has its definition."""

import pickle
from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial

from turret import seeding
from turret.checks.replay.check import Replay
from turret.data.source import Batch, MicroBatch
from turret.distributed.transport import shipping
from turret.distributed.transport.collectives import PeerLostError
from turret.errors import NonFiniteError
from turret.gradients.summation import Gradients
from turret.out_of_memory import as_turret_error
from turret.state.snapshot import Snapshot
from turret.step.metrics import TowerMetrics, is_large
from turret.step.objective import ActiveObjective
from turret.step.reports import exchange_reports
from turret.step.stats import Stats, StepControl
from turret.step.towers import StepContext
from turret.step.transform_logs import TransformLogs
from turret.step.transforming import are_built_in, by_name, copies, transform_average


def update(
    objective: ActiveObjective,
    batch: Batch,
    at: StepContext,
    control: Callable[[], StepControl | None],
    synchronous: bool,
    replay: Replay | None,
) -> Stats:
    """Run on every worker. In an ordinary update, the host reads no value from a GPU."""
    with replay.listening() if replay else nullcontext():
        tower_metrics = run_towers(objective, batch, at, synchronous)
        stats = exchange_reports(objective, batch, at, tower_metrics, control(), synchronous)
    if stats.ok is False:
        return stats
    if replay:  # in few updates: each worker runs a tower of another again
        replay.check(at, tower_metrics)
    return finish(objective, at, stats, average(objective, at, stats))


def run_towers(objective: ActiveObjective, batch: Batch, at: StepContext, synchronous: bool) -> list[TowerMetrics]:
    """Sum weight · gradient over this worker's towers, and return each one's numbers."""
    towers, buffers, sums, strategy = objective.towers, objective.buffers, objective.sums, objective.reducer
    tower_metrics: list[TowerMetrics] = []

    def run_tower(micro_batch: MicroBatch) -> TowerMetrics:  # each starts from the model as it was before the update
        output = towers.call(micro_batch)  # with its seeds, context and autocast
        if micro_batch.tower == batch.first and buffers:
            buffers.keep()
        is_last = micro_batch is batch.micro_batches[-1] and not at.watcher  # its backward pass may start collectives
        overlap = partial(strategy.before_last_backward, towers.announce_collectives) if is_last else None
        tower_metrics.append(row := sums.backward(output, towers.gatherers.get(micro_batch.tower), overlap))
        objective.group.clock.mark("backward")
        return row

    buffers.save()
    sums.begin(objective.reference(batch), objective.loss_scale.scale, synchronous, at.captured)
    towers.run(batch.micro_batches, at, run_tower)  # one after another, or interleaved if they gather
    return tower_metrics


def average(objective: ActiveObjective, at: StepContext, stats: Stats) -> Gradients | None:
    """All workers' sums, over the total weight."""
    stats.is_whole = _needs_whole_gradient(objective, at, stats)
    gradients = objective.reducer.average(stats.gradient, stats.is_whole)
    if objective.keeps_everything:
        _unless_aborted(objective, stats)
    return gradients


def finish(objective: ActiveObjective, at: StepContext, stats: Stats, gradients: Gradients | None) -> Stats:
    """Change the model, unless the update is dropped."""
    if stats.readback and not can_be_taken_back(objective, stats) and not stats.read():
        return stats
    objective.group.finishing = objective.keeps_everything  # from here on the update counts, whoever dies
    try:
        gradients = settle(objective, at, stats, gradients)
    except NonFiniteError as error:
        stats.ok, stats.error = False, error
        return stats
    step(objective, at, stats, gradients)
    if stats.transform_logs:
        stats.transform_logs.send_to_host(objective.reducer.measured)
    return stats


def settle(objective: ActiveObjective, at: StepContext, stats: Stats, gradients: Gradients | None) -> Gradients | None:
    """Take on the first tower's writes to buffers, and transform the gradient."""
    if stats.writes:
        objective.buffers.commit(stats.writes, stats.only_if)
    stats.transform_logs = TransformLogs() if objective.checked.grad_transforms else None
    return objective.group.agree(lambda: _transformed(objective, at, stats, gradients)) if stats.is_whole else gradients


def step(objective: ActiveObjective, at: StepContext, stats: Stats, gradients: Gradients | None) -> None:
    """Step the optimizers."""
    if objective.hooks_on_chief:
        _step_and_share_effects(objective, gradients, _seed(objective, at) + 1)
    else:
        objective.reducer.step(gradients, _seed(objective, at) + 1, stats.only_if)


def _seed(objective: ActiveObjective, at: StepContext) -> int:
    """For the transforms. The next is for the optimizers."""
    return seeding.base(objective.job.seed, "update", objective.name, at.repeat) + 2 * at.step


def _unless_aborted(objective: ActiveObjective, stats: Stats) -> None:
    """The kernels behind an NCCL collective run even if it is aborted, so they must not then step with its garbage."""
    if (intact := objective.group.intact()) is None:
        return
    if stats.readback:
        stats.require(intact)
    elif not intact.item():
        raise PeerLostError


def _may_overflow(objective: ActiveObjective, stats: Stats) -> bool:
    """Whether the average could overflow although every tower's gradient is finite."""
    return objective.has_fp16_weights or (not stats.readback and is_large(stats.tower_metrics))


def _needs_whole_gradient(objective: ActiveObjective, at: StepContext, stats: Stats) -> bool:
    shown = at.captured and at.captured.request.gradients
    return bool(objective.transforms_whole or shown or _may_overflow(objective, stats))


def can_be_taken_back(objective: ActiveObjective, stats: Stats) -> bool:
    """Whether the rest of the update changes nothing on the host, so that the device can drop it alone."""
    unstepped = objective.not_yet_stepped
    makes_state = unstepped and not unstepped.isdisjoint([*stats.gradient.union(), *stats.gradient.sparse])
    replaces_buffers = stats.writes and (stats.writes.slots or stats.writes.attributes)
    return objective.steps_on_device and not (makes_state or replaces_buffers)


def _transformed(
    objective: ActiveObjective, at: StepContext, stats: Stats, gradients: Gradients | None
) -> Gradients | None:
    if gradients is None:  # the strategy leaves this to the chief
        return None
    with as_turret_error(f"Worker {objective.group.index}"):
        if at.captured and at.captured.request.gradients and objective.group.index == 0:
            at.captured.gradients = {
                name: (each.coalesce() if each.is_sparse else each).clone()
                for name, each in by_name(objective.plan, gradients).items()
            }
        gradients.update(copies(gradients, objective.checked.grad_transforms))  # which frees Turret's own
        if not are_built_in(objective.checked.grad_transforms):
            seeding.seed_all(_seed(objective, at), objective.group.device)
        large, logs = _may_overflow(objective, stats), stats.transform_logs or TransformLogs()
        return transform_average(objective.checked, objective.plan, at.step, gradients, large, logs)


def _step_and_share_effects(objective: ActiveObjective, gradients: Gradients | None, seed: int) -> None:
    """Step, and pass on what the optimizer's hooks, which only the chief runs, do to buffers and attributes."""
    group, state = objective.group, objective.state
    with closing(
        Snapshot(state, objective.buffers, alone=group.index > 0, weights_shared=True, scalars=True)
    ) as before:
        objective.reducer.step(gradients, seed)
        before.look()
    changes = before.changes()
    told = group.exchange(changes and shipping.dumps(changes))[0]
    if told and group.index:
        pickle.loads(told).apply(state, group.device)
