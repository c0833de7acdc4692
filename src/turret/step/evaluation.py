"""Run the primary tower over data without training: for metrics, or for what it exposes."""

import pickle
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
import torch

from turret import seeding
from turret.cluster.group import WorkerGroup
from turret.cluster.transport import shipping
from turret.data.source import Part, Source
from turret.errors import TowerError, TurretError, logger
from turret.state.buffers import Buffers
from turret.state.job import Job
from turret.step.metrics import Totals
from turret.step.towers import Runner, StepContext, to_host
from turret.tower import modes
from turret.tower.capture import Capture, Finished
from turret.tower.results import checked_logs, loss_and_weight, scalar
from turret.trees import branches, map_tensors

_DIFFERENT_BATCHES = (
    "The workers' samplers drew different batches of the data to evaluate. Leave the sampler out, or have it draw "
    "from torch, NumPy or `random`, which Turret seeds."
)


class Evaluation:
    """One pass over a source, on all workers. It changes nothing, and its seeds are the same each time."""

    def __init__(
        self, job: Job, group: WorkerGroup, source: Source, step: int, epoch: int, weights_shared: bool
    ) -> None:
        self._spectator = weights_shared and group.index > 0
        self._job = job
        self._group = group
        self._source = source
        self._buffers = Buffers(job.model)
        self._runner = Runner(job, group, job.primary.binding, self._buffers)
        self._moment = StepContext(step, epoch, seeding.base(job.seed, "evaluation"), training=False)
        self._results: list[Any] = []
        self._outputs: list[str] = []

    def metrics(self) -> dict[str, float]:
        """The loss and what the towers log, over all examples. Collective."""
        totals = Totals()
        rows = list(self._pass())
        try:
            totals.add(rows)
        except TowerError as error:
            raise self._group.together(error) from None
        return {"loss": float("nan")} | totals.result()

    def outputs(self, names: list[str]) -> dict[str, Any]:
        """On the chief, the exposed tensors of all examples, in order. Collective."""
        self._outputs = names
        found = [pickle.loads(result) for _, result in self._pass() if self._group.index == 0]
        result = self._group.agree(lambda: {name: joined(name, [f[name] for f in found]) for name in names if found})
        for name, value in result.items():
            if isinstance(value, torch.Tensor) and len(value) != self._examples:
                logger.warning(
                    "predict joined `%s` into %d rows for %d examples. Put examples along its first dimension.",
                    *(name, len(value), self._examples),
                )
        return result

    def _pass(self) -> Iterator[Any]:
        job, group, moment = self._job, self._group, self._moment
        self._buffers.save()
        reader = self._source.open(job.place(group, "evaluation", training=False), 0, 0, {})
        self._examples = 0
        with closing(reader), modes.evaluating(job.model, spectator=self._spectator), seeding.preserved(group.device):
            group.barrier()
            while batch := reader.read():
                self._results = []
                try:
                    self._runner.run(batch.parts, moment, self._predict if self._outputs else self._measure)
                finally:
                    self._buffers.reset()
                if not self._outputs:
                    to_host(self._results + [entry for row in self._results for entry in row[3]])
                for mark, results in self._runner.report((batch.mark, sorted(self._results))):
                    if mark != batch.mark:
                        raise group.together(TowerError(_DIFFERENT_BATCHES))
                    yield from results
                moment = moment._replace(key=moment.key + job.towers)
                self._examples += batch.size
        if not self._examples:
            raise group.together(TurretError("`data` is empty. If it is a generator, it has been used up already."))

    def _measure(self, part: Part) -> None:
        with torch.no_grad():
            result, logs = self._runner.forward(part)
        loss, weight = loss_and_weight(result, part.size)
        self._results.append([part.tower, weight, scalar("The loss", loss), checked_logs(logs, weight)])

    def _predict(self, part: Part) -> None:
        capture = Capture(self._outputs, stop=True)
        try:
            with torch.no_grad():
                self._runner.forward(part, capture, partial_batch=True)
        except Finished:
            found = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), capture.found)
            self._results.append([part.tower, shipping.dumps(found)])
        else:
            raise capture.unknown()


def joined(name: str, pieces: list[Any], *, top: bool = False) -> Any:
    """Concatenate the towers' values of one thing. A list holds examples, unless it is a whole batch's `top`."""
    first = pieces[0]
    if isinstance(first, torch.Tensor):
        shapes = sorted({tuple(piece.shape[1:]) for piece in pieces})
        if len(shapes) > 1:
            raise TurretError(
                f"Cannot join the towers' `{name}`, whose rows have different shapes, such as {shapes[0]} and "
                f"{shapes[1]}. Pad it to one shape before exposing it, or expose a list with an item per example."
            )
        return torch.cat(pieces) if first.dim() else torch.stack(pieces)
    if isinstance(first, np.ndarray) and len({piece.shape[1:] for piece in pieces}) == 1:
        return np.concatenate(pieces) if first.ndim else np.stack(pieces)
    if isinstance(first, list) and not top:
        return [item for piece in pieces for item in piece]
    found = branches(first)
    if found is None:
        return pieces
    columns = zip(*((branches(piece) or found)[1] for piece in pieces), strict=True)
    return found[2]([joined(name, list(column)) for column in columns])
