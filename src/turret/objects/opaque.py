"""Objects whose state is not in Python attributes: random generators, counters, and extensions such as tokenizers."""

import hashlib
import itertools
import random
from functools import lru_cache
from types import MethodDescriptorType
from typing import Any

import numpy as np
import torch

GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_INCREMENT = 0x9E3779B97F4A7C15F39CC0605CEDC835  # of PCG64: any odd number of 128 bits


def is_generator(value: Any) -> bool:
    return issubclass(type(value), GENERATORS) and not issubclass(type(value), random.SystemRandom)


@lru_cache(4096)
def _pickles_itself(kind: Any) -> bool:
    """Whether `kind` is an extension class with its own `__getstate__` and `__setstate__`."""
    methods = (getattr(kind, name, None) for name in ("__getstate__", "__setstate__"))
    is_own = all(type(method) is MethodDescriptorType and method.__objclass__ is not object for method in methods)
    return is_own and kind.__module__.partition(".")[0] not in ("torch", "builtins", "_io", "pandas", "numpy")


def is_opaque(value: Any) -> bool:
    kind: Any = type(value)
    return is_generator(value) or kind is itertools.count or _pickles_itself(kind)


def state(value: Any) -> Any:
    """Return an opaque object's state as plain data."""
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, itertools.count):
        return repr(value)
    own = value.__getstate__()
    return np.frombuffer(own, np.uint8) if isinstance(own, bytes) else [own]


def seed(generator: Any, key: int) -> None:
    """Seed any of the `GENERATORS` with `key`, which has 32 bits."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(key)
    elif isinstance(generator, random.Random):
        random.Random.seed(generator, key)
    elif isinstance(generator, np.random.RandomState):
        kind = generator.get_state(legacy=False)["bit_generator"]
        generator.seed(key) if kind == "MT19937" else generator.set_state(getattr(np.random, kind)(key).state)
    elif type(bits := generator.bit_generator) is np.random.PCG64:  # the default, which is slow to make anew
        words: Any = {"state": int.from_bytes(hashlib.blake2b(b"%d" % key, digest_size=16).digest()), "inc": _INCREMENT}
        bits.state = {"bit_generator": "PCG64", "state": words, "has_uint32": 0, "uinteger": 0}
    else:
        bits.state = type(bits)(key).state


def new_generator(kind: int, device: str, saved: Any) -> Any:
    """Make a generator of class `GENERATORS[kind]`, and load the `saved` result of `state` into it."""
    make: Any = GENERATORS[kind]
    if make in (torch.Generator, random.Random):
        generator = make() if make is random.Random else make(device.partition(":")[0])
    else:
        bits = {each.__name__: each for each in np.random.BitGenerator.__subclasses__()}[saved["bit_generator"]]
        generator = make(bits())
    load(generator, saved)
    return generator


def load(value: Any, saved: Any) -> None:
    """Load a result of `state` into `value`. Raises ValueError if a counter is already past that state."""
    if isinstance(value, torch.Generator):
        value.set_state(saved.cpu())
    elif isinstance(value, random.Random):
        value.setstate(saved)
    elif isinstance(value, np.random.RandomState):
        value.set_state(saved)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = saved
    elif isinstance(value, itertools.count):
        (now, *step), (then, *_) = (list(map(float, text[6:-1].split(","))) for text in (repr(value), saved))
        for _ in itertools.islice(value, round((then - now) / (step[0] if step else 1))):
            pass
    else:
        value.__setstate__(saved.tobytes() if isinstance(saved, np.ndarray) else saved[0])
