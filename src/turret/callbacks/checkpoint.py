"""When to save, and what to keep."""

import time
from numbers import Real
from typing import TYPE_CHECKING, Any

from turret.callbacks.base import Callback, start_afresh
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

    def on_attach(self, trainer: "Trainer") -> None:
        if trainer.run_dir is None:
            raise TurretError("A Checkpoint callback needs a `run_dir` to write to.")
        if any(isinstance(other, Checkpoint) for other in trainer.callbacks):
            raise TurretError("`callbacks` has two Checkpoints. Give one of them all the options.")
        start_afresh(self)

    def on_train_start(self, trainer: "Trainer") -> None:
        self._saved_at = time.monotonic()

    def on_train_end(self, trainer: "Trainer") -> None:
        if self._best and self._best.metric not in trainer.history and trainer.step:
            self._warn(self._best.metric, list(trainer.history))

    def _warn(self, metric: str, known: list[str]) -> None:
        if not self._warned:
            self._warned = True
            logger.warning("Checkpoint kept no best: nothing has logged %r. The run has %s.", metric, listed(known, 40))

    def due(self, event: str, number: int) -> bool:
        late = self._seconds is not None and time.monotonic() - self._saved_at >= self._seconds
        return late or (self._every is not None and number % self._every == 0)

    def on_step_end(self, trainer: "Trainer") -> None:
        trainer.save()

    def on_pause(self, trainer: "Trainer") -> None:
        best, metrics, saves = self._best, trainer.metrics, trainer.saving or self.due("step_end", trainer.step)
        if best and best.metric not in metrics and _letters(best.metric) in map(_letters, metrics):
            self._warn(best.metric, list(metrics))  # as for "val_loss", long before the run ends
        judged = best and best.metric in metrics and (saves or best.metric not in trainer.logged)
        if best and judged and best.improves(metrics[best.metric]):
            self._best_step, saves = trainer.step, True
        if saves:
            self._saved_at = time.monotonic()
            trainer.save(keep=self._keep, best=self._best_step)

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self._best.metric, "value": self._best.value, "step": self._best_step} if self._best else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._best and self._best.metric == state["metric"]:
            self._best.value, self._best_step = state["value"], state["step"]
