"""A hand-written PyTorch loop under DistributedDataParallel, with torch's `ZeroRedundancyOptimizer`."""

from typing import Any

import torch
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from benchmarks.contenders.pytorch import keep_freed_memory, loop, map_large_blocks, release_freed_memory
from benchmarks.job import LEARNING_RATE, Job, Pause


def train(job: Job, pause: Pause, ddp: dict[str, Any], malloc: bool = False, mmap: bool = False) -> None:
    if malloc:
        keep_freed_memory()
    if mmap:
        map_large_blocks()
    model = job.workload.model().to(job.device)
    forward = DistributedDataParallel(model, **ddp)
    # `overlap_with_ddp` is not an option: torch refuses it on Gloo, and it skips the first updates.
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(),
        torch.optim.AdamW,
        parameters_as_bucket_view=True,  # one broadcast for each worker, instead of one for each parameter
        lr=LEARNING_RATE,
        fused=True,
    )
    release_freed_memory()
    loop(job, pause, model, forward, optimizer)
