"""A hand-written PyTorch loop, alone or under DistributedDataParallel."""

import ctypes
import platform
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.job import LEARNING_RATE, Job, Pause, tower

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from <malloc.h>


def keep_freed_memory() -> None:
    """The allocator setting that Turret uses, which exists only in glibc."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)


def map_large_blocks() -> None:
    """The setting that takes least memory: a freed tensor leaves no hole in the heap, but a new one is slow."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)


def release_freed_memory() -> None:
    """Hands back the pages of the weights that sharding has replaced, so that they do not count as memory in use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def train(
    job: Job,
    pause: Pause,
    ddp: dict[str, Any] | None = None,
    fused: bool | None = True,
    malloc: bool = False,
) -> None:
    if malloc:
        keep_freed_memory()
    model = job.workload.model().to(job.device)
    forward = model if ddp is None else DistributedDataParallel(model, **ddp)
    loop(job, pause, model, forward, torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=fused))


def loop(job: Job, pause: Pause, model: nn.Module, forward: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    loss_of = torch.compile(tower) if job.workload.compiled else tower
    if job.workload.bf16:
        loss_of = torch.autocast(job.device_type, torch.bfloat16)(loss_of)
    stops = set(job.stops)
    for step, batch in enumerate(job.batches(), 1):
        optimizer.zero_grad()
        loss_of(forward, *batch).backward()
        optimizer.step()
        if step in stops:
            pause(model)
