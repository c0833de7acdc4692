"""Turret, given the plain optimizer and the tensors."""

from typing import Any
from unittest import mock

import torch

import turret
from benchmarks.job import LEARNING_RATE, Job, Pause, tower
from benchmarks.workloads import SEED


def train(job: Job, pause: Pause, shared_memory: bool = True, **options: Any) -> None:
    """Without `shared_memory`, all that the workers exchange goes through sockets, as between hosts."""
    if not shared_memory:
        mock.patch("turret.distributed.transport.memory.Segment", side_effect=OSError("no shared memory")).start()
    model = job.workload.model()
    with turret.Trainer(
        model,
        tower,
        torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE),
        job.workload.data(),
        batch_size=job.workload.batch_size,
        devices=[f"cuda:{i}" if job.device_type == "cuda" else "cpu" for i in range(job.workers)],
        precision="bf16" if job.workload.bf16 else None,
        compile=job.workload.compiled,
        callbacks=[turret.at(job.stops, lambda trainer: pause(trainer.model, trainer.whole_model), readonly=True)],
        seed=SEED,
        progress=False,
        **options,
    ) as trainer:
        trainer.fit(steps=job.stops[-1])
