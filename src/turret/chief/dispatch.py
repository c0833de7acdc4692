"""Call the callbacks that are due."""

import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import takewhile
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from turret import seeding
from turret.callbacks.base import EVENTS, Callback, handles, wants_tensors
from turret.checks import lints
from turret.chief.run import Run
from turret.errors import TowerError, TurretError, WorkerError, listed, logger
from turret.state.train_state import PRIMARY
from turret.step.captured import Captured, CaptureRequest


class FailedHook(NamedTuple):
    event: str
    callback: Callback
    attributes: dict[str, Any]  # the callback's, from before the call
    has_changed_things: bool  # whether calling it again might make a change twice


class Dispatcher:
    def __init__(self, run: Run, trainer: object) -> None:
        """Hooks are given `trainer`."""
        self._run = run
        self._trainer = trainer
        self._callbacks: list[Callback] = run.state.callbacks
        self.failed: FailedHook | None = None  # the hook that has raised, in a run that keeps checkpoints
        self._count = -1
        self._editors: list[Callback] = []
        self._ever_exposed: set[str] = set()

    def _listening(self, event: str) -> list[Callback]:
        if self._count != len(self._callbacks):  # a callback may add another
            self._count = len(self._callbacks)
            self._by_event = {name: [c for c in self._callbacks if handles(c, name)] for name in EVENTS}
            self._run.workers.edits_stale = True
        return self._by_event[event]

    def due(self, event: str, number: int | None) -> list[Callback]:
        """Return the callbacks whose hooks fire for an event. `number` is its step or epoch, if it has one."""
        return [callback for callback in self._listening(event) if number is None or callback.due(event, number)]

    def fire(self, event: str, due: list[Callback] | None = None, *arguments: Any) -> None:
        """Call the hooks of the `due` callbacks, or of all, in order. Each is removed from `due` as it is called."""
        run, due = self._run, list(self._listening(event)) if due is None else due
        if not due:
            return
        run.workers.check_graphs_before({id(callback) for callback in due if not callback.readonly})
        outer, run.event = run.event, event
        known = len(self._callbacks)
        try:
            while due:
                callback = due.pop(0)
                try:
                    self._call(callback, event, *arguments)
                except (TowerError, WorkerError) as error:  # from its evaluation, which the next `fit` can try again
                    is_loss = isinstance(error, WorkerError)
                    due[:0] = [callback] if callback.readonly or (is_loss and _can_be_repeated(callback)) else []
                    run.workers.interrupted |= is_loss and run.job.survives and not _can_be_repeated(callback)
                    raise
                if event == "step_start":
                    run.state.started.append(_hook_name(callback))
            while known < len(self._callbacks) and event not in ("train_end", "exception"):  # a hook has added one
                run.event, known = "train_start", known + 1
                self._call(self._callbacks[known - 1], "train_start")
        finally:
            run.event = outer
            run.workers.script.note()
            _make_floats(latest := run.state.history.latest)
            for name, value in run.state.built_in_metrics.items():
                if latest.get(name) is not value:
                    run.state.users_metrics.add(f"{PRIMARY}/{name}")

    def start_step(self, step: int) -> None:
        """Call the `on_step_start` hooks that this step has not had before a stop or an error."""
        due, had = [], Counter(self._run.state.started)
        for callback in self.due("step_start", step):
            had[_hook_name(callback)] -= 1
            due += [callback] if had[_hook_name(callback)] < 0 else []
        self.fire("step_start", due)

    def announce(self, error: BaseException) -> None:
        """Run `on_exception`, without letting a second error hide the first."""
        try:
            self.fire("exception", None, error)
        except Exception:
            logger.exception("A callback's on_exception raised in its turn.")

    def fire_pending(self) -> None:
        """Call the hooks for the end of the latest step and epoch that have not been called yet."""
        for event, due in list(self._run.state.pending.items()):
            self.fire(event, due)
            del self._run.state.pending[event]

    def _call(self, callback: Callback, event: str, *arguments: Any) -> None:
        run, groups = self._run, {}
        self._seed(callback, event)
        if not callback.readonly:
            run.watch(callback)
            repeats = event in ("step_start", "step_end") and callback.due(event, run.current_step + 1)
            groups = {} if repeats or event in ("train_end", "exception") else lints.scheduled_groups(run.state)
        run.workers.guard_state()
        own = run.workers.script.callbacks
        looks = run.job.keeps_checkpoints and (own.is_first_call(callback, event) or event == "exception")
        if looks:
            own.look()
        try:
            with self._noting_failure(callback, event):
                getattr(callback, f"on_{event}")(self._trainer, *arguments)
                if groups:
                    lints.refuse_overwriting(run.state, groups)
        except Exception:
            if event != "exception":
                raise
            logger.exception("A callback's on_exception raised in its turn.")  # the later ones still have to clean up
        finally:
            if looks:
                own.look(after=event)

    @contextmanager
    def _noting_failure(self, callback: Callback, event: str) -> Iterator[None]:
        workers, self.failed = self._run.workers, None
        if not (self._run.storage and workers.is_training):
            yield
            return
        attributes = dict(vars(callback))
        with nullcontext(lambda: False) if callback.readonly else workers.noticing_changes() as has_changed:
            try:
                yield
            except BaseException:
                self.failed = FailedHook(event, callback, attributes, True)
                with suppress(Exception):  # it must not hide the hook's own error
                    self.failed = FailedHook(event, callback, attributes, has_changed())
                raise

    def _seed(self, callback: Callback, event: str) -> None:
        """Seed a hook, so that its draws depend neither on the chief's last tower nor on where a resume began."""
        earlier = takewhile(lambda each: each is not callback, self._listening(event))
        twins = sum(type(each) is type(callback) and each.readonly == callback.readonly for each in earlier)
        key = seeding.base(self._run.job.seed, "callback", event, type(callback).__name__, callback.readonly, twins)
        seeding.seed_all(key + self._run.state.step, self._run.workers.devices[0])

    def update_edits(self) -> None:
        """Give the workers the callbacks' edits, if those may have changed."""
        self._listening("step_end")
        if self._run.workers.edits_stale:
            edits = [(callback, callback.worker_edit(self._trainer)) for callback in self._callbacks]  # type: ignore[arg-type]
            self._editors = [callback for callback, edit in edits if edit]
            self._run.workers.set_edits([edit for _, edit in edits if edit])

    def edits(self, step: int) -> list[int]:
        """Which of the workers' edits follow this step."""
        return [at for at, callback in enumerate(self._editors) if callback.due("worker_edit", step)]

    def request(self, step: int) -> CaptureRequest | None:
        """What the callbacks at the end of this step, or of the epoch that it may end, want to see of it."""
        curious = list(filter(wants_tensors, self._callbacks))
        due = curious and [
            callback
            for callback in curious
            if (callback in self._listening("step_end") and callback.due("step_end", step))
            or (callback in self._listening("epoch_end") and callback.due("epoch_end", self._run.state.epochs + 1))
        ]
        if not due:
            return None
        names = tuple(sorted({name for callback in due for name in callback.wants}))
        return CaptureRequest(names, any(c.wants_gradients for c in due), any(c.wants_tower_gradients for c in due))

    def epoch_end_wants(self) -> bool:
        """Whether a callback wants to see the last step of the current epoch."""
        due = self.due("epoch_end", self._run.state.epochs + 1)
        return any(map(wants_tensors, due))

    def show(self, captured: Captured | None) -> None:
        """Set `exposed`, `gradients` and `tower_gradients` of the run to what was captured in a step."""
        run = self._run
        run.exposed, run.gradients, run.tower_gradients = {}, {}, []
        if captured is None:
            return
        wanted, exposed = captured.request.exposed, captured.exposed
        self._ever_exposed |= captured.names
        if exposed and (unknown := [name for name in wanted if name not in self._ever_exposed]):
            known = listed(sorted(self._ever_exposed), 40) or "nothing: name tensors with turret.expose"
            raise TurretError(f"A callback wants {listed(unknown)}, but the towers expose {known}.")
        towers = range(max(exposed, default=-1) + 1)
        run.exposed = {name: [exposed.get(tower, {}).get(name) for tower in towers] for name in wanted}
        towers = range(max(captured.tower_gradients, default=-1) + 1)
        run.tower_gradients = [captured.tower_gradients.get(tower, {}) for tower in towers]
        run.gradients = captured.gradients


def _can_be_repeated(callback: Callback) -> bool:
    """Whether a hook that has been cut off has left nothing half done. `Evaluate` steps a scheduler last of all."""
    return (callback.readonly or callback.steps_plateau) and not callback.state_dict()


def _hook_name(callback: Callback) -> str:
    """Return a name for the callback's `on_step_start` that stays the same when the script is run again."""
    hook = callback.on_step_start
    names = getattr(getattr(hook, "__code__", None), "co_names", ())  # which tell one lambda from another
    return f"{getattr(hook, '__qualname__', type(callback).__name__)} {zlib.crc32(ascii(names).encode())}"


def _make_floats(metrics: dict[str, Any]) -> None:
    """Check what callbacks have put into `trainer.metrics`."""
    for name, value in list(metrics.items()):
        if type(value) is not float or type(name) is not str or name == "step":
            scalar = isinstance(value, torch.Tensor | np.ndarray) and np.prod(value.shape) == 1
            del metrics[name]
            if not isinstance(name, str) or name == "step" or not (scalar or isinstance(value, Real)):
                raise TurretError(
                    f'trainer.metrics takes numbers, under names other than "step", not {name!r}: {value!r}.'
                )
            metrics[name] = float(value.item() if scalar else value)
