"""Accelerate, with the same DDP settings and fused optimizer as the tuned peers."""

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch.nn.parallel import DistributedDataParallel

from benchmarks.job import LEARNING_RATE, Job, Pause, tower


def train(job: Job, pause: Pause) -> None:
    accelerator = Accelerator(
        cpu=job.device_type == "cpu",
        mixed_precision="bf16" if job.workload.bf16 else "no",
        kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True, static_graph=True)],
    )
    model = job.workload.model().to(job.device)
    forward, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True))
    assert isinstance(forward, DistributedDataParallel), "Accelerate did not see the other process"
    loss_of = torch.compile(tower) if job.workload.compiled else tower
    stops = set(job.stops)
    for step, batch in enumerate(job.batches(), 1):
        optimizer.zero_grad()
        accelerator.backward(loss_of(forward, *batch))
        optimizer.step()
        if step in stops:
            pause(model)
