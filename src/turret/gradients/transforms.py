"""The built-in gradient transforms. Each changes gradients in place, sparse ones too."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from numbers import Real

import torch

from turret.errors import TurretError, listed
from turret.gradients.norms import Norm, quick_norm
from turret.gradients.summation import numbers, scale

Named = dict[str, torch.Tensor]
Transform = Callable[[Named], Mapping[str, torch.Tensor | None] | None]


class BuiltIn:
    """A transform that keeps no reference to the gradients, so it may be given Turret's own memory."""

    def check(self, names: list[str]) -> None:
        """Refuse a setting that makes no sense for these parameters."""

    def __call__(self, gradients: Named, norm: Norm | None = None, measured: Named | None = None) -> None:
        """Transform `gradients` in place, and add the transform's metrics to `measured`.

        They may be just one worker's shards, if `norm` computes the norm over all workers.
        """
        raise NotImplementedError


def _stored(gradients: Named) -> list[torch.Tensor]:
    for name, gradient in gradients.items():
        if gradient.is_sparse:
            gradients[name] = gradient.coalesce()
    return [numbers(gradient) for gradient in gradients.values()]


def _limit(limit: float) -> float:
    if not isinstance(limit, Real) or not limit > 0:
        raise TurretError(f"`limit` must be a positive number, but it is {limit!r}.")
    return float(limit)


@dataclass(frozen=True)
class _ClipValue(BuiltIn):
    limit: float

    def __call__(self, gradients: Named, norm: Norm | None = None, measured: Named | None = None) -> None:
        for values in _stored(gradients):
            values.clamp_(-self.limit, self.limit)


@dataclass(frozen=True)
class _ClipNorm(BuiltIn):
    limit: float

    def __call__(self, gradients: Named, norm: Norm | None = None, measured: Named | None = None) -> None:
        values = _stored(gradients)
        if values or norm:
            size = (norm or quick_norm)(gradients)
            if measured is not None:
                measured.setdefault("grad_norm", size)
            factor = (self.limit / (size + 1e-6)).clamp(max=1.0)  # as torch's own clipping
            if not factor.is_cpu or factor != 1:
                scale(values, factor)


@dataclass(frozen=True)
class _Scale(BuiltIn):
    factors: dict[str, float]

    def __call__(self, gradients: Named, norm: Norm | None = None, measured: Named | None = None) -> None:
        for name, values in zip(gradients, _stored(gradients), strict=True):
            for pattern, factor in self.factors.items():
                if fnmatchcase(name, pattern):
                    values.mul_(factor)

    def check(self, names: list[str]) -> None:
        for pattern in self.factors:
            if not any(fnmatchcase(name, pattern) for name in names):
                raise TurretError(
                    f"scale_gradients: the pattern {pattern!r} matches none of the optimizer's parameters, "
                    f"which are {listed(names)}."
                )


def clip_value(limit: float) -> Transform:
    """Clamp every element to [-limit, limit].

    >>> gradients = {"w": torch.tensor([-5.0, 0.5])}
    >>> clip_value(1.0)(gradients)
    >>> gradients
    {'w': tensor([-1.0000,  0.5000])}
    """
    return _ClipValue(_limit(limit))


def clip_norm(limit: float) -> Transform:
    """Shrink all gradients by one factor, so that their joint 2-norm is at most `limit`.

    Among `grad_transforms`, it logs the norm before clipping as `grad_norm`.
    """
    return _ClipNorm(_limit(limit))


def scale_gradients(factors: Mapping[str, float]) -> Transform:
    """Multiply each gradient by the factor of every glob pattern that matches its parameter's name."""
    if not isinstance(factors, Mapping) or not all(
        isinstance(pattern, str) and isinstance(factor, Real) and math.isfinite(factor)
        for pattern, factor in factors.items()
    ):
        raise TurretError(f'`factors` must map patterns to numbers, as in {{"head.*": 10}}, not {factors!r}.')
    return _Scale({pattern: float(factor) for pattern, factor in factors.items()})


def are_built_in(transforms: Sequence[Transform]) -> bool:
    return all(isinstance(function, BuiltIn) for function in transforms)
