"""When to save, and what to keep."""

import time
from numbers import Real
from typing import TYPE_CHECKING, Any

from turret.callbacks.base import Callback
from turret.callbacks.best import Best
from turret.errors import TurretError, listed, logger, whole_number

if TYPE_CHECKING:
    from turret.trainer import Trainer


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


class Checkpoint(Callback):
    """Save every `every` steps, every `minutes`, and at the end. Keep the last `keep`, and the best.

    `best` names a metric. One that a callback logs, such as "val/loss", causes a save whenever it improves;
    one that towers log ranks the checkpoints that are saved anyway. A save comes after all the callbacks
    of its step, wherever this one stands in the list.
    """

    readonly = True

    def __init__(
        self,
        every: int | None = None,
        minutes: float | None = 10,
        keep: int = 3,
        best: str | None = None,
        *,
        mode: str | None = None,
    ) -> None:
        if minutes is not None and not (isinstance(minutes, Real) and minutes > 0):
            raise TurretError(f"`minutes` must be a positive number or None, but it is {minutes!r}.")
        if best is None and mode is not None:
            raise TurretError("`mode` says how to judge `best`, so name a metric there too.")
        self._every = None if every is None else whole_number("every", every)
        self._seconds = None if minutes is None else 60 * minutes
        self._keep = whole_number("keep", keep)
        self._best = None if best is None else Best(best, mode)
        self._best_step: int | None = None
        self._warned = False
        self._saved_at = time.monotonic()

    def on_train_start(self, trainer: "Trainer") -> None:
        self._saved_at = time.monotonic()

    def on_train_end(self, trainer: "Trainer") -> None:
        if self._best and self._best.metric not in trainer.history and trainer.step:
            self._warn(self._best.metric, list(trainer.history))

    def _warn(self, metric: str, known: list[str]) -> None:
        if not self._warned:
            self._warned = True
            logger.warning("Checkpoint kept no best: nothing has logged %r. The run has %s.", metric, listed(known, 40))

    def _scheduled(self, step: int) -> bool:
        late = self._seconds is not None and time.monotonic() - self._saved_at >= self._seconds
        return late or (self._every is not None and step % self._every == 0)

    def _saves(self, step: int, metrics: dict[str, float], from_towers: frozenset[str], anyway: bool) -> bool:
        """Decide, once a step's callbacks have all run."""
        saves, best = anyway or self._scheduled(step), self._best
        if best and best.metric not in metrics and _letters(best.metric) in map(_letters, metrics):
            self._warn(best.metric, list(metrics))  # as for "val_loss", long before the run ends
        judged = best and best.metric in metrics and (saves or best.metric not in from_towers)
        if best and judged and best.improves(metrics[best.metric]):
            self._best_step, saves = step, True
        if saves:
            self._saved_at = time.monotonic()
        return saves

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self._best.metric, "value": self._best.value, "step": self._best_step} if self._best else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._best and self._best.metric == state["metric"]:
            self._best.value, self._best_step = state["value"], state["step"]
