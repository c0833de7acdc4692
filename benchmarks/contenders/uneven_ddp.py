"""Tuned DDP that accumulates micro-batches, each padded by itself."""

from contextlib import nullcontext

import torch
from torch.nn.parallel import DistributedDataParallel

from benchmarks.contenders.pytorch import keep_freed_memory
from benchmarks.job import Job, Pause
from benchmarks.uneven.workloads import LEARNING_RATE, collate


def train(job: Job, pause: Pause, micro_batches: int, malloc: bool = False) -> None:
    """`micro_batches` counts those of all workers."""
    if malloc:
        keep_freed_memory()
    model, examples = job.workload.model(), job.workload.examples()
    forward = DistributedDataParallel(model, gradient_as_bucket_view=True, bucket_cap_mb=5)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    for step, indices in enumerate(job.indices(len(examples)), 1):
        parts = indices.chunk(micro_batches // job.workers)
        for part in parts:
            with nullcontext() if part is parts[-1] else forward.no_sync():
                loss = job.workload.tower(forward, **collate([examples[index] for index in part.tolist()]))
                (loss / len(parts)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in job.stops:
            pause(model)
