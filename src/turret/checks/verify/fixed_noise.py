"""Make torch's random numbers independent of how a batch is cut, so that `verify` can compare gradients."""

from typing import Any

import torch

from turret import seeding
from turret.data.source import MicroBatch
from turret.torch_internals import DispatchMode

_FROM_UNIFORM = ("rand", "uniform", "randn", "normal", "randint", "bernoulli", "exponential")


class FixedNoise(DispatchMode):
    """Dropout drops nothing. Noise with a row per example depends on the example alone; other noise is constant."""

    def __init__(self, micro_batch: MicroBatch) -> None:
        super().__init__()
        self._micro_batch = micro_batch
        self.has_sampled = False  # from a categorical distribution, whose draws cannot be held still

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.removesuffix("_").removesuffix("_like")
        if name == "native_dropout":
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        self.has_sampled |= name == "multinomial"
        result = func(*args, **(kwargs or {}))
        if name not in _FROM_UNIFORM:
            return result
        if func is torch.ops.aten.bernoulli_.float:
            return result.fill_(1)
        uniform = self._uniform(name, result.shape).to(result.device)
        # The tensor to fill, or whose shape to take, is no parameter of the distribution.
        given = args[1:] if func.overloadpacket.__name__.endswith(("_", "_like")) else args
        values = [value for value in given if isinstance(value, int | float | torch.Tensor)]
        return result.copy_(_draw(name, uniform, values))

    def _uniform(self, name: str, shape: torch.Size) -> torch.Tensor:
        uniform = torch.full(shape, 0.6, dtype=torch.float64, device="cpu")
        if shape and shape[0] == self._micro_batch.size:
            own = self._micro_batch
            examples = own.rows if len(own.rows) == own.size else range(own.offset, own.offset + own.size)
            for example, row in zip(examples, uniform, strict=True):
                row.uniform_(1e-6, 1 - 1e-6, generator=torch.Generator().manual_seed(seeding.base(name) + example))
        return uniform


def _draw(name: str, uniform: torch.Tensor, values: list[Any]) -> torch.Tensor:
    """Turn uniform numbers into those of the named distribution."""
    if name == "bernoulli":
        return uniform < values[-1]
    if name == "exponential":
        return -uniform.log() / (values[0] if values else 1)
    if name == "randint":
        low, high = [0, *values][-2:]
        return (low + (high - low) * uniform).floor()
    first, second = values + [0, 1][len(values) :]
    if name in ("randn", "normal"):
        return first + second * torch.special.ndtri(uniform)
    return first + (second - first) * uniform
