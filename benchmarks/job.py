"""The work that every contender is given: which batches, on which device, and where to pause."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import count, islice
from typing import Protocol

import torch
from torch import Tensor, nn

from benchmarks.workloads import SEED, Workload, cross_entropy

LEARNING_RATE = 1e-3
CORES = 2

Whole = Callable[[], AbstractContextManager[object]]


class Pause(Protocol):
    def __call__(self, model: nn.Module, whole: Whole = nullcontext) -> None:
        """Called at each stop. The weights may be read only inside `with whole():`, which can be slow."""


def any_order(seed: int, epoch: int, length: int) -> Tensor:
    """A shuffle for runs whose batches are not compared, which spares the peers from importing Turret."""
    return torch.randperm(length, generator=torch.Generator().manual_seed(seed + epoch))


@dataclass
class Job:
    workload: Workload
    device_type: str
    stops: list[int]  # a contender pauses after each of these steps, and ends with the last
    order: Callable[[int, int, int], Tensor] = any_order
    worker: int = 0
    workers: int = 1

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self.worker) if self.device_type == "cuda" else torch.device("cpu")

    def indices(self, length: int) -> Iterator[Tensor]:
        """For each step, the examples in this worker's slice of the global batch."""
        share = self.workload.batch_size // self.workers
        epochs = (self.order(SEED, epoch, length).view(-1, self.workers, share) for epoch in count())
        return islice((row for epoch in epochs for row in epoch[:, self.worker]), self.stops[-1])

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        inputs, labels = self.workload.data()
        device = self.device
        for index in self.indices(len(labels)):
            x, y = inputs.index_select(0, index), labels.index_select(0, index)
            if self.device_type == "cuda":
                x, y = (t.pin_memory().to(device, non_blocking=True) for t in (x, y))
            yield x, y

    def wait_for_device(self) -> None:
        if self.device_type == "cuda":
            torch.cuda.synchronize(self.device)


latest: dict[str, Tensor] = {}


def tower(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    """Every contender's loss. It leaves the labels in `latest`, as evidence of the batch that it saw."""
    latest["labels"] = labels
    return cross_entropy(model, inputs, labels)
