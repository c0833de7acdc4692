"""Run a tower over data without training: for metrics, or for what it exposes."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from turret import seeding
from turret.data.source import MicroBatch, Source
from turret.distributed.group import WorkerGroup
from turret.distributed.transport import shipping
from turret.distributed.transport.shipping import Serialized
from turret.errors import TowerError, TurretError, listed, logger
from turret.objects.trees import branches, map_tensors
from turret.state import generators
from turret.state.attributes import Attributes
from turret.state.buffers import Buffers
from turret.state.job import Job
from turret.state.train_state import TrainState
from turret.step.joining import Joiner
from turret.step.metrics import TowerMetrics, check_reductions, reduce_metrics, take_numbers, with_numbers
from turret.step.reordering import Exposed, in_data_order
from turret.step.scoring import Scores, Scoring
from turret.step.towers import StepContext, Towers
from turret.strategies.weights import Weights
from turret.tower import modes
from turret.tower.binding import Binding
from turret.tower.capture import Capture, Finished
from turret.tower.carried import Carried
from turret.tower.context import outside_towers
from turret.tower.results import checked, checked_weight, scalar

_NO_LOSS = torch.zeros((), device="cpu")
_DIFFERENT_BATCHES = (
    "The workers' samplers drew different batches of the data to evaluate. Leave the sampler out, or have it draw "
    "from torch, NumPy or `random`, which Turret seeds. With a function as `lengths`, so must the dataset."
)


class Request(NamedTuple):
    """What the chief asks of an evaluation."""

    source: Source
    step: int
    epoch: int
    exposed: list[str]  # the names whose values the chief wants
    predicts: bool = False  # whether it wants only those values, and no metrics
    tower: Binding | None = None  # in place of the primary one
    seed: int | None = None  # in place of the job's


class Evaluation:
    """One pass over a source, on all workers. It changes nothing, and its seeds are the same each time."""

    def __init__(
        self,
        job: Job,
        state: TrainState,
        group: WorkerGroup,
        buffers: Buffers,
        request: Request,
        weights: Weights,
    ) -> None:
        self._job = job
        self._seed = job.seed if request.seed is None else request.seed
        self._model = state.model
        self._group = group
        self._buffers = buffers
        self._request = request
        self._binding = request.tower or job.primary.binding
        self._towers = Towers(job, state, group, self._binding, buffers, weights=weights)
        self._at = StepContext(request.step, request.epoch, seeding.base(self._seed, "evaluation"), training=False)
        self._examples = 0
        self._carried: Carried = {}
        self._towers.carried = self._carried
        self._towers.watch_side_effects(group.size)

    def metrics(self, scoring: Scoring | None) -> Scores:
        """Return the loss and logged metrics over all examples. A GPU's numbers are read at the end. Collective.

        The chief gives what the towers expose to its `scoring`.
        """
        tower_metrics: list[TowerMetrics] = []  # of the current batch
        exposed: list[Serialized] = []  # likewise
        batches: list[list[Any]] = []
        vectors: list[torch.Tensor] = []
        has_loss: set[bool] = set()
        names = self._request.exposed

        def measure(micro_batch: MicroBatch) -> None:
            capture = Capture(names) if names else None
            output = self._towers.call(micro_batch, capture)
            has_loss.add(is_loss := output.result is not None or self._request.tower is None)
            loss, weight, logs = checked(output if is_loss else output._replace(result=_NO_LOSS), read_weight=False)
            tower_metrics.append(TowerMetrics(micro_batch.tower, weight, scalar("The loss", loss), 0.0, 0, logs))
            if capture and len(capture.found) < len(names):
                raise capture.unknown()
            if capture and (twice := [name for name in names if capture.seen.count(name) > 1]):
                raise TurretError(
                    f"It exposed {listed(twice)} more than once, but a scorer gets one value from each tower. Collect "
                    "the examples in a list or a tensor, and expose that."
                )
            exposed.extend([_packed(capture.found, micro_batch)] if capture else ())

        def end_batch() -> None:
            plain, on_gpu = take_numbers(tower_metrics, self._group.device.type == "cuda")
            batches.append(plain)
            vectors.extend([torch.stack(on_gpu)] if on_gpu else ())
            tower_metrics.clear()
            if names:
                self._hand_over(exposed, scoring.add if scoring else None)

        self._pass(measure, end_batch)
        numbers = iter(torch.cat(vectors).tolist() if vectors else ())
        own = [list(map(tuple, with_numbers(plain, numbers))) for plain in batches]
        told, kinds = zip(*self._group.exchange((own, has_loss)), strict=True)
        tower_metrics = [
            TowerMetrics._make(row) for batch in zip(*told, strict=True) for worker in batch for row in worker
        ]
        return self._group.agree(partial(self._reduced, tower_metrics, set().union(*kinds)))

    def _reduced(self, tower_metrics: list[TowerMetrics], has_loss: set[bool]) -> Scores:
        if len(has_loss) > 1:
            raise TowerError("The tower returned a loss for some batches and None for others. Do one or the other.")
        check_reductions(tower_metrics)
        for row in tower_metrics:
            try:
                checked_weight(row.weight)
            except TurretError as error:
                self._towers.fail(row.tower, str(error))
                raise self._towers.failure or error from None
        scores = Scores(reduce_metrics(tower_metrics))
        scores.weightless = frozenset(name for row in tower_metrics for name, *_ in row.logs if name not in scores)
        if False in has_loss:
            del scores["loss"]
        return scores

    def _hand_over(self, exposed: list[Serialized], take: Callable[[list[Exposed]], None] | None) -> None:
        """Have the chief `take` what each tower of a batch has exposed. Collective."""
        serialized_batches = list(chain.from_iterable(self._group.gather(exposed)))
        exposed.clear()
        self._group.agree(
            lambda: (
                take([shipping.unpack(each) for each in serialized_batches]) if take and serialized_batches else None
            )
        )

    def outputs(self) -> dict[str, Any]:
        """Return, on the chief, the exposed tensors of all examples, in order. Collective."""
        exposed: list[Serialized] = []  # of the current batch
        joiners: dict[str, Joiner] = {}
        names = self._request.exposed
        axes: dict[str, set[int]] = {}  # of each array, those that were always as long as the tower's slice

        def predict(micro_batch: MicroBatch) -> None:
            capture = Capture(names, stop=True)
            try:
                self._towers.call(micro_batch, capture)
            except Finished:
                exposed.append(_packed(capture.found, micro_batch))
                for name, shape in (each for found in capture.found.items() for each in _shapes(*found)):
                    fitting = {axis for axis, length in enumerate(shape) if length == micro_batch.size}
                    axes[name] = axes.get(name, fitting) & fitting
            else:
                raise capture.unknown()

        def join(towers: list[Exposed]) -> None:
            for name in dict.fromkeys(names):
                for piece in in_data_order(name, towers):
                    if name in joiners:
                        joiners[name].add(piece)
                    else:
                        joiners[name] = Joiner(name, piece)

        self._pass(predict, partial(self._hand_over, exposed, join))
        self._group.agree(partial(_check_axes, self._group.exchange(axes)))
        result = self._group.agree(lambda: {name: joiner.result() for name, joiner in joiners.items()})
        for name, value in result.items():
            if isinstance(value, torch.Tensor) and len(value) != self._examples:
                logger.warning(
                    "predict joined `%s` into %d rows for %d examples. To keep them apart, expose a list of examples.",
                    *(name, len(value), self._examples),
                )
        return result

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """Restore the model's attributes afterwards, so that training does not depend on when it was evaluated."""
        attributes = self._towers.attributes and Attributes(self._model, self._binding.function)
        source, request = self._request.source, self._request
        is_known = any(each is source.dataset for each in self._job.kept_data) or not source.runs_user_code
        try:
            with generators.also_seeding(None if is_known else source.given, request.tower and request.tower.function):
                yield
        finally:
            if attributes:
                attributes.reset()

    def _pass(self, body: Callable[[MicroBatch], None], end_batch: Callable[[], None]) -> None:
        """Run `body` for each micro-batch."""
        job, group, at, source = self._job, self._group, self._at, self._request.source
        reader = source.open(replace(job.shard(group, "evaluation", training=False), seed=self._seed), 0, 0, {})
        evaluating = modes.evaluating(self._model, weights=self._towers.weights)
        with self._leaving_no_trace(), outside_towers(), closing(reader), evaluating, seeding.preserved(group.device):
            group.barrier()
            while batch := reader.read():
                with self._buffers.preserved():
                    self._towers.run(batch.micro_batches, at, torch.no_grad()(body))
                if len(set(self._towers.report(batch.checksum))) > 1:
                    raise group.together(TowerError(_DIFFERENT_BATCHES))
                end_batch()
                at = at._replace(key=at.key + job.towers)
                self._examples += batch.size
                self._carried.update(self._towers.drafts)
                if batch.last:  # a stream would begin again
                    break
        if not self._examples:
            raise group.together(TurretError("`data` is empty. If it is a generator, it has been used up already."))


def _shapes(name: str, value: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield the name and shape of each part of an exposed value. A list counts as a first dimension."""
    if isinstance(value, torch.Tensor | np.ndarray):
        yield from [] if getattr(value, "is_nested", False) else [(name, tuple(value.shape))]
    elif isinstance(value, list):
        yield name, (len(value), *next((shape for item in value[:1] for _, shape in _shapes(name, item)), ()))
    elif found := branches(value):
        for key, child in zip(found[0], found[1], strict=True):
            yield from _shapes(f"{name}[{key!r}]", child)


def _check_axes(by_worker: list[dict[str, set[int]]]) -> None:
    """Refuse an output whose examples lie along another dimension than the first, along which it is joined."""
    for name in dict.fromkeys(chain.from_iterable(by_worker)):
        axes = set.intersection(*(own[name] for own in by_worker if name in own))
        if axes and 0 not in axes:
            raise TurretError(
                f"predict joins the towers' `{name}` along its first dimension, but its examples seem to lie along "
                f"dimension {min(axes)}. Expose it as a tensor with movedim({min(axes)}, 0), or as a list with an "
                "item per example."
            )


def _packed(found: dict[str, Any], micro_batch: MicroBatch) -> Serialized:
    """Serialize a host copy of one tower's exposed values."""
    found = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), _with_lists(found, micro_batch.size))
    message, storages = shipping.pack(Exposed(found, micro_batch.rows), seeding.CPU)
    # A tensor within an object that is no tree has not been copied, and the next tower may write to it.
    return Serialized(message, [storage.clone() for storage in storages])


def _with_lists(value: Any, examples: int) -> Any:
    """Turn each tuple with one string per example into a list. torch collates strings into such tuples."""
    if type(value) is tuple and len(value) == examples and all(isinstance(item, str | bytes) for item in value):
        return list(value)
    found = None if isinstance(value, list) else branches(value)
    return found[2]([_with_lists(child, examples) for child in found[1]]) if found else value
