"""Evaluate on held-out data during training."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from itertools import takewhile
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from turret.callbacks.base import Callback
from turret.callbacks.directions import direction_of
from turret.callbacks.ema import EMA
from turret.callbacks.view import TrainerView
from turret.data.lengths import GivenLengths
from turret.errors import TurretError, listed, one_of, whole_number
from turret.step.scoring import checked_scorers
from turret.tower.binding import Binding


class Evaluate(Callback):
    """Evaluate every `every` steps, or else at the end of each epoch, and log the metrics as `name/...`.

    The first Evaluate drives any ReduceLROnPlateau scheduler, by its metric `monitor`. With `ema`, the
    averaged weights are the ones evaluated. With `final`, it also evaluates when `fit` ends. `tower`, `metrics`
    and `lengths` are as for `Trainer.evaluate`.
    """

    steps_plateau = True

    def __init__(
        self,
        data: Any,
        every: int | None = None,
        name: str = "val",
        *,
        batch_size: int | None = None,
        lengths: GivenLengths = None,
        monitor: str = "loss",
        ema: "EMA | None" = None,
        tower: Callable[..., Any] | None = None,
        metrics: Mapping[str, Any] | None = None,
        final: bool = False,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise TurretError(f'`name` must be a string such as "val", but it is {name!r}.')
        self.data = data
        self._every = None if every is None else whole_number("every", every)
        self.name = name
        self._batch_size = batch_size
        self._lengths = lengths
        self._monitor = monitor.removeprefix(f"{name}/")
        self._ema = ema
        self.tower = None if tower is None else Binding(tower).function
        self.scores = self.tower, ema  # what it evaluates: the tower function, and which weights
        self._metrics = checked_scorers(metrics)
        one_of("final", final, (True, False))
        self._final = final
        self._plateaus: list[ReduceLROnPlateau] = []
        self.gives: frozenset[str] | None = None  # the names of its metrics, once it has run in the current `fit`

    def on_attach(self, trainer: TrainerView) -> None:
        if any(isinstance(o, Evaluate) and o.name == self.name and o.data is not self.data for o in trainer.callbacks):
            raise TurretError(f"Two Evaluate callbacks would both log `{self.name}/...`. Give one another `name`.")
        with suppress(TurretError):  # `fit` reports it
            trainer.keep_data(self.data, self._batch_size, lengths=self._lengths)

    def on_train_start(self, trainer: TrainerView) -> None:
        if hasattr(self.data, "__next__"):
            raise TurretError(
                "Evaluate reads its data many times, so it cannot be a generator. Pass a list of its items."
            )
        # At the end of an epoch, every `on_step_end` has been called. Otherwise the average would be a step old.
        earlier = takewhile(lambda each: each is not self or not self._every, trainer.callbacks)
        if self._ema is not None and self._ema not in earlier:
            raise TurretError("Evaluate's `ema` must be an EMA that is in `callbacks` too. Put it before the Evaluate.")
        trainer.keep_data(self.data, self._batch_size, lengths=self._lengths)  # bad data fails now, not later
        first = next(callback for callback in trainer.callbacks if isinstance(callback, Evaluate))
        objectives = trainer.objectives if first is self else ()
        schedulers = [s for each in objectives for optimizer in each.optimizers for s in each.schedulers_of(optimizer)]
        self._plateaus = [scheduler for scheduler in schedulers if isinstance(scheduler, ReduceLROnPlateau)]
        self.readonly, self.gives = not self._plateaus, None
        better = direction_of(self._monitor)
        if better and any(scheduler.mode != better for scheduler in self._plateaus):
            raise TurretError(
                f"`monitor` is {self._monitor!r}, so the ReduceLROnPlateau would cut the rate while that improves. "
                f'Give it mode="{better}". If its mode is right, log the metric under another name.'
            )

    def due(self, event: str, number: int) -> bool:
        return event == "epoch_end" if self._every is None else event == "step_end" and number % self._every == 0

    def _evaluate(self, trainer: TrainerView) -> dict[str, float]:
        with self._ema.swapped() if self._ema else nullcontext():
            metrics = trainer.evaluate(
                self.data, self._batch_size, tower=self.tower, metrics=self._metrics, lengths=self._lengths
            )
        trainer.metrics.update({f"{self.name}/{name}": value for name, value in metrics.items()})
        self.gives = frozenset(f"{self.name}/{name}" for name in (*metrics, *getattr(metrics, "weightless", ())))
        if not self.gives:
            raise TurretError(
                f"The evaluation `{self.name}` gave no metric. Have its tower return a loss or call turret.log, or "
                "pass `metrics=`."
            )
        rivals = (each for each in trainer.callbacks if isinstance(each, Evaluate) and each.scores != self.scores)
        if shared := sorted({name for each in rivals for name in self.gives & (each.gives or set())}):
            raise TurretError(
                f"Two Evaluate callbacks with different towers or `ema` log {listed(shared)}. Give one a `name`."
            )
        return metrics

    def on_step_end(self, trainer: TrainerView) -> None:
        metrics = self._evaluate(trainer)
        for scheduler in self._plateaus:
            if self._monitor not in metrics:
                raise TurretError(
                    f"`monitor` is {self._monitor!r}, but the evaluation gave {listed(list(metrics), 40)}."
                )
            scheduler.step(metrics[self._monitor])

    on_epoch_end = on_step_end

    def on_last_pause(self, trainer: TrainerView) -> None:
        """Run the `final` evaluation. It steps no scheduler, so where a `fit` ends does not affect later training."""
        others = [each for each in trainer.callbacks if isinstance(each, Evaluate) and each is not self]
        theirs = {name for each in others for name in each.gives or ()} - (self.gives or set())
        added = trainer.metrics.keys() - trainer.logged - theirs
        if self._final and trainer.step and not any(name.startswith(f"{self.name}/") for name in added):
            self._evaluate(trainer)
