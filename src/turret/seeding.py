"""Seeds keyed by what a draw is for, never by which worker makes it."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from turret.objects import opaque

CPU = torch.device("cpu")
_MASK = 2**32 - 1  # torch's CPU generator ignores higher bits

# The running job's own generators by `id`, each with a salt that sets its seeds apart from the others'.
own_generators: dict[int, tuple[Any, int]] = {}


@lru_cache(maxsize=256)
def base(*labels: int | str) -> int:
    """Hash labels to a 32-bit key. Keys count up from it, because hashing each would make some collide."""
    return int.from_bytes(hashlib.blake2b(repr(labels).encode(), digest_size=4).digest(), "little")


def tower_key(seed: int, step: int, objective: str, repeat: int, towers: int) -> int:
    """Return tower 0's key in one update. Other towers add their index. The primary objective's name is ""."""
    return base(seed, "tower", objective, repeat) + step * towers


def adopt(generator: Any, place: tuple[Any, ...]) -> int:
    """Have `seed_all` seed a generator made during the run, instead of any earlier one at `place`. Return its salt.

    The salt depends on `place` alone, since each process has already drawn differently from the generator.
    """
    global own_generators
    salt = base("generator", *(key for key in place if key != "dataset"))
    own_generators = {key: own for key, own in own_generators.items() if own[1] != salt} | {
        id(generator): (generator, salt)
    }
    return salt


def seed_all(key: int, device: torch.device = CPU) -> None:
    """Seed torch, NumPy, `random` and the `own_generators`."""
    key &= _MASK
    torch.default_generator.manual_seed(key)  # 200 times quicker than torch.manual_seed
    np.random.seed(key ^ _MASK)  # with one seed, NumPy and torch would draw the same bits
    random.seed(key)
    for generator, salt in own_generators.values():
        if device.type != "cpu" or getattr(generator, "device", CPU).type == "cpu":  # a loader process has no GPU
            opaque.seed(generator, (key + salt) & _MASK)
    if device is not CPU and device.type == "cuda":
        torch.cuda.init()
        torch.cuda.default_generators[device.index].manual_seed(key)


def positions() -> tuple[Any, ...]:
    """Return a value that changes with the first draw from a global CPU generator. Call it just after `seed_all`."""
    return (
        torch.get_rng_state()[:24].tolist(),
        np.random.get_state(legacy=False)["state"].get("pos"),
        random.getstate()[1][-1],
    )


def get_state(device: torch.device) -> tuple[Any, ...]:
    """The states of the generators that `seed_all` seeds."""
    cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    own = [(generator, opaque.state(generator)) for generator, _ in own_generators.values()]
    return torch.get_rng_state(), np.random.get_state(), random.getstate(), cuda, own


def set_state(state: tuple[Any, ...], device: torch.device) -> None:
    """Put back what `get_state` returned."""
    torch.set_rng_state(state[0])
    np.random.set_state(state[1])
    random.setstate(state[2])
    if state[3] is not None:
        torch.cuda.set_rng_state(state[3], device)
    for generator, own in state[4]:
        opaque.load(generator, own)


@contextmanager
def preserved(device: torch.device = CPU) -> Iterator[None]:
    """Leave the generators as they were found."""
    state = get_state(device)
    try:
        yield
    finally:
        set_state(state, device)
