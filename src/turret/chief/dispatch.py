"""Call the callbacks that are due."""

from typing import TYPE_CHECKING, Any

from turret import seeding
from turret.callbacks.base import EVENTS, Callback, handles
from turret.chief.state import RunState
from turret.chief.workers import Workers
from turret.errors import TurretError, listed, logger
from turret.state.job import NOTHING, CaptureRequest
from turret.step.update import Outcome

if TYPE_CHECKING:
    from turret.trainer import Trainer


class Dispatcher:
    def __init__(self, trainer: "Trainer", workers: Workers, state: RunState, callbacks: list[Callback]) -> None:
        self._trainer = trainer
        self._workers = workers
        self._state = state
        self._callbacks = callbacks
        self._count = -1
        self._ever_exposed: set[str] = set()

    def _listening(self, event: str) -> list[Callback]:
        if self._count != len(self._callbacks):  # a callback may add another
            self._count = len(self._callbacks)
            self._by_event = {name: [c for c in self._callbacks if handles(c, name)] for name in EVENTS}
        return self._by_event[event]

    def fire(self, event: str, number: int | None = None, *arguments: Any) -> None:
        """Call the hooks for an event, in order. `number` is its step or epoch, if it has one."""
        state, workers = self._state, self._workers
        due = [callback for callback in self._listening(event) if number is None or callback.due(event, number)]
        if not due:
            return
        # Otherwise a callback's random draws would depend on which tower the chief ran last.
        seeding.seed_all(seeding.base(workers.job.seed, "callback", event) + state.step, workers.devices[0])
        outer, state.event = state.event, event
        known = len(self._callbacks)
        try:
            for callback in due:
                self._call(callback, event, *arguments)
            while known < len(self._callbacks) and event not in ("train_end", "exception"):  # a hook has added one
                state.event, known = "train_start", known + 1
                self._call(self._callbacks[known - 1], "train_start")
        finally:
            state.event = outer
            state.check_metrics()

    def _call(self, callback: Callback, event: str, *arguments: Any) -> None:
        if not callback.readonly:
            self._workers.watch()
        try:
            getattr(callback, f"on_{event}")(self._trainer, *arguments)
        except Exception:
            if event != "exception":
                raise
            logger.exception("A callback's on_exception raised in its turn.")  # the later ones still have to clean up

    def needs_pause(self, step: int) -> bool:
        """Whether workers have to wait after this step."""
        for callback in self._listening("step_end"):
            if callback.due("step_end", step):
                return True
        for callback in self._by_event["step_start"]:
            if callback.due("step_start", step + 1):
                return True
        return self.wants(step + 1) is not NOTHING

    def wants(self, step: int) -> CaptureRequest:
        """What the callbacks at the end of this step, or of the epoch that it may end, want to see of it."""
        curious = [c for c in self._callbacks if c.wants or c.wants_gradients or c.wants_tower_gradients]
        if not curious:
            return NOTHING
        epoch = self._state.epochs + 1
        due = [
            callback
            for callback in curious
            if (callback in self._listening("step_end") and callback.due("step_end", step))
            or (callback in self._by_event["epoch_end"] and callback.due("epoch_end", epoch))
        ]
        names = tuple(sorted({name for callback in due for name in callback.wants}))
        wants = CaptureRequest(names, any(c.wants_gradients for c in due), any(c.wants_tower_gradients for c in due))
        return wants if due else NOTHING

    def show(self, wants: CaptureRequest, outcome: Outcome | None) -> None:
        """Lay out what was wanted of a step."""
        state, looks = self._state, outcome.looks if outcome else None
        state.exposed, state.tower_gradients = {}, []
        state.gradients = (outcome.gradients if outcome else None) or {}
        if looks is None:
            return
        self._ever_exposed |= looks.names
        if looks.exposed and (unknown := [name for name in wants.exposed if name not in self._ever_exposed]):
            known = listed(sorted(self._ever_exposed), 40) or "nothing: name tensors with turret.expose"
            raise TurretError(f"A callback wants {listed(unknown)}, but the towers expose {known}.")
        towers = range(max(looks.exposed, default=-1) + 1)
        state.exposed = {name: [looks.exposed.get(tower, {}).get(name) for tower in towers] for name in wants.exposed}
        towers = range(max(looks.tower_gradients, default=-1) + 1)
        state.tower_gradients = [looks.tower_gradients.get(tower, {}) for tower in towers]
