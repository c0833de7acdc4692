"""Evaluate on held-out data during training."""

from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from turret.callbacks.base import Callback
from turret.errors import TurretError, listed, whole_number

if TYPE_CHECKING:
    from turret.callbacks.ema import EMA
    from turret.trainer import Trainer


class Evaluate(Callback):
    """Evaluate every `every` steps, or else at the end of each epoch, and log the metrics as `name/...`.

    The first Evaluate drives any ReduceLROnPlateau scheduler, by its metric `monitor`. With `ema`, the
    averaged weights are the ones evaluated.
    """

    steps_plateau = True

    def __init__(
        self,
        data: Any,
        every: int | None = None,
        name: str = "val",
        *,
        batch_size: int | None = None,
        monitor: str = "loss",
        ema: "EMA | None" = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise TurretError(f'`name` must be a string such as "val", but it is {name!r}.')
        self.data = data
        self._every = None if every is None else whole_number("every", every)
        self.name = name
        self._batch_size = batch_size
        self._monitor = monitor.removeprefix(f"{name}/")
        self._ema = ema
        self._plateaus: list[ReduceLROnPlateau] = []

    def on_attach(self, trainer: "Trainer") -> None:
        if any(isinstance(o, Evaluate) and o.name == self.name and o.data is not self.data for o in trainer.callbacks):
            raise TurretError(f"Two Evaluate callbacks would both log `{self.name}/...`. Give one another `name`.")
        with suppress(TurretError):  # `fit` reports it
            trainer.keep_data(self.data, self._batch_size)

    def on_train_start(self, trainer: "Trainer") -> None:
        if hasattr(self.data, "__next__"):
            raise TurretError(
                "Evaluate reads its data many times, so it cannot be a generator. Pass a list of its items."
            )
        if self._ema is not None and self._ema not in trainer.callbacks:
            raise TurretError("Evaluate's `ema` must be an EMA that is in `callbacks` too. Put it before the Evaluate.")
        trainer.keep_data(self.data, self._batch_size)  # bad data fails now, not after an epoch
        first = next(callback for callback in trainer.callbacks if isinstance(callback, Evaluate))
        schedulers = [objective.scheduler for objective in trainer.objectives] if first is self else ()
        self._plateaus = [scheduler for scheduler in schedulers if isinstance(scheduler, ReduceLROnPlateau)]
        self.readonly = not self._plateaus

    def due(self, event: str, number: int) -> bool:
        return event == "epoch_end" if self._every is None else event == "step_end" and number % self._every == 0

    def on_step_end(self, trainer: "Trainer") -> None:
        with self._ema.swapped() if self._ema else nullcontext():
            metrics = trainer.evaluate(self.data, self._batch_size)
        trainer.metrics.update({f"{self.name}/{name}": value for name, value in metrics.items()})
        for scheduler in self._plateaus:
            if self._monitor not in metrics:
                raise TurretError(
                    f"`monitor` is {self._monitor!r}, but the evaluation gave {listed(list(metrics), 40)}."
                )
            scheduler.step(metrics[self._monitor])

    on_epoch_end = on_step_end
