"""The one exchange of an update: each worker reports, and all draw the same `Stats` from the same reports."""

import math
from itertools import chain
from typing import Any, NamedTuple

import torch

from turret.cluster.group import WorkerGroup
from turret.cluster.transport.parcels import Label, Parcel
from turret.data.source import Batch
from turret.errors import TowerError, TurretError
from turret.gradients.summation import Gradients, Number, add_pieces, scale
from turret.state import hyper
from turret.state.buffers import Writes
from turret.step.metrics import Row, check_reductions, take_numbers, with_numbers
from turret.step.objective import ActiveObjective
from turret.step.stats import Stats, StepControl, nonfinite_error, verdict_on_device, verdict_on_host
from turret.step.towers import StepContext
from turret.strategies.base import Reduced


class Report(NamedTuple):
    """What a worker tells the others, all of which its host knows. It travels as a plain tuple."""

    rows: list[Any]  # with None for each number that is on a GPU
    reached: list[tuple[int, ...]]  # for each of its sums: the dense gradients in it
    note: Any  # the strategy's own
    nonfinite: tuple[int, int] | None  # tower and parameter, in a careful update
    tensors: tuple[Any, ...] | None  # its `_Labels`, if it has any tensors for the others
    batch_checksum: int
    signal: int
    control: tuple[Any, ...] | None  # from the chief, unless it calls the update off


class _Labels(NamedTuple):
    numbers: Label  # those of its rows that are on a GPU
    pieces: Label  # sparse gradients
    piece_indices: list[int]  # the parameter of each
    buffers: Label
    written: tuple[Any, ...] | None  # the rest of its `Writes`, from the first tower's worker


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
        self._numbers = Parcel.of([torch.stack(numbers)] if numbers else (), group)
        self._pieces = Parcel.of([piece for _, piece in pieces], group)
        self._buffers = Parcel.of(writes.tensors if writes else (), group)
        indices, written = [index for index, _ in pieces], writes and tuple(writes[:-1])
        self.labels = tuple(_Labels(self._numbers.label, self._pieces.label, indices, self._buffers.label, written))

    def deliver(self, labels: list[Any]) -> tuple[list[torch.Tensor], Gradients, Writes | None]:
        """Each worker's numbers, the sums of the sparse gradients, and the first tower's writes. Collective."""
        told: Any = _Labels._make(zip(*(each or ([], [], [], [], None) for each in labels), strict=True))
        vectors = self._numbers.deliver(told.numbers, self._group)
        pieces = self._pieces.deliver(told.pieces, self._group)
        sparse = add_pieces(zip(chain.from_iterable(told.piece_indices), pieces, strict=True)) if pieces else {}
        written = next(filter(None, told.written), None)
        return (
            vectors,
            sparse,
            written and Writes._make((*written, self._buffers.deliver(told.buffers, self._group))),
        )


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
    group, buffers, strategy = objective.group, objective.buffers, objective.reducer
    group.catch_up()  # a worker without a part has not yet, and others may still be reading what it last offered
    sums = objective.sums.finish()
    own_reached, nonfinite = sums.reached(), sums.nonfinite(rows) if careful else None
    note = strategy.offer(sums.dense)
    if batch.parts:  # any other worker may first have to take part in the towers' gathering
        strategy.start()
    writes = buffers.writes(compare=group.size > 1) if rows and rows[0].tower == batch.first and buffers else None
    plain_rows, numbers = take_numbers(rows, objective.on_gpu)
    tensors = _Tensors(group, numbers, sums.pieces, writes) if numbers or sums.pieces or writes else None
    own = Report(
        plain_rows,
        own_reached,
        note,
        nonfinite,
        tensors.labels if tensors else None,
        batch.checksum,
        group.signal,
        control and tuple(control),
    )
    told: Any = Report._make(zip(*objective.towers.report(tuple(own)), strict=True))  # an item per worker in each field
    strategy.start()
    control = _heed(objective, told)

    rows = list(map(Row._make, chain.from_iterable(told.rows)))
    try:
        check_reductions(rows)
    except TowerError as error:
        raise group.together(error) from None
    reached = tuple(chain.from_iterable(told.reached))
    vectors, sparse, writes = (
        (tensors or _Tensors(group, [], [], None)).deliver(told.tensors) if any(told.tensors) else ([], {}, None)
    )

    if careful or not rows:
        if at.captured and objective.on_gpu:
            torch.cuda.current_stream().synchronize()  # what is captured has then reached the host
        rows = with_numbers(rows, torch.cat(vectors).tolist()) if vectors else rows
        found = next(filter(None, told.nonfinite), None)
        gradient = found and (found[0], objective.plan.names[found[1]])
        verdict = verdict_on_host(rows, nonfinite_error(objective.checked.title, at.step, rows, gradient))
    else:
        verdict = verdict_on_device(rows, vectors, len(set(sparse).union(*reached)), group.device)

    factor = _factor(objective, batch, verdict.weight)
    if sparse:
        scale(sparse.values(), factor)
    reduced, rates = Reduced(reached, told.note, sparse, factor), hyper.learning_rates(objective.plan.optimizers)
    stats = Stats(rows, control, reduced, writes, rates, verdict.ok, verdict.readback, error=verdict.error)
    if objective.has_fp16_weights or (objective.towers.gathered and objective.job.precision == "fp16"):
        _check_range(objective, batch, stats)
    return stats


def _heed(objective: ActiveObjective, told: Any) -> StepControl:
    """Act on the chief's word, and on a signal to any worker."""
    group = objective.group
    if told.control[0] is None:
        raise group.together(CalledOffError())
    if len(set(told.batch_checksum)) > 1:
        raise group.together(
            TowerError(
                "The workers' samplers drew different batches. Have the sampler draw from torch, NumPy or "
                "`random`, which Turret seeds, or seed its own generator in a `set_epoch` method."
            )
        )
    control = StepControl._make(told.control[0])
    if control.hyper_parameters:
        for hyper_group, values in zip(objective.plan.groups, control.hyper_parameters, strict=False):
            hyper.assign(hyper_group, values)
    if signal := max(told.signal):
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
    total = sum(row.weight for row in stats.rows)
    if objective.reference(batch) and 0 < total < math.inf and objective.loss_scale.refit(total / batch.size):
        stats.ok, stats.retry = False, True
