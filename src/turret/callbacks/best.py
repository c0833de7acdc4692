"""Follow the best value of a metric."""

import math
import re
from difflib import get_close_matches
from types import CodeType

from turret.callbacks.base import Callback, handles
from turret.callbacks.directions import direction_of
from turret.callbacks.evaluate import Evaluate
from turret.callbacks.view import TrainerView
from turret.errors import TurretError, UnknownMetricError, listed, one_of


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
        self._is_logged = False

    def begin(self, trainer: TrainerView) -> None:
        """Note, as `fit` starts, which steps come from a parent run, since a branch may score differently."""
        if self.inherited is None:
            self.inherited = trainer.history.last_step if "branch of" in trainer.description else 0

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

    def check_name(self, trainer: TrainerView, follower: str) -> None:
        """Once an evaluation has run, refuse a metric that nothing is going to log."""
        metric = self.metric
        if self.is_logged(trainer):
            return
        evaluations = [each for each in trainer.callbacks if isinstance(each, Evaluate)]
        own = [name for name in trainer.history if name != metric]
        known = list(dict.fromkeys([*own, *(name for each in evaluations for name in each.gives or ())]))
        to_come = [each.name for each in evaluations if each.gives is None]
        if metric in known or len(to_come) == len(evaluations):
            return
        logged = {name.partition("/")[0] for name in known}
        to_come += [each.name for each in trainer.objectives if each.name not in logged]
        if any(metric.startswith(f"{name}/") for name in to_come):
            return
        code = [each.tower for each in evaluations] + [each.tower for each in trainer.objectives]
        code += {type(module).forward for module in trainer.model.modules()}
        if any(_mentions(getattr(each, "__code__", None), metric.partition("/")[2] or metric) for each in code):
            return  # it may be logged only after a warm-up
        meant = _meant(metric, known)
        if meant or not any(map(_may_log, trainer.callbacks)):
            raise UnknownMetricError(
                f"{follower} follows {metric!r}, which nothing has logged. The run has {listed(known, 40)}. "
                + (f"Is `{meant}` meant?" if meant else "Name one of those.")
            )


def _mentions(code: object, name: str) -> bool:
    """Whether `code`, or code nested in it, calls a `log` and has `name` among its string constants."""
    if not isinstance(code, CodeType):
        return False
    return ("log" in code.co_names and name in code.co_consts) or any(_mentions(each, name) for each in code.co_consts)


def _may_log(callback: Callback) -> bool:
    """Whether the callback has a user-written hook, which might log any metric."""
    hooks = [
        getattr(callback, f"on_{e}")
        for e in ("step_start", "step_end", "epoch_end", "last_pause", "pause")
        if handles(callback, e)
    ]
    return any(not f"{getattr(hook, '__module__', '')}.".startswith("turret.callbacks.") for hook in hooks)


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _meant(metric: str, known: list[str]) -> str | None:
    """Return the known name that `metric` seems a typo for. Extending a name or changing its digits is no typo."""
    alike = [name for name in known if _letters(name) == _letters(metric)]
    others = [name for name in known if name not in metric and re.findall(r"\d", name) == re.findall(r"\d", metric)]
    return next(iter(alike or get_close_matches(metric, others, 1, 0.88)), None)
