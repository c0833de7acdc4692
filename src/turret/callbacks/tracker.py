"""What MLflow and WandB share: which tracked run a trainer has, and when its history is passed on."""

import secrets
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from turret.callbacks.base import Callback, handles
from turret.callbacks.view import TrainerView
from turret.credentials import masked
from turret.errors import TurretError, logger, number
from turret.integrations.trackers.base import Outcome, TrackedRun, UnusedArgumentError
from turret.integrations.trackers.delivery import Delivery
from turret.text import printable

_SECONDS = 1.0  # between two looks at the history


def text(name: str, value: Any) -> str | None:
    """Return the argument `name`, or refuse it."""
    if value is not None and not (isinstance(value, str) and value):
        raise TurretError(f"`{name}` must be a string or None, but it is {value!r}.")
    return value


def by_name(name: str, value: Any) -> dict[str, Any]:
    """Return the argument `name` as a dict whose credentials are masked, or refuse it."""
    if value is not None and not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        kind = type(value).__name__
        raise TurretError(f"`{name}` must be a dict whose keys are strings, such as vars(args), but it is a {kind}.")
    return masked(value or {})


@dataclass
class Identity:
    """Identifies a tracked run, and is saved in checkpoints. It is made without the tracker, which may be down."""

    token: str = field(default_factory=lambda: secrets.token_hex(8))
    folders: list[str] = field(default_factory=list)  # in which the tracker's client has kept files
    agreed: int | None = None  # the step of a resume, until the tracker's later values have been checked


class Tracker(Callback, ABC):
    """Sends the trainer's history, the only record, to a tracker: it asks what has arrived, and sends the rest."""

    readonly, pauses = True, False
    title: str
    _address = ""  # of the tracker, if it may hold credentials

    def __init__(self, timeout: float) -> None:
        self._timeout = number("timeout", timeout, lambda value: 0 < value < 1e6, "of seconds above 0")
        self.run_id: str | None = None  # the tracker's id for the run, once it has answered
        self._identity: Identity | None = None
        self._loaded: Identity | None = None
        self._known: list[tuple[weakref.ref[TrainerView], Identity]] = []  # by trainer: a sweep may reuse a callback
        self._delivery: Delivery | None = None
        self._next: int | None = None  # the first step to pass on
        self._looked = 0.0
        self._outcome: Outcome = "finished"
        self._deadline = float("inf")
        self._names: set[str] = set()
        self._closer: Callback | None = None

    @abstractmethod
    def _connect(self, trainer: TrainerView, identity: Identity, is_new: bool) -> TrackedRun | None:
        """Return the tracked run to send metrics to, or None if there is none."""

    @abstractmethod
    def _key_of(self, name: str) -> str:
        """Return the name that a metric has in the tracker."""

    def on_attach(self, trainer: TrainerView) -> None:
        self._loaded = None

    def on_train_start(self, trainer: TrainerView) -> None:
        self._abandon()
        known = self._loaded or next((identity for owner, identity in self._known if owner() is trainer), None)
        identity = self._identity = known or Identity()
        identity.agreed = trainer.step if identity.agreed is None else min(identity.agreed, trainer.step)
        self._loaded, self.run_id, self._next = None, None, None
        self._outcome, self._deadline, self._looked = "finished", float("inf"), time.monotonic()
        if run := self._connect(trainer, identity, known is None):
            delivery = self._delivery = Delivery(run, self.title, self._address)
            delivery.wait(lambda: delivery.opened or delivery.error, self._timeout)
            if isinstance(error := delivery.error, UnusedArgumentError):
                self._abandon()
                raise error
            if known is None and isinstance(delivery.error, TurretError):  # only a new run fails on a refusal
                refusal = delivery.trouble
                self._abandon()
                raise TurretError(f"{self.title} refuses the run: {refusal}\nCheck its address, login and arguments.")
            self._pass_on(trainer, whole=False)
            self._close_last(trainer)
        self._known = [each for each in self._known if each[0]() not in (None, trainer)]
        self._known.append((weakref.ref(trainer), identity))

    def _close_last(self, trainer: TrainerView) -> None:
        """Close the run after the user's later callbacks, if any, since their `on_train_end` may add a metric."""
        callbacks = trainer.callbacks
        self._closer = self._closer if self._closer in callbacks else None
        later = callbacks[callbacks.index(self._closer or self) + 1 :]
        hooks = [each.on_train_end for each in later if handles(each, "train_end")]
        if any(not f"{getattr(hook, '__module__', '')}".startswith("turret.callbacks.") for hook in hooks):
            self._closer = _Closer(self)
            trainer.add_callback(self._closer)

    def due(self, event: str, number: int) -> bool:
        return self._delivery is not None and time.monotonic() - self._looked >= _SECONDS

    def on_step_end(self, trainer: TrainerView) -> None:
        self._pass_on(trainer, whole=False)

    def _pass_on(self, trainer: TrainerView, *, whole: bool) -> None:
        """Queue the history's new rows. Unless `whole`, hold back the latest step, to which callbacks may add."""
        delivery, history, self._looked = self._delivery, trainer.history, time.monotonic()
        if delivery is None:
            return
        if not delivery.is_idle:  # queue no more: the history holds the unsent rows in far less memory
            delivery.warn_if_down(self._timeout)
            return
        assert self._identity is not None and delivery.opened is not None
        agreed, has = self._identity.agreed or 0, delivery.opened.step
        if has <= max(agreed, (self._next or 0) - 1):  # the tracker has no unchecked values of a lost attempt
            self._identity.agreed = None
        if self._next is None:
            self._announce(delivery)
        rows = history.since(min(has, agreed) if self._next is None else self._next)
        if not whole:
            rows.pop(history.last_step, None)
        self._next = history.last_step
        for name in sorted(set().union(*rows.values()) - self._names):
            self._names.add(name)
            if (key := self._key_of(name)) != name:
                logger.warning("%s cannot take the name `%s`, so it is `%s` there.", self.title, printable(name), key)
        delivery.add(rows)

    def _announce(self, delivery: Delivery) -> None:
        assert delivery.opened is not None
        self.run_id, _, prefix = delivery.opened
        if prefix:
            logger.warning("The %s run has another training's curves, so this one's are `%s...`.", self.title, prefix)

    def on_exception(self, trainer: TrainerView, error: BaseException) -> None:
        if isinstance(error, Exception):
            self._outcome = "failed"
            self._send_all(trainer)
            self.close(trainer, self._closer)
        else:  # a signal, whose sender may not wait long. `on_train_end` follows.
            self._outcome, self._deadline = "stopped", time.monotonic() + self._timeout

    def on_train_end(self, trainer: TrainerView) -> None:
        self._send_all(trainer)
        self.close(trainer, None)

    def close(self, trainer: TrainerView, closer: Callback | None) -> None:
        """Internal: end the tracked run, if `closer` is the callback chosen to do so (None for this one)."""
        if closer is not self._closer:
            return
        self._send_all(trainer)
        if delivery := self._delivery:
            if delivery.opened and delivery.opened.step > trainer.history.last_step:
                logger.warning(
                    "%s still shows steps %d to %d of a lost attempt, since it cannot delete them. They are corrected "
                    "when the run gets there.",
                    *(self.title, trainer.history.last_step + 1, delivery.opened.step),
                )
            delivery.close(self._outcome)
            # A client that is itself told to give up after `timeout` has a better message.
            if not delivery.wait(lambda: delivery.is_idle, self._timeout + 5, self._deadline + 5):
                logger.warning("%s has not confirmed the end of the run: %s", self.title, delivery.trouble)
                delivery.abandon()
            self._delivery = None

    def _send_all(self, trainer: TrainerView) -> None:
        if not (delivery := self._delivery):
            return
        if delivery.wait(lambda: delivery.is_idle, self._timeout, self._deadline):
            self._pass_on(trainer, whole=True)
            if delivery.wait(lambda: delivery.is_idle, self._timeout, self._deadline):
                return
        logger.warning(
            "%s may lack the steps after %d, of %d: %s\nNothing is lost: %s to send them.",
            *(self.title, min(delivery.sent, trainer.history.last_step), trainer.history.last_step, delivery.trouble),
            "run the script again, or call fit(steps=0)," if trainer.run_dir else "call fit(steps=0)",
        )
        self._abandon()

    def _abandon(self) -> None:
        if self._delivery:
            self._delivery.abandon()
        self._delivery = None

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._identity) if self._identity else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the run's identity, if any: the state may come from a user's own callback of the same name."""
        self._loaded = (
            Identity(state["token"], list(state["folders"]), state.get("agreed")) if "token" in state else None
        )


class _Closer(Callback):
    readonly = True

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    def on_train_end(self, trainer: TrainerView) -> None:
        self._tracker.close(trainer, self)
