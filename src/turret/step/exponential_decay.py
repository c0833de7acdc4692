"""The one learning-rate schedule that torch lacks."""

from numbers import Real

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from turret.errors import TurretError, whole_number


class _ExponentialDecay(LRScheduler):
    def __init__(self, optimizer: Optimizer, rate: float, steps: int, staircase: bool, floor: float) -> None:
        self.rate, self.steps, self.staircase, self.floor = rate, steps, staircase, floor
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:  # type: ignore[override]
        periods = self.last_epoch // self.steps if self.staircase else self.last_epoch / self.steps
        return [max(float(first) * self.rate**periods, self.floor) for first in self.base_lrs]


def exponential_decay(
    optimizer: Optimizer, rate: float, steps: int, staircase: bool = False, floor: float = 0
) -> LRScheduler:
    """After n updates the rate is lr · rate^(n / steps), but at least `floor`. `staircase` rounds n / steps down."""
    if not isinstance(rate, Real) or not rate > 0 or not isinstance(floor, Real) or not floor >= 0:
        raise TurretError(f"`rate` must be positive and `floor` at least 0, but they are {rate!r} and {floor!r}.")
    return _ExponentialDecay(optimizer, float(rate), whole_number("steps", steps), bool(staircase), float(floor))
