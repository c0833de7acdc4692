"""The one exchange of an update: each worker reports, and all draw the same `Stats` from the same reports.

Two workers read each other's rows. With more, that cost would grow with their number, so in an ordinary update they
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
from turret.distributed.transport.parcels import Label, Parcel
from turret.distributed.transport.tree import Tally
from turret.errors import TowerError, TurretError
from turret.gradients.summation import Gradients, Number, add_pieces, scale
from turret.state import hyper
from turret.state.buffers import Writes
from turret.step.metrics import (
    Row,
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
    """What a worker tells the others, all of which its host knows. It travels as a plain tuple."""

    rows: list[Any]  # unless tallied; towers count from the worker's first, and a number on a GPU is None
    reached: list[tuple[int, ...]]  # for each of its sums: the dense gradients in it
    note: Any  # the strategy's own
    nonfinite: tuple[int, int] | None  # tower and parameter, in a careful update
    tensors: tuple[Any, ...] | None  # its `_Labels`, if it has any tensors for the others
    batch_checksum: int
    signal: int
    has_news: bool  # for the chief alone, which keeps a copy of what would otherwise die with this worker
    control: tuple[Any, ...] | None  # from the chief, unless it calls the update off


class _Labels(NamedTuple):
    numbers: Label  # those of its rows that are on a GPU
    pieces: Label  # sparse gradients
    piece_indices: list[int]  # the parameter of each
    buffers: Label
    written: tuple[Any, ...] | None  # the rest of its `Writes`, from the first tower's worker


_NO_LABELS: Any = [], [], [], [], None


class _Numbers(NamedTuple):
    """Those of the rows that are on GPUs."""

    parcel: Parcel  # this worker's
    labels: Any  # every worker's


class _Tensors:
    """What goes with a worker's report, since it does not travel by way of the strategy."""

    def __init__(
        self,
        group: WorkerGroup,
        numbers: list[torch.Tensor],
        pieces: list[tuple[int, torch.Tensor]],
        writes: Writes | None,
    ) -> None:
        self._group = group
        self.numbers = Parcel.of([torch.stack(numbers)] if numbers else (), group)
        self._pieces = Parcel.of([piece for _, piece in pieces], group)
        self._buffers = Parcel.of(writes.tensors if writes else (), group)
        indices, written = [index for index, _ in pieces], writes and tuple(writes[:-1])
        self.labels = tuple(_Labels(self.numbers.label, self._pieces.label, indices, self._buffers.label, written))

    def deliver(self, told: Any) -> tuple[Gradients, Writes | None]:
        """The sums of the sparse gradients, and the first tower's writes. Collective."""
        pieces = self._pieces.deliver(told.pieces, self._group)
        sparse = add_pieces(zip(chain.from_iterable(told.piece_indices), pieces, strict=True)) if pieces else {}
        written = next(filter(None, told.written), None)
        return sparse, written and Writes._make((*written, self._buffers.deliver(told.buffers, self._group)))


class CalledOffError(TurretError):
    """The chief has reason to drop the update in hand."""


def exchange_reports(
    objective: ActiveObjective,
    batch: Batch,
    at: StepContext,
    rows: list[Row],
    control: StepControl | None,
    careful: bool,
) -> Stats:
    """Offer this worker's sums to the strategy, and reach the verdict. Collective."""
    group, buffers, strategy, towers = objective.group, objective.buffers, objective.reducer, objective.towers
    group.catch_up()  # a worker without a part has not yet, and others may still be reading what it last offered
    sums = objective.sums.finish()
    own_reached, nonfinite = sums.reached(), sums.nonfinite(rows) if careful else None
    note = strategy.offer(sums.dense)
    writes = buffers.writes(compare=group.size > 1) if rows and rows[0].tower == batch.first and buffers else None
    plain_rows, numbers = take_numbers(rows, objective.on_gpu)
    tensors = _Tensors(group, numbers, sums.pieces, writes) if numbers or sums.pieces or writes else None
    are_many, tally = group.size > 2, None
    if are_many:
        plain_rows = [(row[0] - objective.first_towers[group.index], *row[1:]) for row in plain_rows]
        if not objective.on_gpu:
            tally = Tally(totals_of(rows) if nonfinite is None and _are_ordinary(rows) else None, add_totals)
    own = Report(
        [] if tally else plain_rows,
        own_reached,
        note,
        nonfinite,
        tensors.labels if tensors else None,
        batch.checksum,
        group.signal,
        objective.plan.recoverable and bool(towers.drafts or at.captured),
        control and tuple(control),
    )
    reports = towers.report(tuple(own), tally, strategy.start)
    told: Any = Report._make(zip(*reports, strict=True))  # an item per worker in each field
    strategy.start()
    towers.update_idle_workers()
    control = _heed(objective, told.control[0], told.batch_checksum, told.signal)
    if any(told.has_news):
        _tell_chief(objective, at)

    reached, writes, labels = tuple(chain.from_iterable(told.reached)), None, None
    sparse: Gradients = {}
    if any(told.tensors):
        tensors = tensors or _Tensors(group, [], [], None)
        labels = _Labels._make(zip(*(each or _NO_LABELS for each in told.tensors), strict=True))
        sparse, writes = tensors.deliver(labels)
    numbers_of = _Numbers(tensors.numbers, labels.numbers) if tensors and labels else None
    checks_range = objective.has_fp16_weights or (towers.gathered and objective.job.precision == "fp16")
    totals = tally.total if tally and not checks_range else None
    by_worker = group.exchange(plain_rows) if tally and not totals else told.rows
    if totals:
        weight = exact_sum(totals["loss"][2])
        rows, verdict = [], Verdict(weight, weight > 0)
    elif careful or not any(by_worker):
        rows, verdict = _judge_on_host(objective, at, by_worker, numbers_of, next(filter(None, told.nonfinite), None))
    else:
        count = len(union_of(reached).union(sparse))
        rows, verdict = _judge_on_device(objective, by_worker, numbers_of, count, are_many and not checks_range)

    factor = _factor(objective, batch, verdict.weight)
    if sparse:
        scale(sparse.values(), factor)
    reduced, rates = Reduced(reached, told.note, sparse, factor), hyper.learning_rates(objective.plan.optimizers)
    stats = Stats(rows, control, reduced, writes, rates, verdict.ok, verdict.readback, error=verdict.error)
    stats.totals = totals
    if checks_range:
        _check_range(objective, batch, stats)
    return stats


def _are_ordinary(rows: list[Row]) -> bool:
    """Whether nobody needs more of them than their totals."""
    return not (is_large(rows) or first_nonfinite_loss(rows) or first_clash(rows))


def _in_order(objective: ActiveObjective, by_worker: Sequence[list[Any]]) -> list[Row]:
    """Every tower's row."""
    if len(by_worker) > 2:
        pairs = zip(objective.first_towers, by_worker, strict=True)
        rows = [Row(first + tower, *rest) for first, own in pairs for tower, *rest in own]
    else:
        rows = list(map(Row._make, chain.from_iterable(by_worker)))
    if error := first_clash(rows):
        raise objective.group.together(error)
    return rows


def _judge_on_host(
    objective: ActiveObjective,
    at: StepContext,
    by_worker: Sequence[list[Any]],
    numbers: _Numbers | None,
    nonfinite: tuple[int, int] | None,
) -> tuple[list[Row], Verdict]:
    rows = _in_order(objective, by_worker)
    vectors = numbers.parcel.deliver(numbers.labels, objective.group) if numbers else []
    if at.captured and objective.on_gpu:
        torch.cuda.current_stream().synchronize()  # what is captured has then reached the host
    if vectors:
        rows = with_numbers(rows, torch.cat(vectors).tolist())
        objective.group.check_intact()
    gradient = nonfinite and (nonfinite[0], objective.plan.names[nonfinite[1]])
    return rows, verdict_on_host(rows, nonfinite_error(objective.checked.title, at.step, rows, gradient))


def _judge_on_device(
    objective: ActiveObjective, by_worker: Sequence[list[Any]], numbers: _Numbers | None, reached: int, by_chief: bool
) -> tuple[list[Row], Verdict]:
    group = objective.group
    if not by_chief:
        rows = _in_order(objective, by_worker)
        vectors = numbers.parcel.deliver(numbers.labels, group) if numbers else []
        return rows, verdict_on_device(rows, vectors, reached, group.device)
    distinct = [Row._make(row) for own in {id(own): own for own in by_worker}.values() for row in own]
    rows = _in_order(objective, by_worker) if group.index == 0 or first_clash(distinct) else []
    vectors = numbers.parcel.deliver_to_chief(numbers.labels, group) if numbers else []
    word = torch.zeros(2, dtype=torch.float64, device=group.device)  # the total weight, and the verdict
    if group.index == 0:
        verdict = verdict_on_device(rows, vectors, reached, group.device)
        word[0].fill_(verdict.weight), word[1].fill_(verdict.ok)
    wait(group.collectives().start_broadcast(word, 0))
    if group.index:
        total = total_on_host([row[1] for own in by_worker for row in own])
        verdict = Verdict(word[0] if total is None else total, word[1] > 0, readback=Readback(word[1:]))
    return rows, verdict


def _tell_chief(objective: ActiveObjective, at: StepContext) -> None:
    """Give it the towers' new `context().state`, and what callbacks want to see, before the update counts."""
    if at.captured and objective.on_gpu:
        torch.cuda.current_stream().synchronize()
    for drafts, captured in objective.group.gather((objective.towers.drafts, at.captured))[1:]:
        objective.towers.drafts.update(drafts)
        if at.captured and captured:
            at.captured.include(captured)


def exchange_control(objective: ActiveObjective, batch: Batch, control: StepControl | None) -> StepControl:
    """All that is new in the reports of a replayed update. Collective."""
    told = objective.group.exchange((control and tuple(control), batch.checksum, objective.group.signal))
    words, checksums, signals = zip(*told, strict=True)
    return _heed(objective, words[0], checksums, signals)


def _heed(objective: ActiveObjective, word: Any, checksums: Sequence[int], signals: Sequence[int]) -> StepControl:
    """Act on the chief's word, and on a signal to any worker."""
    group = objective.group
    if word is None:
        raise group.together(CalledOffError())
    if len(set(checksums)) > 1:
        raise group.together(
            TowerError(
                "The workers' samplers drew different batches. Have the sampler draw from torch, NumPy or "
                "`random`, which Turret seeds, or seed its own generator in a `set_epoch` method."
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
    """What turns the sums into the average."""
    reference, scale = objective.reference(batch), objective.loss_scale.scale
    if not reference or not (isinstance(total, torch.Tensor) or total):
        return 1 / scale
    return reference / scale / total


def _check_range(objective: ActiveObjective, batch: Batch, stats: Stats) -> None:
    """Where weights meet float16, they must be near the reference. If not, the update is taken again with another."""
    stats.read()
    objective.group.check_intact()
    total = exact_sum([row.weight for row in stats.rows])
    if objective.reference(batch) and 0 < total < math.inf and objective.loss_scale.refit(total / batch.size):
        stats.ok, stats.retry = False, True
