"""Keep float16 gradients within range."""

import math
from dataclasses import dataclass

_FIRST, _LEAST, _MOST = 2.0**16, 2.0**-4, 2.0**24
_GROWTH_INTERVAL = 2000


@dataclass
class LossScale:
    """One objective's loss scale, and its usual weight per example. Powers of two cost no precision."""

    scale: float = 1.0
    unit: float = 1.0
    calm: int = 0  # updates since the scale last changed

    @classmethod
    def initial(cls, precision: str | None) -> "LossScale":
        return cls(_FIRST if precision == "fp16" else 1.0)

    def lower(self) -> bool:
        """Halve the scale after an overflow. Return False if it is now so low that overflow cannot be the cause."""
        self.scale, self.calm = self.scale / 2, 0
        return self.scale >= _LEAST

    def succeed(self) -> None:
        self.calm += 1
        if self.calm >= _GROWTH_INTERVAL:
            self.scale, self.calm = min(2 * self.scale, _MOST), 0

    def refit(self, weight_per_example: float) -> bool:
        """Choose a new `unit` if this weight is far from the old one. Return True if so: the update must be rerun."""
        if 1 / 16 < weight_per_example / self.unit <= 1:  # above 1, a sum of finite gradients could overflow
            return False
        self.unit = 2.0 ** math.ceil(math.log2(weight_per_example))
        return True
