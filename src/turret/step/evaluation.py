"""Run the primary tower over data without training: for metrics, or for what it exposes."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any

import torch

from turret import seeding
from turret.cluster.group import WorkerGroup
from turret.cluster.transport import shipping
from turret.cluster.transport.shipping import Shipment
from turret.data.source import Part, Source
from turret.errors import TowerError, TurretError, logger
from turret.state.buffers import Buffers
from turret.state.job import Job
from turret.state.train_state import TrainState
from turret.step.joining import Joiner
from turret.step.metrics import Row, check_reductions, reduce_rows, take_numbers, with_numbers
from turret.step.towers import StepContext, Towers
from turret.strategies.weights import Weights
from turret.tower import modes
from turret.tower.capture import Capture, Finished
from turret.tower.carried import Carried
from turret.tower.results import checked, checked_weight, scalar
from turret.trees import map_tensors

_DIFFERENT_BATCHES = (
    "The workers' samplers drew different batches of the data to evaluate. Leave the sampler out, or have it draw "
    "from torch, NumPy or `random`, which Turret seeds."
)


class Evaluation:
    """One pass over a source, on all workers. It changes nothing, and its seeds are the same each time."""

    def __init__(
        self,
        job: Job,
        state: TrainState,
        group: WorkerGroup,
        buffers: Buffers,
        step: int,
        epoch: int,
        weights_shared: bool,
        weights: Weights,
    ) -> None:
        self._spectator = weights_shared and group.index > 0
        self._job = job
        self._model = state.model
        self._group = group
        self._buffers = buffers
        self._towers = Towers(job, state, group, job.primary.binding, buffers, weights=weights)
        self._at = StepContext(step, epoch, seeding.base(job.seed, "evaluation"), training=False)
        self._examples = 0
        self._carried: Carried = {}
        self._towers.carried = self._carried
        self._towers.watch_side_effects()

    def metrics(self, source: Source) -> dict[str, float]:
        """The loss and what the towers log, over all examples. A GPU's numbers are read at the end. Collective."""
        rows: list[Row] = []  # of the batch in hand
        batches, vectors = [], []

        def measure(part: Part) -> None:
            loss, weight, logs = checked(self._towers.call(part), read_weight=False)
            rows.append(Row(part.tower, weight, scalar("The loss", loss), 0.0, 0, logs))

        for _ in self._pass(source, measure):
            plain, on_gpu = take_numbers(rows, self._group.device.type == "cuda")
            batches.append(plain)
            vectors += [torch.stack(on_gpu)] if on_gpu else []
            rows.clear()
        numbers = iter(torch.cat(vectors).tolist() if vectors else ())
        told = self._group.exchange([list(map(tuple, with_numbers(plain, numbers))) for plain in batches])
        rows = [Row._make(row) for batch in zip(*told, strict=True) for worker in batch for row in worker]
        return self._group.agree(partial(self._reduced, rows))

    def _reduced(self, rows: list[Row]) -> dict[str, float]:
        check_reductions(rows)
        for row in rows:
            try:
                checked_weight(row.weight)
            except TurretError as error:
                self._towers.fail(row.tower, str(error))
                raise self._towers.failure or error from None
        return reduce_rows(rows)

    def outputs(self, source: Source, names: list[str]) -> dict[str, Any]:
        """On the chief, the exposed tensors of all examples, in order. Collective."""
        results: list[Shipment] = []  # of the batch in hand
        joiners: dict[str, Joiner] = {}

        def predict(part: Part) -> None:
            capture = Capture(names, stop=True)
            try:
                self._towers.call(part, capture)
            except Finished:
                found = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), capture.found)
                message, storages = shipping.pack(found, seeding.CPU)
                # A tensor within an object that is no tree has not been copied, and the next tower may write to it.
                results.append(Shipment(message, [storage.clone() for storage in storages]))
            else:
                raise capture.unknown()

        def join(found: dict[str, Any]) -> None:
            for name in dict.fromkeys(names):
                if name in joiners:
                    joiners[name].add(found[name])
                else:
                    joiners[name] = Joiner(name, found[name])

        for _ in self._pass(source, predict):
            for shipment in chain.from_iterable(self._group.gather(results)):
                join(shipping.unpack(shipment))
            results.clear()
        result = self._group.agree(lambda: {name: joiner.result() for name, joiner in joiners.items()})
        for name, value in result.items():
            if isinstance(value, torch.Tensor) and len(value) != self._examples:
                logger.warning(
                    "predict joined `%s` into %d rows for %d examples. Put examples along its first dimension.",
                    *(name, len(value), self._examples),
                )
        return result

    def _pass(self, source: Source, body: Callable[[Part], None]) -> Iterator[None]:
        """Run `body` for each part, and yield after each batch."""
        job, group, at = self._job, self._group, self._at
        reader = source.open(job.shard(group, "evaluation", training=False), 0, 0, {})
        evaluating = modes.evaluating(self._model, spectator=self._spectator, weights=self._towers.weights)
        with closing(reader), evaluating, seeding.preserved(group.device):
            group.barrier()
            while batch := reader.read():
                with self._buffers.preserved():
                    self._towers.run(batch.parts, at, torch.no_grad()(body))
                if len(set(self._towers.report(batch.checksum))) > 1:
                    raise group.together(TowerError(_DIFFERENT_BATCHES))
                yield
                at = at._replace(key=at.key + job.towers)
                self._examples += batch.size
                self._carried.update(self._towers.drafts)
                if batch.last:  # a stream would begin again
                    break
        if not self._examples:
            raise group.together(TurretError("`data` is empty. If it is a generator, it has been used up already."))
