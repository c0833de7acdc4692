"""The errors that Turret raises, and the logger that it warns through."""

import importlib
import logging
import numbers
from collections.abc import Callable
from types import ModuleType

from turret.credentials import scrub_record, scrubbed

logger = logging.getLogger("turret")
logger.addFilter(scrub_record)


class TurretError(Exception):
    """The base of every error that Turret raises. Credentials in its message are masked."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(scrubbed(each) if isinstance(each, str) else each for each in arguments))

    is_torn = False  # whether it has left the model or an optimizer between two steps, so that it must not be saved


class TowerError(TurretError):
    """A tower or its data raised, or broke a rule. `tower` and `step` say where, when that is known."""

    def __init__(self, message: str, *, tower: int | None = None, step: int | None = None) -> None:
        super().__init__(message)
        self.tower = tower
        self.step = step


class WorkerError(TurretError):
    """A worker process died or stalled."""


class NonFiniteError(TurretError):
    """A loss or gradient was NaN or infinite. The update was not applied."""

    def __init__(
        self, message: str, *, step: int | None = None, tower: int | None = None, parameter: str | None = None
    ) -> None:
        super().__init__(message)
        self.step = step
        self.tower = tower
        self.parameter = parameter


class CheckpointError(TurretError):
    """A run directory could not be read or written, or does not fit this trainer."""


class UnknownMetricError(TurretError, KeyError):
    """No step has logged this metric."""

    __str__ = TurretError.__str__


# What `Trainer(allow=...)` takes: each word stands for one cause of refusal. docs/reference/checks.md describes them.
ALLOWANCES = ("buffer", "change", "dataset", "edit", "metric", "parameter", "replay", "state", "stream", "threads")


def torn(error: TurretError) -> TurretError:
    """Mark an error that leaves the model or an optimizer half changed."""
    error.is_torn = True
    return error


def refusal(word: str, message: str) -> str:
    """Return `message` with the advice that `allow=(word,)` turns this error off."""
    assert word in ALLOWANCES
    return f'{message} To go on in spite of this, pass allow=("{word}",).'


def warn_once(given: set[str], about: str, message: str) -> None:
    """Log a warning once per topic. `given` holds the topics already warned `about`."""
    if about not in given:
        given.add(about)
        logger.warning("%s", message)


def whole_number(name: str, value: object, least: int = 1) -> int:
    """Return the argument `name` as an int, or refuse it."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise TurretError(f"`{name}` must be a whole number of at least {least}, but it is {value!r}.")
    return int(value)


def number(name: str, value: object, allowed: Callable[[float], bool], wording: str) -> float:
    """Return the argument `name` as a float, or refuse it."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not allowed(float(value)):
        raise TurretError(f"`{name}` must be a number {wording}, but it is {value!r}.")
    return float(value)


def one_of(name: str, value: object, choices: tuple[object, ...]) -> None:
    """Refuse the argument `name` unless it is among `choices`."""
    if value not in choices:
        raise TurretError(f"`{name}` must be one of {', '.join(map(repr, choices))}, but it is {value!r}.")


def listed(names: list[str], most: int = 6) -> str:
    """Quote names for a message, cutting a long list short."""
    text = ", ".join(f"`{name}`" for name in names[:most])
    return text + (f" and {len(names) - most} more" if len(names) > most else "")


def import_extra(module: str, purpose: str, extra: str, packages: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise TurretError(
            f"{purpose} needs the `{extra}` extra ({error}). Install it with: pip install {packages}\n"
            f'or, in a checkout of Turret: pip install ".[{extra}]"'
        ) from error
