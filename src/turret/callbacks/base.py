"""The callback protocol."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from turret.errors import TurretError, listed, one_of, whole_number
from turret.objects.fields import names_in
from turret.tensors import Edit

Trainer = Any  # turret.Trainer, which imports this module

COUNTED_EVENTS = ("step_start", "step_end", "epoch_end")
EVENTS = ("attach", "train_start", *COUNTED_EVENTS, "last_pause", "pause", "train_end", "exception")


class Callback:
    """Hooks that run in the calling process, between updates. Their changes reach all workers by the next update."""

    readonly: bool = False  # a promise to change nothing that workers use, which saves looking for changes
    wants: Sequence[str] = ()  # names to find in `trainer.exposed` at the end of a step
    wants_gradients: bool = False  # to fill `trainer.gradients`
    wants_tower_gradients: bool = False  # to fill `trainer.tower_gradients`
    pauses: bool = True  # False: `on_step_end` reads only parameters and metrics, so workers need not wait for it
    mirrored: bool = False  # under a launcher: each rank's callback gets rank 0's `state_dict()` when `fit` ends
    branches: bool = False  # under a Branch, this callback's `state_dict()` is loaded from the parent run
    steps_plateau: bool = False  # it steps a ReduceLROnPlateau, which is refused if nothing does

    def due(self, event: str, number: int) -> bool:
        """Whether "step_start", "worker_edit", "step_end" or "epoch_end" fires for this step or epoch.

        It is asked in advance, perhaps more than once. Workers pause only for hooks that are due.
        """
        return True

    def on_attach(self, trainer: Trainer) -> None:
        """Called on every rank when this callback is added to a trainer, before it is in `trainer.callbacks`."""

    def on_train_start(self, trainer: Trainer) -> None:
        """At the start of each `fit`, after any resume, and again after each restart."""

    def on_step_start(self, trainer: Trainer) -> None:
        """Before the updates of step `trainer.step`."""

    def on_step_end(self, trainer: Trainer) -> None:
        """After the updates of step `trainer.step`."""

    def on_epoch_end(self, trainer: Trainer) -> None:
        """After the last step of epoch `trainer.epoch`."""

    def on_last_pause(self, trainer: Trainer) -> None:
        """When `fit` has made its last step, before the last `on_pause` and checkpoint. Not after a signal."""

    def on_pause(self, trainer: Trainer) -> None:
        """At the end of a pause, after its step's and epoch's hooks and before any save. It causes no pause itself."""

    def on_train_end(self, trainer: Trainer) -> None:
        """After the last checkpoint, when the run has finished or was stopped. Not after an error."""

    def on_exception(self, trainer: Trainer, error: BaseException) -> None:
        """Called on an error, even if a restart recovers from it; and on a signal, before `on_train_end`."""

    def worker_edit(self, trainer: Trainer) -> Edit | None:
        """Return a function for every worker to call, without a pause, just after each step that is due for it."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """Return the state that checkpoints keep for this callback."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. It is called on a resume, before `on_train_start`."""


class PartOfExperiment(ABC):
    """A built-in callback whose arguments a resume compares."""

    @abstractmethod
    def edits_since(self, state: dict[str, Any], step: int, *, is_finished: bool) -> list[str]:
        """Describe the edits since the `state_dict` of `step` that cannot simply hold from the next step."""


def handles(callback: Callback, event: str) -> bool:
    """Whether the callback has a hook of its own for the event."""
    return getattr(getattr(callback, f"on_{event}"), "__func__", None) is not getattr(Callback, f"on_{event}")


def wants_tensors(callback: Callback) -> bool:
    """Whether the callback asks to see exposed tensors or gradients."""
    return bool(callback.wants or callback.wants_gradients or callback.wants_tower_gradients)


def start_afresh(callback: Callback) -> None:
    """Reset `callback` to its state when it was first attached, since a sweep may reuse it for several trainers."""
    callback.load_state_dict(vars(callback).setdefault("_at_first", callback.state_dict()))


def _is_method(callback: Callback, name: str) -> bool:
    return inspect.isroutine(inspect.getattr_static(callback, name, None))


def check(callback: object) -> Callback:
    """Refuse anything that is no callback, or whose hooks could not be called."""
    if not isinstance(callback, Callback):
        raise TurretError(
            f"`callbacks` takes instances of turret.Callback, not {callback!r}. "
            "To use a function, wrap it, as in turret.every(100, function)."
        )
    for event in EVENTS:
        hook, arguments = getattr(callback, f"on_{event}"), ("trainer", "error")[: 1 + (event == "exception")]
        try:
            inspect.signature(hook).bind(*arguments)
        except ValueError:  # a built-in function has no signature to check
            continue
        except TypeError as error:
            name = getattr(hook, "__qualname__", repr(hook))
            raise TurretError(f"The callback `{name}` must take ({', '.join(arguments)}): {error}.") from None
    hooks = [f"on_{event}" for event in EVENTS]
    methods = [each for kind in type(callback).__mro__ for each in vars(kind).values() if inspect.isfunction(each)]
    called = {*hooks, *(name for method in methods for name in names_in(method.__code__))}
    if strangers := [n for n in dir(callback) if n.startswith("on_") and n not in called and _is_method(callback, n)]:
        raise TurretError(
            f"Nothing would call {listed(strangers)} of {type(callback).__name__}. Rename it: Turret's hooks are "
            f"{listed(hooks, 10)}."
        )
    if callback.wants and not (handles(callback, "step_end") or handles(callback, "epoch_end")):
        raise TurretError('`wants` is filled only for a callback at "step_end" or "epoch_end".')
    if not callback.pauses and not callback.readonly:
        raise TurretError(f"{type(callback).__name__} has `pauses = False`, so it must have `readonly = True` too.")
    if isinstance(callback.wants, str):
        raise TurretError(f"`wants` must be a list of names, as in [{callback.wants!r}].")
    return callback


class _Function(Callback):
    def __init__(
        self,
        event: str,
        function: Callable[..., object],
        when: Callable[[int], bool],
        readonly: bool,
        wants: Sequence[str],
        is_rare: bool = False,
    ) -> None:
        setattr(self, f"on_{event}", function)
        self._when = when
        self.is_rare = is_rare  # if so, each call is worth checking even large data for changes
        self.readonly = readonly
        self.wants = wants
        check(self)

    def due(self, event: str, number: int) -> bool:
        return self._when(number)


def every(
    n: int,
    fn: Callable[[Trainer], object],
    *,
    event: str = "step_end",
    readonly: bool = False,
    wants: Sequence[str] = (),
) -> Callback:
    """Call `fn(trainer)` at each step that is a multiple of `n`; at each such epoch for "epoch_end"."""
    period = whole_number("n", n)
    one_of("event", event, COUNTED_EVENTS)
    return _Function(event, fn, lambda number: number % period == 0, readonly, wants)


def at(
    steps: int | Iterable[int],
    fn: Callable[[Trainer], object],
    *,
    event: str = "step_end",
    readonly: bool = False,
    wants: Sequence[str] = (),
) -> Callback:
    """Call `fn(trainer)` at these steps, counted from 1; at these epochs for "epoch_end"."""
    chosen = {whole_number("steps", step) for step in (steps if isinstance(steps, Iterable) else [steps])}
    one_of("event", event, COUNTED_EVENTS)
    return _Function(event, fn, chosen.__contains__, readonly, wants, is_rare=True)


def on(event: str, fn: Callable[..., object], *, readonly: bool = False, wants: Sequence[str] = ()) -> Callback:
    """Call `fn(trainer)` at every such event. For "exception" the call is `fn(trainer, error)`."""
    one_of("event", event, EVENTS)
    return _Function(event, fn, lambda number: True, readonly, wants)
