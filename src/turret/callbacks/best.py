"""Follow the best value of a metric."""

import math
import re

from turret.errors import TurretError, one_of

_MODES = {"min": r"loss|error|perplexity", "max": r"accuracy|\bacc\b|f1|auc|precision|recall|reward"}


class Best:
    """`mode` is "min" or "max". None takes it from the metric's name, where that leaves no doubt."""

    def __init__(self, metric: str, mode: str | None) -> None:
        if not isinstance(metric, str):
            raise TurretError(f'The metric to follow must be a name such as "val/loss", not {metric!r}.')
        if mode is None:
            words = metric.rpartition("/")[2].lower().replace("_", " ")
            likely = [mode for mode, pattern in _MODES.items() if re.search(pattern, words)]
            if len(likely) != 1:
                raise TurretError(f'Say whether a low or a high {metric!r} is better: pass mode="min" or mode="max".')
            mode = likely[0]
        one_of("mode", mode, tuple(_MODES))
        self.metric = metric
        self.mode = mode
        self.value: float | None = None

    def improves(self, value: float, margin: float = 0.0) -> bool:
        """Whether `value` beats the best by more than `margin`. If so, it becomes the best."""
        sign = 1 if self.mode == "max" else -1
        if math.isnan(value) or (self.value is not None and sign * (value - self.value) <= margin):
            return False
        self.value = value
        return True
