"""The replay of one update: each worker but the chief runs a tower of the worker before it, and they compare."""

import pickle
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import NamedTuple

import torch

from turret.checks.replay import causes, results
from turret.checks.replay.causes import Finding
from turret.checks.replay.rerun import packed, rerun, transform_with_a_memory
from turret.checks.replay.results import Result, Sketcher, Tolerance
from turret.data import memory
from turret.data.source import Batch
from turret.distributed.transport import shipping
from turret.errors import TowerError, refusal, warn_once
from turret.state.places import iterators_in, tower_roots
from turret.step.metrics import TowerMetrics
from turret.step.objective import ActiveObjective
from turret.step.stats import Stats, StepControl
from turret.step.towers import StepContext
from turret.step.update import update

FIRST_STEP = 2  # the first step at which a tower could read what an earlier step has left
INTERVAL = 200  # steps
_REPEATS = 8  # reruns of a tower whose result differs, to see whether it is random


def is_due(objective: ActiveObjective, step: int, repeat: int) -> bool:
    state = objective.state
    if not objective.job.refuses("replay") or objective.name in state.unrepeatable:
        return False
    is_first = step >= FIRST_STEP and objective.name in state.unchecked
    is_needed = objective.group.size > 1 or bool(objective.towers.writes)
    return is_first or (is_needed and repeat == 0 and step % (INTERVAL * objective.checked.every) == 0)


class _Sample(NamedTuple):
    """One tower's input and result, which its worker sends to another for the replay."""

    worker: int
    tower: int
    message: bytes
    result: Result


def _vary(first: Result | None, more: Iterable[Result | None], within: Tolerance, floor: float) -> bool:
    return any(not (first and each and results.agree(first, each, within, floor)) for each in more)


class Replay:
    """One attempt at an update that is checked by a replay. Every worker makes one."""

    def __init__(self, objective: ActiveObjective, batch: Batch, step: int) -> None:
        self._objective, self._batch, self._group = objective, batch, objective.group
        turn = -1 if self._group.size == 1 else step // INTERVAL % max(len(batch.micro_batches), 1)
        self._micro_batch = batch.micro_batches[turn] if batch.micro_batches else None
        self._message = self._micro_batch and packed(objective, self._micro_batch)
        self._sketcher = Sketcher(objective.plan.parameters, self._micro_batch.tower if self._micro_batch else -1)

    def update(self, at: StepContext, control: Callable[[], StepControl | None]) -> Stats:
        """Make the update, but raise before it changes the model unless its towers can be repeated. Collective."""
        objective, listening = self._objective, ExitStack()

        def check(at: StepContext, own_metrics: list[TowerMetrics]) -> None:
            listening.close()
            self._check_alone(at) if self._group.size == 1 else self._check_ring(at, own_metrics)
            objective.towers.meetings = None  # which frees them before the optimizer's step

        objective.towers.meetings = []  # so that a tower that gathers can run again by itself
        try:
            with listening:
                if self._group.size > 1:
                    listening.enter_context(self._sketcher.listening())
                return update(objective, self._batch, at, control, synchronous=True, check=check)
        finally:
            objective.towers.meetings = None

    def _check_alone(self, at: StepContext) -> None:
        """With one worker, check only that no tower's loss depends on attributes that an earlier tower wrote."""
        objective, attributes = self._objective, self._objective.towers.attributes
        if not (attributes and self._message and (names := attributes.unequal())):
            return
        first, last = attributes.kept, attributes.last or []
        one, other = (
            rerun(objective, at, self._message, attributes=each, backward=False).result for each in (first, last)
        )
        within = self._tolerance().loss
        if one and other and not results.same_loss(one.loss, other.loss, within):
            again = rerun(objective, at, self._message, attributes=first, backward=False).result
            if again and results.same_loss(one.loss, again.loss, within):  # or it is random
                raise self._refusal(at, f"The loss of `{objective.checked.title}` {causes.of_attributes(names)}")

    def _check_ring(self, at: StepContext, tower_metrics: list[TowerMetrics]) -> None:
        objective, group = self._objective, self._group
        row = next((row for row in tower_metrics if self._micro_batch and row.tower == self._micro_batch.tower), None)
        own = None
        if row and self._message and float(row.weight) > 0:
            own = _Sample(group.index, row.tower, self._message, self._sketcher.result(float(row.loss)))
        for worker, sample in enumerate(group.gather(own)[:-1], 1):
            group.send(worker, sample and tuple(sample))
        theirs = group.receive(0) if group.index else None
        finding = self._compare(at, _Sample._make(theirs)) if theirs else None
        # Exchange through `weights`, since the replay may need shared or sharded weights from waiting workers.
        told = objective.towers.weights.exchange(finding and tuple(finding))
        findings = [Finding._make(each) for each in told if each]
        if failed := next((each for each in findings if not each.agrees), None):
            self._explain(at, own, failed, findings)
            return
        is_due = objective.checked.tower_grad_transforms and not objective.last_agreed
        if is_due and (name := group.exchange(transform_with_a_memory(objective) if group.index == 1 else None)[1]):
            raise self._refusal(at, causes.TRANSFORM.format(name))
        objective.last_agreed = at.step

    def _compare(self, at: StepContext, sample: _Sample) -> Finding:
        objective, (micro_batch, carried) = self._objective, pickle.loads(sample.message)
        source, shard = objective.checked.source, objective.job.shard(self._group, objective.name)
        loaded = memory.load_again(source, shard, self._batch.example_ids, micro_batch)
        message = shipping.dumps((loaded.micro_batch, carried))
        again = rerun(objective, at, message)
        within, floor = self._tolerance(), objective.largest_gradient / 10
        objective.largest_gradient = max(objective.largest_gradient, sample.result.size)
        finding = Finding(sample.worker, self._group.index, sample.tower, data=loaded.cause)
        if again.result and results.agree(sample.result, again.result, within, floor):
            objective.has_agreed_closely |= results.gap(sample.result, again.result, floor)[0] < 1e-5
            if again.counts and not objective.last_agreed:  # two workers' counters may be equal by chance
                later = rerun(objective, at, message, attributes=again.counts).result
                if not (later and results.agree(sample.result, later, within, floor)):
                    how = causes.describe(sample.result, later, within, floor, objective.plan.names)
                    return finding._replace(how=how, written=again.written)
            return finding._replace(agrees=not loaded.is_random, is_random=loaded.is_random)
        more, first = (rerun(objective, at, message).result for _ in range(_REPEATS)), again.result
        iterators = iterators_in(objective.job, tower_roots(objective.job, objective.state))
        is_random = bool(first and again.is_undone and not iterators) and _vary(first, more, within, floor)
        how = causes.describe(sample.result, first, within, floor, objective.plan.names)
        return finding._replace(how=how, written=again.written + iterators, is_random=is_random)

    def _explain(self, at: StepContext, own: _Sample | None, failed: Finding, findings: list[Finding]) -> None:
        """Raise, unless the tower or its data draws unseeded random numbers, which bias nothing. Collective."""
        objective, group = self._objective, self._group
        is_random = failed.is_random
        if is_random and not failed.data and objective.last_agreed:  # or one device has begun to give noise
            is_random = any(objective.towers.weights.exchange(group.index == failed.owner and self._is_random(at, own)))
        title = f"Tower {failed.tower} (`{objective.checked.title}`)"
        if is_random:
            advice = causes.ENTROPY.format(f"The data of {title[0].lower()}{title[1:]}" if failed.data else title)
            if objective.job.exact:
                raise self._refusal(at, f"{advice} That rules out `exact`.")
            objective.state.unrepeatable.add(objective.name)
            if group.index == 0:
                warn_once(objective.state.warned, "entropy", advice)
            return
        is_party = group.index in (failed.owner, failed.replayer)
        told = group.exchange((str(group.device), causes.marks(objective.job, objective.state) if is_party else {}))
        devices, marks = zip(*told, strict=True)
        cause = causes.find(failed, findings, devices, marks[failed.owner], marks[failed.replayer])
        since = causes.OTHER_KIND if objective.job.exact and not failed.data else ""
        since = f" The workers last agreed at step {objective.last_agreed}." if objective.last_agreed else since
        raise self._refusal(at, f"At step {at.step}, {title[0].lower()}{title[1:]} {cause}{since}", failed.tower)

    def _is_random(self, at: StepContext, own: _Sample | None) -> bool:
        assert own is not None
        within = self._tolerance()
        more = (rerun(self._objective, at, own.message).result for _ in range(_REPEATS))
        return _vary(own.result, more, within, 0.0)

    def _has_same_kernels(self) -> bool:
        """Whether all workers run the same kernels. A compiler, cuDNN or another machine's CPU may pick others."""
        job, group = self._objective.job, self._group
        if group.size == 1 or (group.device.type == "cpu" and group.one_host and not job.compile):
            return True
        return self._objective.has_agreed_closely and not (job.compile or torch.backends.cudnn.benchmark)

    def _tolerance(self) -> Tolerance:
        job, model = self._objective.job, self._objective.state.model
        if job.exact:  # which promises the same bits
            return Tolerance(0.0, 0.0)
        return results.tolerance(model, job.precision, same_kernels=self._has_same_kernels())

    def _refusal(self, at: StepContext, message: str, tower: int | None = None) -> TowerError:
        self._objective.state.stale = text = refusal("replay", message)
        return self._group.together(TowerError(text, tower=tower, step=at.step))
