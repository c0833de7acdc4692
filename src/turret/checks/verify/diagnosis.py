"""Check that cutting a batch into towers leaves its gradient alone, and if not, find out why."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import nn

from turret import seeding
from turret.checks.replay.results import same_loss, tolerance
from turret.checks.verify.trial import Trial, trial
from turret.checksums import checksum
from turret.data.source import MicroBatch
from turret.distributed.group import WorkerGroup
from turret.errors import TurretError, listed
from turret.objects.assignments import Root
from turret.objects.record import Record
from turret.objects.trees import map_tensors
from turret.objects.walking import is_writer
from turret.state.job import CheckedObjective, Job
from turret.state.places import tower_roots
from turret.state.train_state import TrainState
from turret.step.joining import joined
from turret.step.towers import StepContext
from turret.tensors import same_bits
from turret.torch_internals import BatchNorm, InstanceNorm
from turret.tower import modes
from turret.tower.batch_norm import SyncedBatchNorm


@dataclass(frozen=True)
class Report:
    """What `verify` found. Printing it gives a few plain lines."""

    ok: bool | None  # None if it cannot judge
    cause: str | None  # the likeliest, such as "loss weight"
    difference: float  # between the cut and the uncut gradient, relative to the uncut one's norm
    text: str

    def __str__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        return bool(self.ok)


@contextmanager
def _frozen(layers: list[nn.Module]) -> Iterator[None]:
    before = [(layer, layer.training) for layer in layers]
    for layer in layers:
        layer.training = False
    try:
        yield
    finally:
        for layer, training in before:
            layer.training = training


def _distance(one: torch.Tensor, reference: torch.Tensor) -> float:
    return float((one - reference).norm() / reference.norm().clamp(min=1e-30))


class _Check:
    """One objective's batch, cut and uncut."""

    def __init__(self, job: Job, state: TrainState, objective: CheckedObjective, device: torch.device) -> None:
        if job.towers == 1 and not objective.source.depends_on_towers:
            job = replace(job, towers=2)  # as on two devices; one tower would pass whatever it did
        self._job = replace(job, exact=False, precision=None, compile=False)
        self._objective = replace(objective, tower_grad_transforms=())
        self._state = state
        self._device = device
        self._at = StepContext(state.step + 1, state.epochs + 1, seeding.base(job.seed, "verify"), stride=0)
        self._cut = objective.source.sample(job.shard(WorkerGroup(device), objective.name))
        again = objective.source.sample(job.shard(WorkerGroup(device), objective.name))
        self._data_repeats = checksum(again) == checksum(self._cut)
        if not self._cut:
            raise TurretError("`data` has no batch to verify with.")
        self._size = sum(micro_batch.size for micro_batch in self._cut)
        if objective.source.depends_on_towers and not any(micro_batch.failure for micro_batch in self._cut):
            self._uncut = [
                MicroBatch(0, 0, self._size, joined("batch", [micro_batch.data for micro_batch in self._cut], top=True))
            ]
        else:
            self._uncut = objective.source.sample(replace(job, towers=1).shard(WorkerGroup(device), objective.name))
        narrow = any(parameter.element_size() < 4 for parameter in state.model.parameters())
        self._tolerance = 5e-2 if narrow else 1e-2 if device.type == "cuda" else 2e-4  # TF32 is coarse

    @property
    def first_micro_batch(self) -> MicroBatch:
        return self._cut[0]

    def _run(self, cut: bool, key: int = 0, leaky: bool = False) -> Trial:
        job = self._job if cut else replace(self._job, towers=1)
        at = self._at._replace(key=self._at.key + key)
        micro_batches = [
            micro_batch._replace(data=map_tensors(torch.clone, micro_batch.data))
            for micro_batch in (self._cut if cut else self._uncut)
        ]
        return trial(job, self._state, self._objective, micro_batches, at, self._device, leaky=leaky)

    def report(self) -> Report:
        outside = Record({Root("", "code", ""): self._objective.binding.function}, is_writer)
        cut, uncut = self._run(True), self._run(False)
        if cut.attributes and not cut.written:  # a cache does no harm, unless a later tower reads what it holds
            leaky = self._run(True, leaky=True)
            if leaky.failure or _distance(cut.gradient, leaky.gradient) > self._tolerance:
                cut = cut._replace(written=cut.attributes)
        difference = _distance(cut.gradient, uncut.gradient)
        name = self._objective.title
        head = (
            f"`{name}`: the gradient of {self._size} examples in {self._job.towers} tower(s) differs from the "
            f"uncut batch's by {difference:.1e} of its norm."
        )
        findings = self._written(cut, uncut)
        is_comparable = 0 < uncut.gradient.norm() < math.inf
        if not cut.written and not (is_comparable and difference <= self._tolerance):
            if not (unrepeatable := self._unrepeatable(cut, outside)) and (reason := self._randomness(cut, uncut)):
                if not findings:
                    return Report(None, "randomness", difference, f"Cannot judge `{name}`. {reason}")
            elif not is_comparable:
                advice = "On this batch the gradient is zero or not finite, so there is nothing to compare."
                findings = [("no gradient", advice), *findings]
            else:
                findings = (unrepeatable or self._explain(cut, uncut)) + findings
        if not findings:
            return Report(True, None, difference, f"OK. {head} That is rounding.")
        lines = [f"Likely cause: {cause}. {advice}" for cause, advice in findings]
        return Report(False, findings[0][0], difference, "\n".join([f"Not OK. {head}", *lines]))

    def _written(self, cut: Trial, uncut: Trial) -> list[tuple[str, str]]:
        norms = {name for name, m in self._state.model.named_modules() if isinstance(m, BatchNorm | InstanceNorm)}
        names = cut.written + [
            name
            for name, kept in cut.buffers.items()
            if name.rpartition(".")[0] not in norms and not cut.written and not _close(kept, uncut.buffers[name])
        ]
        advice = (
            f"The forward pass writes {listed(names)}. A write to a parameter reaches one worker only, and an "
            "attribute or a buffer keeps only the first tower's. Make the change in a callback, keep what a tower "
            "carries in turret.context().state, or compute a buffer's new value from turret.gather(...)."
        )
        return [("state written", advice)] if names else []

    def _randomness(self, cut: Trial, uncut: Trial) -> str | None:
        """Say why chance alone makes the two gradients differ, if it does."""
        if not self._data_repeats:
            return (
                "The data gave another first batch when it was read again. Have it draw from torch's, NumPy's or "
                "Python's global generator, which Turret seeds."
            )
        if cut.samples or _distance(self._run(False, key=1).gradient, uncut.gradient) > self._tolerance:
            return (
                "It samples, or draws other random numbers that verify cannot hold still, so a cut batch gets other "
                "draws than an uncut one. That is no fault: training is still the same on any devices. To have the "
                "loss checked, move the sampling into a turret.Rollouts."
            )
        return None

    def _unrepeatable(self, cut: Trial, outside: Record) -> list[tuple[str, str]]:
        if not (self._data_repeats and _distance(self._run(True).gradient, cut.gradient) > self._tolerance):
            return []
        names = list(map(str, outside.differences()))
        source = f"It changes the global {listed(names)}" if names else "It may make a generator without a seed"
        advice = (
            f"The same batch and seed gave another gradient the second time. {source}. Use "
            "turret.context().step, turret.context().state, and generators that are made before `fit`."
        )
        return [("state outside the model", advice)]

    def _explain(self, cut: Trial, uncut: Trial) -> list[tuple[str, str]]:
        findings = []
        norms = {
            name: module
            for name, module in self._state.model.named_modules()
            if isinstance(module, BatchNorm) and not isinstance(module, SyncedBatchNorm)
            if module.training or module.running_mean is None
        }
        if norms:
            advice = (
                f"{listed(list(norms))} normalise(s) each tower by its own examples. Training is still the same on "
                "any devices. For the whole batch's statistics, use turret.sync_batch_norm(model)."
            )
            findings.append(("batch statistics", advice))
            with _frozen(list(norms.values())):
                cut, uncut = self._run(True), self._run(False)
            untracked = any(module.running_mean is None for module in norms.values())
            if untracked or _distance(cut.gradient, uncut.gradient) <= self._tolerance:
                return findings
        basis = torch.stack(cut.towers, 1)
        mix = torch.linalg.pinv(basis.T @ basis, hermitian=True) @ (basis.T @ uncut.gradient)
        plausible = len(basis) > len(mix) and bool((mix > -1e-3).all())
        if plausible and _distance(basis @ mix, uncut.gradient) <= self._tolerance:
            advice = (
                "Other weights for the towers would give the right gradient, so the loss is not a mean over examples. "
                "Return turret.Loss(mean, weight=n), with n the number of tokens or pixels in that mean."
            )
            return [*findings, ("loss weight", advice + (" For a sum, take the mean." if mix.sum() > 1.5 else ""))]
        advice = (
            "One example's loss depends on other examples, as in a contrastive loss or a mean taken inside the "
            "model. Use turret.gather(tensor) to see the whole batch. A tower that gathers already must not keep "
            "results in a global across that call, since the other towers run in between."
        )
        return [*findings, ("coupled loss", advice)]


def _close(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    if same_bits(one, other):
        return True
    if one is None or other is None or one.shape != other.shape or not one.is_floating_point():
        return False
    return torch.allclose(one, other, rtol=1e-3, atol=1e-5)


Losses = Callable[[dict[str, MicroBatch]], list[dict[str, float]]]  # each worker's losses, by objective


def _on_workers(job: Job, state: TrainState, told: list[dict[str, float]]) -> Iterator[Report]:
    is_alike = job.exact or not any(parameter.is_cuda for parameter in state.model.parameters())
    within = tolerance(state.model, job.precision, same_kernels=is_alike).loss
    for objective in reversed(job.objectives):
        own = told[0].get(objective.name)
        for worker, losses in enumerate(told if own is not None else ()):
            theirs = losses.get(objective.name)
            if own is not None and (theirs is None or not same_loss(own, theirs, within)):
                text = (
                    f"Not OK. `{objective.title}`: on one slice, the chief has the loss {own:.7g}, but worker {worker} "
                    f"{'fails' if theirs is None else f'has {theirs:.7g}'}.\nLikely cause: other globals. It depends "
                    "on something that cannot be pickled for the workers, or that differs between processes."
                )
                yield Report(False, "other globals", 0.0, text)
                break


def verify(job: Job, state: TrainState, device: torch.device, losses: Losses | None) -> Report:
    """Check each objective on its first batch, and leave everything as it was."""
    gradients = {parameter: parameter.grad for parameter in state.model.parameters()}
    flags, record = modes.flags(state.model), Record(tower_roots(job, state), is_writer)
    try:
        if not state.model.training:
            state.model.train()
        for parameter in gradients:
            parameter.grad = None
        with seeding.preserved(device):
            checks = {objective.name: _Check(job, state, objective, device) for objective in reversed(job.objectives)}
            reports = [check.report() for check in checks.values()]
    finally:
        record.undo()
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        if not flags[0][1]:  # a module's own `train` may have written weights, as LoRA's does
            state.model.eval()
        for module, training in flags:
            module.training = training
    if losses:
        reports += _on_workers(job, state, losses({name: check.first_micro_batch for name, check in checks.items()}))
    worst = min(reports, key=lambda report: (False, None, True).index(report.ok))
    text = "\n".join(report.text for report in reports)
    return Report(worst.ok, worst.cause, max(report.difference for report in reports), text)
