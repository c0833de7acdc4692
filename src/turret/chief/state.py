"""Where a run stands, as callbacks and the user see it."""

from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import torch

from turret.errors import TurretError
from turret.runs.history import History


@dataclass
class RunState:
    history: History = field(default_factory=History)
    epochs: int = 0  # finished, and announced to the callbacks
    examples: int = 0  # of the primary objective
    event: str | None = None  # whose callbacks are running
    stopping: bool = False
    warned_unreached: bool = False
    exposed: dict[str, list[Any]] = field(default_factory=dict)
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)
    tower_gradients: list[dict[str, torch.Tensor]] = field(default_factory=list)

    @property
    def step(self) -> int:
        """Finished steps."""
        return self.history._step

    @property
    def step_in_hand(self) -> int:
        return self.step + (self.event == "step_start")

    @property
    def epoch_in_hand(self) -> int:
        return self.epochs + (self.event in ("step_start", "step_end"))

    @property
    def metrics(self) -> dict[str, Any]:
        """The latest step's metrics."""
        return self.history._latest

    def check_metrics(self) -> None:
        """Make floats of what was put into `metrics`."""
        metrics = self.metrics
        for name, value in list(metrics.items()):
            if type(value) is not float or type(name) is not str or name == "step":
                scalar = isinstance(value, torch.Tensor | np.ndarray) and np.prod(value.shape) == 1
                del metrics[name]
                if not isinstance(name, str) or name == "step" or not (scalar or isinstance(value, Real)):
                    raise TurretError(
                        f'trainer.metrics takes numbers, under names other than "step", not {name!r}: {value!r}.'
                    )
                metrics[name] = float(value.item() if scalar else value)
