"""Run the `generate` of `Rollouts` on one round's prompts."""

import pickle
from typing import Any, NamedTuple

import torch

from turret import seeding
from turret.data.source import Batch, MicroBatch, describe
from turret.distributed.group import WorkerGroup
from turret.distributed.transport import shipping
from turret.errors import TowerError, TurretError, refusal
from turret.objects.contents import fingerprint
from turret.objects.fields import SCALARS
from turret.objects.record import undo
from turret.objects.trees import branches, map_tensors
from turret.out_of_memory import is_out_of_memory, let_go
from turret.state.buffers import Buffers
from turret.state.job import Job
from turret.state.train_state import TrainState
from turret.step.generate_check import GenerateCheck
from turret.step.metrics import TowerMetrics, check_reductions, reduce_metrics
from turret.step.towers import StepContext, Towers
from turret.strategies.weights import Weights
from turret.tower import modes
from turret.tower.binding import sketch
from turret.tower.results import checked_logs

_DIFFERENT_PROMPTS = (
    "The workers' samplers drew different prompts. Have the sampler draw from torch, NumPy or `random`, which Turret "
    "seeds."
)


class Generated(NamedTuple):
    examples: list[Any]
    metrics: dict[str, float]


def on_host(examples: Any) -> list[Any]:
    """Return a host copy of what `generate` or `score` has returned, or raise if that is no list of examples."""
    if not isinstance(examples, list):
        raise TurretError(
            f"It returned {sketch(examples)}, but it must return a list with an item for each example. For the rows "
            "of tensors, that is list(zip(x, y))."
        )
    try:
        return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), examples)
    except RecursionError:
        raise TurretError("It returned an example that holds itself, or is nested too deep. Keep it flatter.") from None


def pickled(examples: list[Any]) -> bytes:
    try:
        return shipping.dumps(examples)
    except Exception as error:
        raise TurretError(
            f"Its examples cannot be pickled for other workers ({describe(error).splitlines()[0]}). Use numbers, "
            "strings, tensors, arrays, and lists, tuples and dicts of those."
        ) from None


def metrics_of_round(logged: list[TowerMetrics]) -> dict[str, float]:
    """Reduce what `generate` or `score` has logged."""
    check_reductions(logged)
    return {name: value for name, value in reduce_metrics(logged).items() if name != "loss"}


def logged_by(tower: int, logs: list[Any], weight: int) -> TowerMetrics:
    entries = [(name, how, float(value), float(share)) for name, how, value, share in checked_logs(logs, weight)]
    return TowerMetrics(tower, weight, 0.0, 0.0, 0, entries)


class Generation:
    """Generates rounds on all workers, and leaves the model as it was."""

    def __init__(self, job: Job, state: TrainState, group: WorkerGroup, buffers: Buffers, weights: Weights) -> None:
        assert job.primary.rollouts
        self._job, self._model, self._group, self._buffers, self._weights = job, state.model, group, buffers, weights
        self._binding = job.primary.rollouts.generate
        self._towers = Towers(job, state, group, self._binding, buffers, weights=weights)
        self._towers.watch_side_effects(group.size)
        self._results: list[tuple[TowerMetrics, list[Any] | bytes]] = []  # of this worker's latest towers
        self._is_checked = job.refuses("replay") and group.size > 1
        is_checker = self._is_checked and group.index == 1  # so that no side effect on the chief is doubled
        self._check = GenerateCheck(job, self._binding.function, state.model) if is_checker else None

    def run(self, prompts: Batch, at: StepContext) -> Generated:
        """Return, on the chief, the examples of all towers in order. Collective."""
        job, group, weights = self._job, self._group, self._weights
        self._at = at._replace(key=seeding.base(job.seed, "generate") + at.round * job.towers, training=False)
        with modes.evaluating(self._model, weights=weights), seeding.preserved(group.device), weights.unsharded():
            group.barrier()
            if self._check:
                self._check.begin()
            self._run_fitting(prompts)
            results = self._results
            if self._is_checked and not self._towers.gathered:
                self._replay(prompts.micro_batches)
        self._results = []
        every = [result for own in group.gather(results) for result in own]
        examples = [each for _, own in every for each in _unpickled(own)]
        return Generated(examples, group.agree(lambda: metrics_of_round([logged for logged, _ in every])))

    def _run_fitting(self, prompts: Batch) -> None:
        """Run all towers. If memory runs out beside the unsharded weights, run them again with sharded ones."""
        while True:
            self._run_towers(prompts.micro_batches)
            try:
                checksums = self._towers.report(prompts.checksum)
                break
            except TowerError as error:
                if not (is_out_of_memory(error) and self._weights.stop_unsharding()):
                    raise
                let_go(error)
        if len(set(checksums)) > 1:
            raise self._group.together(TowerError(_DIFFERENT_PROMPTS))

    def _run_towers(self, micro_batches: list[MicroBatch]) -> None:
        self._results = []
        with self._buffers.preserved():
            self._towers.run(micro_batches, self._at, self._generate)
            undo(self._towers.writes)
        self._results.sort(key=lambda result: result[0].tower)  # those that gather may end in any order

    @torch.no_grad()
    def _generate(self, prompts: MicroBatch) -> None:
        # A copy, since it may run again.
        output = self._towers.call(prompts._replace(data=map_tensors(torch.clone, prompts.data)))
        if self._towers.drafts.get(prompts.tower):
            raise TurretError("turret.context().state does not last from round to round. Keep such state in `score`.")
        examples, logged = on_host(output.result), logged_by(prompts.tower, output.logs, prompts.size)
        # An array or an object may be one that the next tower fills anew.
        is_pickled = self._group.index or (self._job.towers > 1 and not _is_own_copy(examples))
        self._results.append((logged, pickled(examples) if is_pickled else examples))

    def _replay(self, micro_batches: list[MicroBatch]) -> None:
        """Raise if the examples would depend on the devices. Collective."""
        first = self._results[:1]

        def is_repeated() -> bool:
            with self._towers.replaying({}):
                self._run_towers(micro_batches[:1])
            return _mark(self._results) == _mark(first)

        problem = self._check.problem(is_repeated) if self._check and first else None
        if problem := self._weights.exchange(problem)[1]:
            text = refusal("replay", f"In round {self._at.round}, `{self._binding.name}` {problem}")
            raise self._group.together(TowerError(text, step=self._at.step))


def _is_own_copy(tree: Any) -> bool:
    """Whether `on_host` has copied all of it that can change."""
    if isinstance(tree, torch.Tensor) or type(tree) in SCALARS:
        return True
    return (found := branches(tree)) is not None and all(map(_is_own_copy, found[1]))


def _unpickled(examples: list[Any] | bytes) -> list[Any]:
    return pickle.loads(examples) if isinstance(examples, bytes) else examples


def _mark(results: list[tuple[TowerMetrics, list[Any] | bytes]]) -> int:
    return fingerprint([_unpickled(examples) for _, examples in results])
