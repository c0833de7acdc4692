"""Which examples make up each batch of a pass. Every worker works this out for itself."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SubsetRandomSampler

from turret import seeding, torch_internals
from turret.data.source import DataShard, set_epoch
from turret.objects import opaque

_BLOCK = 64  # batches that a sampler draws under one seed
_ROUNDS = 8
STORED = 1 << 25  # examples, above which an order is not held in memory


def permutation(seed: int, epoch: int, length: int, label: str = "") -> torch.Tensor:
    """The order of pass `epoch` (from 0) over `length` examples. The primary objective has no label."""
    generator = torch.Generator().manual_seed(seeding.base(seed, "order", label) + epoch)
    return torch.randperm(length, generator=generator, device="cpu")


class Computed:
    """An order of examples that is computed slice by slice, on demand. Without a key, it is unshuffled."""

    def __init__(self, length: int, key: int | None) -> None:
        self._length = length
        self._keys = [] if key is None else [np.uint64(seeding.base(key, "round", at)) for at in range(_ROUNDS)]
        self._half = np.uint64(((length - 1).bit_length() + 1) // 2)  # bits

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        for start in range(0, self._length, 4096):
            yield from self[start : start + 4096].tolist()

    def __getitem__(self, stretch: slice) -> torch.Tensor:
        rows = np.arange(*stretch.indices(self._length), dtype=np.uint64)
        outside = np.full(len(rows), bool(self._keys))
        while outside.any():  # the cipher's range is up to four times too large, so go on until a row falls inside
            rows[outside] = self._encipher(rows[outside])
            outside = rows >= self._length
        return torch.from_numpy(rows.astype(np.int64))

    def _encipher(self, rows: np.ndarray) -> np.ndarray:
        """A Feistel network, which is a permutation whatever its rounds do."""
        mask = (np.uint64(1) << self._half) - np.uint64(1)
        left, right = rows >> self._half, rows & mask
        for key in self._keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        return (left << self._half) | right


def of_pass(shard: DataShard, number: int, length: int) -> torch.Tensor | Computed:
    """Return the order of a pass: shuffled for training, and otherwise as given."""
    if not shard.training:
        return Computed(length, None)
    if length > STORED and shard.keyed_order:
        return Computed(length, seeding.base(shard.seed, "order", shard.label, number))
    return permutation(shard.seed, number, length, shard.label)


def from_loader(loader: DataLoader[Any], shard: DataShard, number: int) -> Iterator[list[Any]]:
    """The batches of a loader's sampler, with every source of chance seeded by (seed, pass)."""
    batches: Any = loader.batch_sampler
    sampler: Any = getattr(batches, "sampler", None)
    if not shard.training and type(batches) is BatchSampler:
        batches = BatchSampler(_unshuffled(sampler), batches.batch_size, drop_last=False)
    elif type(batches) is BatchSampler and _only_shuffles(sampler) and len(sampler) > STORED and shard.keyed_order:
        batches = BatchSampler(of_pass(shard, number, len(sampler)), batches.batch_size, batches.drop_last)
    key = seeding.base(shard.seed, "sampler", shard.label, number)
    _seed(key, batches, sampler)
    set_epoch(number, batches, sampler)
    drawn = _after(shard.skipped, batches) if shard.skipped else iter(batches)
    while True:
        block = [batch.tolist() if hasattr(batch, "tolist") else list(batch) for batch in islice(drawn, _BLOCK)]
        yield from block
        if len(block) < _BLOCK:
            return
        key += 1
        _seed(key, batches, sampler)


def _after(skipped: int, batches: Any) -> Iterator[Any]:
    """Yield the batches after `skipped` examples. A plain `BatchSampler` regroups; any other's first batch is cut."""
    if type(batches) is BatchSampler:
        yield from BatchSampler(islice(batches.sampler, skipped, None), batches.batch_size, batches.drop_last)
        return
    for batch in batches:
        if skipped < len(batch):
            yield batch[skipped:]
        skipped = max(skipped - len(batch), 0)


def _only_shuffles(sampler: Any) -> bool:
    return (
        type(sampler) is RandomSampler and not sampler.replacement and not torch_internals.draws_a_set_number(sampler)
    )


def _unshuffled(sampler: Any) -> Any:
    """Return the indices in order if the sampler only shuffles, and otherwise the sampler itself."""
    if _only_shuffles(sampler):
        return range(len(sampler))
    return sampler.indices if type(sampler) is SubsetRandomSampler else sampler


def _seed(key: int, *samplers: Any) -> None:
    """Seed the global generators, and those that the samplers have as attributes."""
    seeding.seed_all(key)
    for level, sampler in enumerate(samplers):
        for name, value in getattr(sampler, "__dict__", {}).items():
            if isinstance(value, np.random.Generator):
                value.bit_generator.state = type(value.bit_generator)(seeding.base(key, level, name)).state
            elif opaque.is_generator(value):
                opaque.seed(value, seeding.base(key, level, name))
