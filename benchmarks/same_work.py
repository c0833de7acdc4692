"""The check that all contenders did the same work, without which their speeds would mean nothing.

Each must hold the expected batch at the end of every turn, have the weights of a textbook loop after the
warm-up, and end at the same loss as the others. Weights are compared early because training amplifies
rounding: after thousands of steps, two correct runs agree only in their loss.
"""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarks.contenders import Contender
from benchmarks.job import LEARNING_RATE, Job
from benchmarks.workloads import cross_entropy

WEIGHT_TOLERANCE = 0.05  # of the distance that the weights have moved
BF16_WEIGHT_TOLERANCE = 0.25
LOSS_TOLERANCE = 0.05  # of the loss before training
PROBE_BATCHES = 4


@dataclass
class Evidence:
    labels: list[np.ndarray] = field(default_factory=list)  # of the last batch before each stop
    tokens: list[int] = field(default_factory=list)  # before each stop, where a contender chooses its own batches
    warm_weights: np.ndarray | None = None
    final_weights: np.ndarray | None = None


@dataclass
class Finding:
    same_batches: bool
    weight_error: float
    final_loss: float
    faults: list[str] = field(default_factory=list)


def weights_of(model: nn.Module) -> np.ndarray:
    """All weights in one vector. Under FSDP2 they are gathered, so every process must call this."""
    with torch.no_grad():
        weights = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
        return parameters_to_vector(weights).cpu().numpy()


class Reference:
    """What a job should give, from plain PyTorch."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.inputs, self.labels = job.workload.data()
        self.model = job.workload.model().to(job.device)
        self.initial = weights_of(self.model)
        self.batches = list(replace(job, worker=0, workers=1).indices(len(self.labels)))
        self.trained: dict[tuple[int, int], np.ndarray] = {}

    def load(self, weights: np.ndarray) -> None:
        vector_to_parameters(torch.tensor(weights, device=self.job.device), self.model.parameters())

    def loss(self, index: torch.Tensor) -> torch.Tensor:
        device = self.job.device
        with torch.autocast(device.type, torch.bfloat16, enabled=self.job.workload.bf16):
            return cross_entropy(self.model, self.inputs[index].to(device), self.labels[index].to(device))

    @torch.no_grad()
    def probe(self, weights: np.ndarray) -> float:
        """The loss of these weights on the first examples."""
        self.load(weights)
        indices = torch.arange(PROBE_BATCHES * self.job.workload.batch_size).chunk(PROBE_BATCHES)
        return statistics.fmean(self.loss(index).item() for index in indices)

    def warm_weights(self, slices: int, used: int) -> np.ndarray:
        """The weights after the warm-up, from the first `used` of each batch's `slices`.

        Batch norm takes its statistics from one slice, so one worker and two rightly differ.
        """
        if (slices, used) not in self.trained:
            self.load(self.initial)
            optimizer = torch.optim.AdamW(self.model.parameters(), lr=LEARNING_RATE, fused=True)
            for batch in self.batches[: self.job.stops[0]]:
                for index in batch.chunk(slices)[:used]:
                    (self.loss(index) / used).backward()
                optimizer.step()
                optimizer.zero_grad()
            self.trained[slices, used] = weights_of(self.model)
        return self.trained[slices, used]

    def examine(self, contender: Contender, evidence: Evidence) -> Finding:
        seen = self.job.workload.batch_size * contender.processes // contender.workers
        labels = [self.labels[self.batches[stop - 1][:seen]].numpy() for stop in self.job.stops]
        expected = self.warm_weights(contender.workers, contender.workers if contender.exchanges else 1)
        error = np.linalg.norm(evidence.warm_weights - expected) / np.linalg.norm(expected - self.initial)
        return Finding(np.array_equal(evidence.labels, labels), error, self.probe(evidence.final_weights))


def check(job: Job, runs: Sequence[tuple[Contender, Evidence]]) -> list[Finding]:
    """A finding for each run. It did the job if the finding has no faults."""
    reference = Reference(job)
    findings = [reference.examine(*run) for run in runs]
    for finding in findings:
        if not finding.same_batches:
            finding.faults.append("other batches")
        if not finding.weight_error <= (BF16_WEIGHT_TOLERANCE if job.workload.bf16 else WEIGHT_TOLERANCE):
            finding.faults.append("other weights")
    # Runs rightly end apart if they exchange nothing, or if batch norm sees slices of another size.
    batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in reference.model.modules())
    groups = defaultdict(list)
    for finding, (contender, _) in zip(findings, runs, strict=True):
        groups[contender.exchanges, contender.workers if batch_norm else None].append(finding)
    margin = LOSS_TOLERANCE * reference.probe(reference.initial)
    for group in groups.values():
        typical = statistics.median_low(finding.final_loss for finding in group)
        for finding in group:
            if not abs(finding.final_loss - typical) <= margin:
                finding.faults.append("other final loss")
    return findings
