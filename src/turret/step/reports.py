"""The one exchange of an update: each worker reports, and all draw the same `Stats` from the same reports.

Two workers read each other's metrics. With more, that cost would grow with their number, so in an ordinary update they
keep their own numbers out of their reports, and equal reports travel as one. On CPUs the numbers are added up on the
way. From GPUs, the chief alone collects them.
"""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch

from turret.data.source import Batch
from turret.distributed.group import WorkerGroup
from turret.distributed.transport.collectives import wait
from turret.distributed.transport.payloads import Metadata, Payload
from turret.distributed.transport.tree import Tally
from turret.errors import TowerError, TurretError
from turret.gradients.summation import Gradients, Number, add_pieces, scale
from turret.state import hyper
from turret.state.buffers import Writes
from turret.step.metrics import (
    TowerMetrics,
    add_totals,
    exact_sum,
    first_clash,
    is_large,
    take_numbers,
    totals_of,
    with_numbers,
)
from turret.step.objective import ActiveObjective
from turret.step.readback import Readback
from turret.step.stats import (
    Stats,
    StepControl,
    Verdict,
    first_nonfinite_loss,
    nonfinite_error,
    total_on_host,
    verdict_on_device,
    verdict_on_host,
)
from turret.step.towers import StepContext
from turret.strategies.base import Reduced, union_of


class Report(NamedTuple):
    """What a worker tells the others. Its host knows all of this without a GPU. It travels as a plain tuple."""

    tower_metrics: list[Any]  # unless tallied; towers count from the worker's first, and a number on a GPU is None
    reached: list[tuple[int, ...]]  # for each of its sums: the parameters that have a dense gradient in it
    note: Any  # what the reducer's `offer` returned
    nonfinite: tuple[int, int] | None  # tower and parameter, in a synchronous update
    tensors: tuple[Any, ...] | None  # its `_Metadata`, if it has any tensors for the others
    batch_checksum: int
    signal: int
    has_news: bool  # whether it has data for the chief to keep, which would otherwise die with this worker
    control: tuple[Any, ...] | None  # from the chief, unless it calls the update off


class _Metadata(NamedTuple):
    numbers: Metadata  # those of its towers' metrics that are on a GPU
    pieces: Metadata  # sparse gradients
    piece_indices: list[int]  # the parameter of each
    buffers: Metadata
    written: tuple[Any, ...] | None  # the rest of its `Writes`, from the first tower's worker


_NO_METADATA: Any = [], [], [], [], None


class _Numbers(NamedTuple):
    """The numbers in the towers' metrics that are on GPUs."""

    payload: Payload  # this worker's
    all_metadata: Any  # every worker's


class _Tensors:
    """The tensors that accompany a worker's report, because the strategy does not carry them."""

    def __init__(
        self,
        group: WorkerGroup,
        numbers: list[torch.Tensor],
        pieces: list[tuple[int, torch.Tensor]],
        writes: Writes | None,
    ) -> None:
        self._group = group
        self.numbers = Payload.of([torch.stack(numbers)] if numbers else (), group)
        self._pieces = Payload.of([piece for _, piece in pieces], group)
        self._buffers = Payload.of(writes.tensors if writes else (), group)
        indices, written = [index for index, _ in pieces], writes and tuple(writes[:-1])
        self.all_metadata = tuple(
            _Metadata(self.numbers.metadata, self._pieces.metadata, indices, self._buffers.metadata, written)
        )

    def deliver(self, told: Any) -> tuple[Gradients, Writes | None]:
        """Exchange the tensors, and return the summed sparse gradients and the first tower's writes. Collective."""
        pieces = self._pieces.deliver(told.pieces, self._group)
        sparse = add_pieces(zip(chain.from_iterable(told.piece_indices), pieces, strict=True)) if pieces else {}
        written = next(filter(None, told.written), None)
        return sparse, written and Writes._make((*written, self._buffers.deliver(told.buffers, self._group)))


class CalledOffError(TurretError):
    """The chief has reason to drop the current update."""


def exchange_reports(
    objective: ActiveObjective,
    batch: Batch,
    at: StepContext,
    tower_metrics: list[TowerMetrics],
    control: StepControl | None,
    synchronous: bool,
) -> Stats:
    """Offer this worker's sums to the strategy, and reach the verdict. Collective."""
    group, buffers, strategy, towers = objective.group, objective.buffers, objective.reducer, objective.towers
    # Wait at the last step's barrier before overwriting the shared gradient slot. A tower has waited already.
    group.catch_up()
    sums = objective.gradient_sum.finish()
    own_reached, nonfinite = sums.reached(), sums.nonfinite(tower_metrics) if synchronous else None
    note = strategy.offer(sums.dense)
    writes = (
        buffers.writes(compare=group.size > 1)
        if tower_metrics and tower_metrics[0].tower == batch.first and buffers
        else None
    )
    plain_metrics, numbers = take_numbers(tower_metrics, objective.on_gpu)
    tensors = _Tensors(group, numbers, sums.pieces, writes) if numbers or sums.pieces or writes else None
    are_many, tally = group.size > 2, None
    if are_many:
        plain_metrics = [(row[0] - objective.first_towers[group.index], *row[1:]) for row in plain_metrics]
        if not objective.on_gpu:
            tally = Tally(
                totals_of(tower_metrics) if nonfinite is None and _are_ordinary(tower_metrics) else None, add_totals
            )
    own = Report(
        [] if tally else plain_metrics,
        own_reached,
        note,
        nonfinite,
        tensors.all_metadata if tensors else None,
        batch.checksum,
        group.signal,
        objective.plan.recoverable and bool(towers.drafts or at.captured),
        control and tuple(control),
    )
    reports = towers.report(tuple(own), tally, strategy.start)
    told: Any = Report._make(zip(*reports, strict=True))  # an item per worker in each field
    strategy.start()
    towers.update_idle_workers()
    control = _apply_control(objective, told.control[0], told.batch_checksum, told.signal)
    if any(told.has_news):
        _tell_chief(objective, at)

    reached, writes, all_metadata = tuple(chain.from_iterable(told.reached)), None, None
    sparse: Gradients = {}
    if any(told.tensors):
        tensors = tensors or _Tensors(group, [], [], None)
        all_metadata = _Metadata._make(zip(*(each or _NO_METADATA for each in told.tensors), strict=True))
        sparse, writes = tensors.deliver(all_metadata)
    numbers_of = _Numbers(tensors.numbers, all_metadata.numbers) if tensors and all_metadata else None
    checks_range = objective.has_fp16_weights or (towers.gathered and objective.job.precision == "fp16")
    totals = tally.total if tally and not checks_range else None
    by_worker = group.exchange(plain_metrics) if tally and not totals else told.tower_metrics
    if totals:
        weight = exact_sum(totals["loss"][2])
        tower_metrics, verdict = [], Verdict(weight, weight > 0)
    elif synchronous or not any(by_worker):
        tower_metrics, verdict = _judge_on_host(
            objective, at, by_worker, numbers_of, next(filter(None, told.nonfinite), None)
        )
    else:
        count = len(union_of(reached).union(sparse))
        tower_metrics, verdict = _judge_on_device(
            objective, by_worker, numbers_of, count, are_many and not checks_range
        )

    factor = _factor(objective, batch, verdict.weight)
    if sparse:
        scale(sparse.values(), factor)
    reduced, rates = Reduced(reached, told.note, sparse, factor), hyper.learning_rates(objective.plan.optimizers)
    stats = Stats(tower_metrics, control, reduced, writes, rates, verdict.ok, verdict.readback, error=verdict.error)
    stats.totals = totals
    if checks_range:
        _check_range(objective, batch, stats)
    return stats


def _are_ordinary(tower_metrics: list[TowerMetrics]) -> bool:
    """Whether the totals of these metrics are enough, because nothing is too large, non-finite or in conflict."""
    return not (is_large(tower_metrics) or first_nonfinite_loss(tower_metrics) or first_clash(tower_metrics))


def _in_order(objective: ActiveObjective, by_worker: Sequence[list[Any]]) -> list[TowerMetrics]:
    """Return every tower's metrics in order. Raise if a metric is logged with two reductions."""
    if len(by_worker) > 2:
        pairs = zip(objective.first_towers, by_worker, strict=True)
        tower_metrics = [TowerMetrics(first + tower, *rest) for first, own in pairs for tower, *rest in own]
    else:
        tower_metrics = list(map(TowerMetrics._make, chain.from_iterable(by_worker)))
    if error := first_clash(tower_metrics):
        raise objective.group.together(error)
    return tower_metrics


def _judge_on_host(
    objective: ActiveObjective,
    at: StepContext,
    by_worker: Sequence[list[Any]],
    numbers: _Numbers | None,
    nonfinite: tuple[int, int] | None,
) -> tuple[list[TowerMetrics], Verdict]:
    tower_metrics = _in_order(objective, by_worker)
    vectors = numbers.payload.deliver(numbers.all_metadata, objective.group) if numbers else []
    if at.captured and objective.on_gpu:
        torch.cuda.current_stream().synchronize()  # what is captured has then reached the host
    if vectors:
        tower_metrics = with_numbers(tower_metrics, torch.cat(vectors).tolist())
        objective.group.check_intact()
    gradient = nonfinite and (nonfinite[0], objective.plan.names[nonfinite[1]])
    return tower_metrics, verdict_on_host(
        tower_metrics, nonfinite_error(objective.checked.title, at.step, tower_metrics, gradient)
    )


def _judge_on_device(
    objective: ActiveObjective, by_worker: Sequence[list[Any]], numbers: _Numbers | None, reached: int, by_chief: bool
) -> tuple[list[TowerMetrics], Verdict]:
    group = objective.group
    if not by_chief:
        tower_metrics = _in_order(objective, by_worker)
        vectors = numbers.payload.deliver(numbers.all_metadata, group) if numbers else []
        return tower_metrics, verdict_on_device(tower_metrics, vectors, reached, group.device)
    distinct = [TowerMetrics._make(row) for own in {id(own): own for own in by_worker}.values() for row in own]
    tower_metrics = _in_order(objective, by_worker) if group.index == 0 or first_clash(distinct) else []
    vectors = numbers.payload.deliver_to_chief(numbers.all_metadata, group) if numbers else []
    word = torch.zeros(2, dtype=torch.float64, device=group.device)  # the total weight, and the verdict
    if group.index == 0:
        verdict = verdict_on_device(tower_metrics, vectors, reached, group.device)
        word[0].fill_(verdict.weight), word[1].fill_(verdict.ok)
    wait(group.collectives().start_broadcast(word, 0))
    if group.index:
        total = total_on_host([row[1] for own in by_worker for row in own])
        verdict = Verdict(word[0] if total is None else total, word[1] > 0, readback=Readback(word[1:]))
    return tower_metrics, verdict


def _tell_chief(objective: ActiveObjective, at: StepContext) -> None:
    """Send the chief the towers' new `context().state` and what callbacks want to see, before the update counts."""
    if at.captured and objective.on_gpu:
        torch.cuda.current_stream().synchronize()
    for drafts, captured in objective.group.gather((objective.towers.drafts, at.captured))[1:]:
        objective.towers.drafts.update(drafts)
        if at.captured and captured:
            at.captured.include(captured)


def exchange_control(objective: ActiveObjective, batch: Batch, control: StepControl | None) -> StepControl:
    """Exchange only the control, batch checksum and signal: all that changes in a replayed update. Collective."""
    told = objective.group.exchange((control and tuple(control), batch.checksum, objective.group.signal))
    words, checksums, signals = zip(*told, strict=True)
    return _apply_control(objective, words[0], checksums, signals)


def _apply_control(
    objective: ActiveObjective, word: Any, checksums: Sequence[int], signals: Sequence[int]
) -> StepControl:
    """Apply the chief's `StepControl`, and pause if any worker has received a signal."""
    group = objective.group
    if word is None:
        raise group.together(CalledOffError())
    if len(set(checksums)) > 1:
        raise group.together(
            TowerError(
                "The workers' samplers drew different batches. Have the sampler draw from torch, NumPy or "
                "`random`, which Turret seeds, or seed its own generator in a `set_epoch` method. With a function as "
                "`lengths`, the same goes for the dataset."
            )
        )
    control = StepControl._make(word)
    if control.hyper_parameters:
        for hyper_group, values in zip(objective.plan.groups, control.hyper_parameters, strict=False):
            hyper.assign(hyper_group, values)
    if signal := max(signals):
        if group.index == 0:
            group.signal = group.signal or signal
        return control._replace(pause=True, run_ahead=False)
    return control


def _factor(objective: ActiveObjective, batch: Batch, total: Number) -> Number:
    """Return the factor that turns the sums into the average."""
    reference, scale = objective.reference(batch), objective.loss_scale.scale
    if not reference or not (isinstance(total, torch.Tensor) or total):
        return 1 / scale
    return reference / scale / total


def _check_range(objective: ActiveObjective, batch: Batch, stats: Stats) -> None:
    """In float16, the towers' weights must be near the reference. If not, refit it and have the update retried."""
    stats.read()
    objective.group.check_intact()
    total = exact_sum([row.weight for row in stats.tower_metrics])
    if objective.reference(batch) and 0 < total < math.inf and objective.loss_scale.refit(total / batch.size):
        stats.ok, stats.retry = False, True
