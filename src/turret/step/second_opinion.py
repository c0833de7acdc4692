"""Have the chief run a tower again. Another loss means that it depends on more than its inputs and the model."""

import math
import pickle
from collections.abc import Generator, Iterator
from contextlib import suppress

import torch
from torch import nn

from turret import reachable, seeding
from turret.cluster.transport import shipping
from turret.data.source import Batch, Part
from turret.errors import listed, warn_once
from turret.state.places import Root, module_roots
from turret.step.metrics import Row
from turret.step.objective import ActiveObjective
from turret.step.towers import StepContext
from turret.tower.results import checked

_EXACTLY = 1e-5  # the relative difference of two losses that counts as none


def same_loss(one: float, other: float, model: nn.Module, precision: str | None, exact: bool) -> bool:
    """Whether two runs agree to rounding. Only on a GPU, outside `exact`, may they round differently."""
    weights = list(model.parameters())
    tolerance = _EXACTLY
    if any(weight.is_cuda for weight in weights) and not exact:
        tolerance = 2e-2 if precision or any(weight.element_size() < 4 for weight in weights) else 2e-3
    return _close(one, other, tolerance)


def _close(one: float, other: float, tolerance: float) -> bool:
    return math.isclose(one, other, rel_tol=tolerance, abs_tol=tolerance / 100) or math.isnan(one + other)


class SecondOpinion:
    """Made on every worker before the towers of one update, for use after their reports."""

    def __init__(self, objective: ActiveObjective, batch: Batch) -> None:
        self._objective = objective
        self._again: float | None = None  # stays so if the tower raises
        self._parts: dict[int, bytes] = {}  # each with its `context().state`; copies, as a tower may change its input
        for part in (*batch.parts[:1], *batch.parts[-1:]):
            with suppress(Exception):  # on a single worker, data need not be picklable
                self._parts[part.tower] = shipping.dumps((part, objective.carried.get(part.tower, {})))
        objective.towers.meetings = [] if objective.group.index == 0 else None

    def parts(self, at: StepContext, rows: list[Row]) -> Iterator[Part]:
        """On the chief, each part to give to `run_tower`, with all in place for that. Collective."""
        objective, towers = self._objective, self._objective.towers
        counted = [row for row in (rows[-1], rows[0]) if row.weight]
        # Of towers that gather, the first has had the others run in the middle of it.
        losses = {row.tower: float(row.loss) for row in (counted if towers.gathered else counted[:1])}
        told = objective.group.gather({tower: part for tower, part in self._parts.items() if tower in losses})
        for worker, parts in enumerate(told):
            for tower, message in parts.items():
                part, objective.carried[tower] = pickle.loads(message)
                outside = reachable.Record({Root("", "code", ""): objective.checked.binding.function})
                attributes, again = yield from self._again_for(part)
                if again is None or _close(losses[tower], again, _EXACTLY):
                    continue
                if same_loss(losses[tower], again, objective.state.model, objective.job.precision, objective.job.exact):
                    # It is rounding, unless both runs had the same kernels, and those give the same bits each time.
                    same_kernels = worker == 0 or (attributes and not torch.backends.cudnn.benchmark)
                    if not same_kernels or (yield from self._again_for(part))[1] != again:
                        continue
                variables = [reachable.spelled(each.path, each.key) for each in outside.differences()]
                record = objective.attributes_at_first
                earlier = [reachable.spelled(d.path, d.key) for d in (record.differences() if record else ())]
                warn_once(
                    objective.state.warned,
                    "second opinion",
                    f"Tower {tower} (`{objective.checked.title}`) gave the loss {losses[tower]:.7g} at step {at.step}, "
                    f"but {again:.7g} when the chief ran it again, so the result depends on the devices. "
                    + _cause(attributes, variables, earlier, worker),
                )
        towers.weights.exchange(None)  # they may be shared, or sharded

    def run_tower(self, part: Part) -> None:
        self._again = checked(self._objective.towers.call(part), read_weight=True)[0].item()

    def _again_for(self, part: Part) -> Generator[Part, None, tuple[list[str], float | None]]:
        """Have the part run, and leave no trace. Returns the attributes that had to be put back, and the loss."""
        objective, self._again = self._objective, None
        objective.buffers.reset()
        record = reachable.Record(module_roots(objective.state.model), code=False)
        try:
            with seeding.preserved(objective.group.device), objective.towers.replaying():
                yield part
        finally:
            objective.buffers.reset()
            reachable.undo(differences := record.differences())
        return [reachable.spelled(each.path, each.key) for each in differences], self._again


def _cause(attributes: list[str], variables: list[str], earlier: list[str], worker: int) -> str:
    if attributes:
        cause = (
            f"It writes {listed(attributes)}, which the next tower on the same worker then reads. Keep what a "
            "tower carries from batch to batch in turret.context().state, and what all share in a buffer."
        )
    elif variables:
        cause = (
            f"It changes the global {listed(variables)}, of which each worker has its own. Keep what a tower "
            "carries in turret.context().state, count with turret.context().step, and keep features on a module."
        )
    else:
        such = f", such as {listed(earlier)}" if earlier else ""
        cause = (
            "It may draw from a generator of its own: use torch's, NumPy's or Python's global one, which Turret "
            f"seeds. It may read an attribute that an earlier call set{such}: use a buffer, or turret.context().state."
        )
    if worker and not attributes:
        cause += (
            f" Or worker {worker} sees other globals: it imports modules afresh, without the script's patches. "
            "Pass such things in the model or the tower's closure."
        )
    return cause
