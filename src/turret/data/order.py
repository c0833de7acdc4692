"""Which examples make up each batch of a pass. Every worker works this out for itself."""

import random
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SubsetRandomSampler

from turret import seeding, torch_internals
from turret.data.source import DataShard, set_epoch

_BLOCK = 64  # batches that a sampler draws under one seed


def permutation(seed: int, epoch: int, length: int, label: str = "") -> torch.Tensor:
    """The order of pass `epoch` (from 0) over `length` examples. The primary objective has no label."""
    generator = torch.Generator().manual_seed(seeding.base(seed, "order", label) + epoch)
    return torch.randperm(length, generator=generator, device="cpu")


def of_pass(shard: DataShard, number: int, length: int) -> torch.Tensor:
    """Shuffled for training; otherwise as given."""
    if shard.training:
        return permutation(shard.seed, number, length, shard.label)
    return torch.arange(length, device="cpu")


def from_loader(loader: DataLoader[Any], shard: DataShard, number: int) -> Iterator[list[Any]]:
    """The batches of a loader's sampler, with every source of chance seeded by (seed, pass)."""
    batches: Any = loader.batch_sampler
    sampler = getattr(batches, "sampler", None)
    if not shard.training and type(batches) is BatchSampler:
        batches = BatchSampler(_unshuffled(sampler), batches.batch_size, drop_last=False)
    key = seeding.base(shard.seed, "sampler", shard.label, number)
    _seed(key, batches, sampler)
    set_epoch(number, batches, sampler)
    drawn = iter(batches)
    while True:
        block = [batch.tolist() if hasattr(batch, "tolist") else list(batch) for batch in islice(drawn, _BLOCK)]
        yield from block
        if len(block) < _BLOCK:
            return
        key += 1
        _seed(key, batches, sampler)


def _unshuffled(sampler: Any) -> Any:
    """For a sampler that only shuffles, its examples in order."""
    if type(sampler) is RandomSampler and not sampler.replacement and not torch_internals.draws_a_set_number(sampler):
        return range(len(sampler))
    return sampler.indices if type(sampler) is SubsetRandomSampler else sampler


def _seed(key: int, *samplers: Any) -> None:
    """Seed the global generators, and those that the samplers have as attributes."""
    seeding.seed_all(key)
    for level, sampler in enumerate(samplers):
        for name, value in getattr(sampler, "__dict__", {}).items():
            if isinstance(value, torch.Generator):
                value.manual_seed(seeding.base(key, level, name))
            elif isinstance(value, random.Random | np.random.RandomState):
                value.seed(seeding.base(key, level, name))
            elif isinstance(value, np.random.Generator):
                value.bit_generator.state = type(value.bit_generator)(seeding.base(key, level, name)).state
