"""Turret, given a loader whose `collate_fn` pads."""

from dataclasses import replace

import torch
from torch.utils.data import DataLoader

import turret
from benchmarks.job import Job, Pause
from benchmarks.uneven.workloads import LEARNING_RATE, collate


def train(job: Job, pause: Pause, towers: int, by_length: bool = True) -> None:
    model, examples = job.workload.model(), job.workload.examples()
    batches = [indices.tolist() for indices in replace(job, workers=1).indices(len(examples))]
    with turret.Trainer(
        model,
        job.workload.tower,
        torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE),
        DataLoader(examples, batch_sampler=batches, collate_fn=collate),
        lengths=[len(tokens) for tokens, _ in examples] if by_length else None,
        towers=towers,
        devices=["cpu"] * job.workers,
        callbacks=[turret.at(job.stops, lambda trainer: pause(trainer.model), readonly=True)],
        progress=False,
    ) as trainer:
        trainer.fit(steps=job.stops[-1])
