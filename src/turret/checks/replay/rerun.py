"""Rerun one tower of the current update on this worker alone, and undo its side effects."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import torch

from turret import seeding
from turret.checks.replay.results import Result, Sketcher
from turret.checksums import checksum
from turret.data.source import MicroBatch
from turret.distributed.transport import shipping
from turret.gradients.transforms import Transform, are_built_in
from turret.objects.record import Difference, Record, redo, undo
from turret.objects.walking import is_writer
from turret.state.attributes import is_raised
from turret.state.places import tower_roots
from turret.step.objective import ActiveObjective
from turret.step.towers import StepContext


class Rerun(NamedTuple):
    result: Result | None  # None if the tower raised
    written: list[str]  # what it has changed outside the model
    is_undone: bool  # whether all of that has been put back
    counts: list[Difference]  # those of these changes that the next call would change again, as to a counter


def packed(objective: ActiveObjective, micro_batch: MicroBatch) -> bytes | None:
    """A copy of a tower's input and its `context().state`, taken before it runs, since it may change them."""
    try:
        return shipping.dumps((micro_batch, objective.carried.get(micro_batch.tower, {})))
    except Exception:  # on a single worker, data need not be picklable
        return None


def rerun(
    objective: ActiveObjective,
    at: StepContext,
    message: bytes,
    *,
    attributes: Sequence[Difference] = (),
    backward: bool = True,
) -> Rerun:
    """Rerun the tower in `message`, from `packed`, on the model from before the update plus these `attributes`.

    Whatever this worker's towers have written outside the model stays in view, so a result that depends on it differs.
    """
    micro_batch, carried = pickle.loads(message)
    towers, losses = objective.towers, list[float]()
    sketcher = Sketcher(objective.plan.parameters if backward else (), micro_batch.tower)

    def body(micro_batch: MicroBatch) -> None:
        loss, weight, _ = towers.forward(micro_batch, read_weight=True)
        losses.append(loss.item())
        if backward:
            objective.gradient_sum.backward_only(loss, weight, towers.gatherers.get(micro_batch.tower))

    record = Record(tower_roots(objective.job, objective.state), is_writer)
    try:
        undo(towers.writes)
        redo(list(attributes))
        objective.buffers.reset()
        with (
            seeding.preserved(objective.group.device),
            sketcher.listening(),
            _dropping_gradients(objective),
            towers.replaying({micro_batch.tower: carried}),
        ):
            towers.run([micro_batch], at._replace(captured=None), body)
            has_failed = towers.failure is not None or not losses
    finally:
        objective.buffers.reset()
        undo(changes := [each.kept() for each in record.differences()])
    written = [
        str(each)
        for each in changes
        if each.path[0].kind == "code" or "__class__" in each.path or not each.can_be_undone
    ]
    is_undone = all(each.can_be_undone for each in changes)
    counts = [each for each in changes if is_undone and each.path[0].kind == "code" and not is_raised(each)]
    return Rerun(None if has_failed else sketcher.result(losses[0]), written, is_undone, counts)


def transform_with_a_memory(objective: ActiveObjective) -> str | None:
    """The name of one of the `tower_grad_transforms` whose result depends on the gradients that it has had before."""
    plan, device = objective.plan, objective.group.device

    def result(transform: Transform, scale: float) -> int:
        seeding.seed_all(0, device)
        gradients = {
            name: scale * torch.randn(p.shape, dtype=p.dtype, device=device)
            for name, p in zip(plan.names, plan.parameters, strict=True)
        }
        return checksum(transform(gradients) or gradients)

    for transform in (each for each in objective.checked.tower_grad_transforms if not are_built_in([each])):
        record = Record({("transform",): transform}, is_writer, known=objective.state.model.modules())
        with suppress(Exception), seeding.preserved(device), torch.no_grad():
            try:
                first = result(transform, 1)
                if record.differences() and result(transform, 10) and result(transform, 1) != first:
                    return getattr(transform, "__name__", type(transform).__name__)
            finally:
                record.undo()
    return None


@contextmanager
def _dropping_gradients(objective: ActiveObjective) -> Iterator[None]:
    """Drop each gradient as soon as it is computed, so that a second full set of gradients is never held."""
    with ExitStack() as stack:
        for parameter in objective.plan.parameters:
            stack.callback(setattr, parameter, "grad", None)
            stack.callback(parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None)).remove)
        yield
