"""Follow the best value of a metric."""

import math
from difflib import get_close_matches

from turret.callbacks.base import COUNTED_EVENTS, Callback, handles
from turret.callbacks.directions import direction_of
from turret.callbacks.evaluate import Evaluate
from turret.callbacks.view import TrainerView
from turret.errors import TurretError, UnknownMetricError, listed, logger, one_of


class Best:
    """Tracks a metric's best value. `mode` is "min" or "max"; None infers it from an unambiguous metric name."""

    def __init__(self, metric: str, mode: str | None) -> None:
        if not isinstance(metric, str):
            raise TurretError(f'The metric to follow must be a name such as "val/loss", not {metric!r}.')
        mode = direction_of(metric) if mode is None else mode
        if mode is None:
            raise TurretError(f'Say whether a low or a high {metric!r} is better: pass mode="min" or mode="max".')
        one_of("mode", mode, ("min", "max"))
        self.metric = metric
        self.mode = mode
        self.value: float | None = None
        self.inherited: int | None = None  # the last step whose metrics are another run's
        self._is_logged = self._has_warned = False
        self.is_ending = False  # whether `fit` has made its last step

    def begin(self, trainer: TrainerView) -> None:
        """Note, as `fit` starts, which steps come from a parent run, since a branch may score differently."""
        self._is_logged = self.is_ending = False
        if self.inherited is None:
            self.inherited = trainer.history.last_step if "branch of" in trainer.description else 0

    def load(self, value: float | None, inherited: int | None) -> None:
        self.value = None if value is None else float(value)
        self.inherited = None if inherited is None else int(inherited)

    def is_new(self, trainer: TrainerView) -> bool:
        """Whether the latest step logged the metric in this run, rather than in a parent run."""
        return self.metric in trainer.metrics and trainer.history.last_step > (self.inherited or 0)

    def is_logged(self, trainer: TrainerView) -> bool:
        """Whether any step of this run, rather than of a parent run, has logged the metric."""
        history, since = trainer.history, self.inherited or 0
        self._is_logged = self._is_logged or (self.metric in history and history.steps(self.metric)[-1] > since)
        return self._is_logged

    def improves(self, value: float, margin: float = 0.0) -> bool:
        """Whether `value` beats the best by more than `margin`. If so, it becomes the best."""
        sign = 1 if self.mode == "max" else -1
        if math.isnan(value) or (self.value is not None and sign * (value - self.value) <= margin):
            return False
        self.value = value
        return True

    def is_missing(self, trainer: TrainerView) -> bool:
        """Whether the metric has not appeared, and is not one of an evaluation or objective that has yet to give it."""
        if self.is_logged(trainer):
            return False
        evaluations, prefixes = _evaluations(trainer), {name.partition("/")[0] for name in trainer.history}
        to_come = [each.name for each in evaluations if each.gives is None]
        to_come += [each.name for each in trainer.objectives if each.name not in prefixes]
        had_no_weight = any(self.metric in (each.gives or ()) for each in evaluations)
        return not (had_no_weight or any(self.metric.startswith(f"{name}/") for name in to_come))

    def check(self, trainer: TrainerView, follower: str) -> None:
        """Refuse a metric that nothing logs, in a pause.

        A tower or a callback may log it only after a warm-up, so that is in general known only when `fit` ends.
        """
        is_ending, self.is_ending = self.is_ending, False
        if not self.is_missing(trainer) or trainer.history.last_step <= (self.inherited or 0):
            return
        has_evaluated = any(each.gives is not None for each in _evaluations(trainer))
        known = [name for name in trainer.history if name != self.metric]
        problem = f"{follower} follows {self.metric!r}, which nothing has logged. The run has {listed(known, 40)}."
        if (is_ending and not self._has_turns_to_come(trainer)) or (has_evaluated and self._is_misspelled(trainer)):
            meant = get_close_matches(self.metric, known, 1, 0.8)
            raise UnknownMetricError(
                f"{problem} "
                + (f"Is `{meant[0]}` meant?" if meant else "Name one of those, or add an Evaluate that logs it.")
                + " If it is logged only later, give `fit` more steps."
            )
        if has_evaluated and not self._has_warned:
            self._has_warned = True
            logger.warning("%s That is an error unless it appears before `fit` ends.", problem)

    def _has_turns_to_come(self, trainer: TrainerView) -> bool:
        """Whether one of the user's hooks has never been due, or may build on an evaluation that has not run."""
        steps = range((self.inherited or 0) + 1, trainer.history.last_step + 1)
        hooks = _users_hooks(trainer)
        return bool(hooks and any(each.gives is None for each in _evaluations(trainer))) or any(
            not any(callback.due(event, at) for at in (range(1, trainer.epoch + 1) if event == "epoch_end" else steps))
            for callback, event in hooks
            if event in COUNTED_EVENTS
        )

    def _is_misspelled(self, trainer: TrainerView) -> bool:
        """Whether the name is a logged one but for punctuation or a dropped letter, or has a prefix that none gives."""
        own, known = _letters(self.metric), [name for name in trainer.history if name != self.metric]
        for name in map(_letters, known):
            if own == name or any(own == name[:at] + name[at + 1 :] for at, c in enumerate(name) if c.isalpha()):
                return True
        prefix, slash, _ = self.metric.partition("/")
        return bool(slash) and not _users_hooks(trainer) and not any(name.startswith(f"{prefix}/") for name in known)


def _evaluations(trainer: TrainerView) -> list[Evaluate]:
    return [each for each in trainer.callbacks if isinstance(each, Evaluate)]


def _users_hooks(trainer: TrainerView) -> list[tuple[Callback, str]]:
    """Return the callback and the event of each hook that is not Turret's, and so may log any metric."""
    return [
        (callback, event)
        for callback in trainer.callbacks
        for event in (*COUNTED_EVENTS, "last_pause", "pause")
        if handles(callback, event)
        and not f"{getattr(getattr(callback, f'on_{event}'), '__module__', '')}.".startswith("turret.callbacks.")
    ]


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
