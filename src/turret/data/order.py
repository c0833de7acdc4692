"""Which examples make up each batch of a pass. Every worker works this out for itself."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from turret import seeding
from turret.data.source import Place, set_epoch

_BLOCK = 64  # batches that a sampler draws under one seed


def permutation(seed: int, epoch: int, length: int, label: str = "") -> torch.Tensor:
    """The order of pass `epoch` (from 0) over `length` examples. The primary objective has no label."""
    generator = torch.Generator().manual_seed(seeding.base(seed, "order", label) + epoch)
    return torch.randperm(length, generator=generator, device="cpu")


def of_pass(place: Place, number: int, length: int) -> torch.Tensor:
    """Shuffled for training; otherwise as given."""
    if place.training:
        return permutation(place.seed, number, length, place.label)
    return torch.arange(length, device="cpu")


def from_loader(loader: DataLoader[Any], place: Place, number: int) -> Iterator[list[Any]]:
    """The batches of a loader's sampler, with every source of chance seeded by (seed, pass)."""
    batches: Any = loader.batch_sampler
    sampler = getattr(batches, "sampler", None)
    if not place.training and type(batches) is BatchSampler:
        shuffles = type(sampler) is RandomSampler and not sampler.replacement and sampler._num_samples is None
        batches = BatchSampler(range(len(sampler)) if shuffles else sampler, batches.batch_size, False)  # type: ignore[arg-type]
    key = seeding.base(place.seed, "sampler", place.label, number)
    seeding.seed_all(key)
    set_epoch(number, batches, sampler)
    generators = [
        g for owner in (batches, sampler) if isinstance(g := getattr(owner, "generator", None), torch.Generator)
    ]
    drawn = None
    while True:
        key += 1
        seeding.seed_all(key)
        for generator in generators:
            generator.manual_seed(seeding.base("generator", key))
        drawn = iter(batches) if drawn is None else drawn
        block = [batch.tolist() if hasattr(batch, "tolist") else list(batch) for batch in islice(drawn, _BLOCK)]
        yield from block
        if len(block) < _BLOCK:
            return
