"""Stop when a metric no longer improves."""

from typing import Any

from turret.callbacks.base import Callback, start_afresh
from turret.callbacks.best import Best
from turret.callbacks.evaluate import Evaluate
from turret.callbacks.view import TrainerView
from turret.errors import logger, number, whole_number


class EarlyStopping(Callback):
    """Stop once `patience` values of `metric` in a row have not beaten the best by more than `min_delta`.

    A run that it has stopped stays stopped when it is resumed, unless `patience` has been raised.
    """

    readonly = True

    def __init__(
        self, metric: str = "val/loss", patience: int = 3, *, min_delta: float = 0.0, mode: str | None = None
    ) -> None:
        self._best = Best(metric, mode)
        self._patience = whole_number("patience", patience)
        self._min_delta = number("min_delta", min_delta, lambda delta: delta >= 0, "of at least 0")
        self._strikes = 0
        self._judged = 0  # the last step whose value has been counted
        self._sources: list[Evaluate] = []  # the metric's evaluations. If there are any, this is due only with them.

    def on_attach(self, trainer: TrainerView) -> None:
        start_afresh(self)

    def on_train_start(self, trainer: TrainerView) -> None:
        self._best.begin(trainer)
        earlier = trainer.callbacks[: trainer.callbacks.index(self)]
        self._sources = [c for c in earlier if isinstance(c, Evaluate) and self._best.metric.startswith(f"{c.name}/")]
        if self._strikes >= self._patience:
            logger.warning("This run was stopped early at step %d. To go on, raise `patience`.", trainer.step)
            trainer.stop()

    def due(self, event: str, number: int) -> bool:
        return not self._sources or any(source.due(event, number) for source in self._sources)

    def on_step_end(self, trainer: TrainerView) -> None:
        best, step = self._best, trainer.history.last_step
        if not best.is_new(trainer):
            self._sources = []  # some other callback logs it, or none does
        elif step > self._judged:
            self._judged = step
            self._strikes = 0 if best.improves(trainer.metrics[best.metric], self._min_delta) else self._strikes + 1
            if self._strikes >= self._patience:
                logger.info("Stopping early at step %d: %r has not improved on %s.", step, best.metric, best.value)
                trainer.stop()

    on_epoch_end = on_step_end

    def on_step_start(self, trainer: TrainerView) -> None:
        """Check the metric again: a callback after this one may have logged it at the end of the previous step."""
        self.on_step_end(trainer)

    def on_last_pause(self, trainer: TrainerView) -> None:
        self._best.is_ending = True

    def on_pause(self, trainer: TrainerView) -> None:
        self._best.check(trainer, "EarlyStopping")

    def state_dict(self) -> dict[str, Any]:
        best = {"metric": self._best.metric, "best": self._best.value, "inherited": self._best.inherited}
        return best | {"strikes": self._strikes, "step": self._judged}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["metric"] == self._best.metric:
            self._best.load(state["best"], state.get("inherited"))
            self._strikes, self._judged = int(state["strikes"]), int(state["step"])
