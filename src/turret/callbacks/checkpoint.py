"""When to save, and what to keep."""

import time
from numbers import Real
from typing import Any

from turret.callbacks.base import Callback, start_afresh
from turret.callbacks.best import Best
from turret.callbacks.view import TrainerView
from turret.checkpoint.retention import ALL, Policy
from turret.errors import TurretError, logger, one_of, whole_number

_LARGE = 64 << 20  # bytes of frozen weights that are worth a hint


def _hint_at_frozen(trainer: TrainerView) -> None:
    groups = [group for each in trainer.objectives for optimizer in each.optimizers for group in optimizer.param_groups]
    stepped = {id(p): p.nbytes for group in groups for p in group["params"] if p.requires_grad}
    frozen = sum(parameter.nbytes for parameter in trainer.model.parameters() if id(parameter) not in stepped)
    if frozen > max(_LARGE, 3 * sum(stepped.values())):  # with Adam's two moments
        logger.warning(
            "Most of each checkpoint is %d MB of frozen weights. If the script loads those anyway, "
            "callbacks.Checkpoint(frozen=False) leaves them out; frozen=True keeps them without this hint.",
            frozen // 10**6,
        )


class Checkpoint(Callback):
    """Save every `every` steps, every `minutes`, and at the end. Keep the last `keep`, or all, and the best.

    `best` names a metric. One that a callback logs, such as "val/loss", causes a save whenever it improves;
    one that towers log ranks the checkpoints that are saved anyway. A save comes after all the callbacks
    of its step, wherever this one stands in the list. `frozen=False` leaves out the parameters that have never been
    trained, which the script then has to load itself.
    """

    readonly = True

    def __init__(
        self,
        every: int | None = None,
        minutes: float | None = 10,
        keep: int | None = 3,
        best: str | None = None,
        *,
        mode: str | None = None,
        frozen: bool | None = None,
    ) -> None:
        if minutes is not None and not (isinstance(minutes, Real) and minutes > 0):
            raise TurretError(f"`minutes` must be a positive number or None, but it is {minutes!r}.")
        if best is None and mode is not None:
            raise TurretError("`mode` says how to judge `best`, so name a metric there too.")
        self._every = None if every is None else whole_number("every", every)
        self._seconds = None if minutes is None else 60 * minutes
        one_of("frozen", frozen, (None, True, False))
        self._frozen = frozen
        self._hints = False
        self._keep = ALL if keep is None else whole_number("keep", keep)
        self._best = None if best is None else Best(best, mode)
        self._best_step: int | None = None
        self._other_bests: list[dict[str, Any]] = []  # the state for each `best` that the run has had before this one
        self._waits = self._is_training = False
        self._saved_at = time.monotonic()

    def on_attach(self, trainer: TrainerView) -> None:
        if trainer.run_dir is None:
            raise TurretError("A Checkpoint callback needs a `run_dir` to write to.")
        if any(isinstance(other, Checkpoint) for other in trainer.callbacks):
            raise TurretError("`callbacks` has two Checkpoints. Give one of them all the options.")
        if self._frozen is False:
            trainer.leave_out_frozen()
        start_afresh(self)

    def on_train_start(self, trainer: TrainerView) -> None:
        if not self._is_training:  # it is called again after a worker is lost
            self._saved_at, self._is_training = time.monotonic(), True
        self._hints = self._frozen is None and trainer.step == 0
        if self._best:
            self._best.begin(trainer)
            self._waits = self._best.is_missing(trainer)

    def on_last_pause(self, trainer: TrainerView) -> None:
        if self._best:
            self._best.is_ending = True

    def on_train_end(self, trainer: TrainerView) -> None:
        self._is_training = False

    def due(self, event: str, number: int) -> bool:
        late = self._seconds is not None and time.monotonic() - self._saved_at >= self._seconds
        return late or (self._every is not None and number % self._every == 0)

    def on_step_end(self, trainer: TrainerView) -> None:
        trainer.save()

    def on_pause(self, trainer: TrainerView) -> None:
        best, metrics, saves = self._best, trainer.metrics, trainer.saving or self.due("step_end", trainer.step)
        judged = best and best.is_new(trainer) and (saves or best.metric not in trainer.logged)
        if best and judged and best.improves(metrics[best.metric]):
            self._best_step, saves = trainer.step, True
        if saves:
            self._saved_at = time.monotonic()
            trainer.save(keep=self._keep, best=self._best_step)
            if self._hints and trainer.step:
                self._hints = False
                _hint_at_frozen(trainer)
        if best:
            self._waits = best.is_missing(trainer)
            best.check(trainer, "Checkpoint")

    def policy(self, keep: int | None, best: int | None) -> Policy:
        """For Turret: what a save keeps, given the `keep` and `best` that `trainer.save` has had, if any."""
        criterion = f"{self._best.mode} {self._best.metric}" if self._best and best == self._best_step else ""
        return Policy(max(self._keep, keep or 0), best, criterion, self._waits)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"others": self._other_bests} if self._other_bests else {}
        if best := self._best:
            state |= {"metric": best.metric, "mode": best.mode, "inherited": best.inherited}
            state |= {"value": best.value, "step": self._best_step}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        latest = {key: value for key, value in state.items() if key != "others"}
        best, self._other_bests = self._best, []
        for each in filter(None, [*state.get("others", ()), latest]):
            if best and (best.metric, best.mode) == (each["metric"], each.get("mode", best.mode)):
                best.load(each["value"], each.get("inherited"))
                self._best_step = None if each["step"] is None else int(each["step"])
            else:
                self._other_bests.append(each)
