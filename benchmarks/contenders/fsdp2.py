"""A hand-written PyTorch loop under FSDP2, with a unit for each block of the model."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.contenders.pytorch import keep_freed_memory, loop, map_large_blocks, release_freed_memory
from benchmarks.job import LEARNING_RATE, Job, Pause

SMALLEST_UNIT = 1 << 20  # bytes; a smaller layer is not worth three collectives a step, and stays with the root


def blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost children of a `ModuleList` or `Sequential` that are large enough to be units."""
    for child in module.children():
        if not isinstance(module, nn.ModuleList | nn.Sequential):
            yield from blocks(child)
        elif sum(p.nbytes for p in child.parameters()) >= SMALLEST_UNIT:
            yield child


def train(job: Job, pause: Pause, prefetch: bool, malloc: bool = False, mmap: bool = False) -> None:
    if malloc:
        keep_freed_memory()
    if mmap:
        map_large_blocks()
    model = job.workload.model()
    mesh = init_device_mesh(job.device_type, (job.workers,))
    units = list(blocks(model))
    for unit in units:  # backward starts with the last unit and the root, so releasing those would save nothing
        fully_shard(unit, mesh=mesh, reshard_after_forward=unit is not units[-1])
    fully_shard(model, mesh=mesh, reshard_after_forward=False)
    if prefetch:
        # A CPU has no streams, so without this a prefetch blocks until its weights have arrived.
        model._set_unshard_async_op(True)
        for unit, following in pairwise([model, *units]):  # backward prefetches by itself
            unit.set_modules_to_forward_prefetch([following])
    release_freed_memory()
    loop(job, pause, model, model, torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True))
