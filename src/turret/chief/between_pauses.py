"""The chief's part while the workers run on by themselves: say when they are to pause, and record each step."""

from turret.callbacks.base import Callback
from turret.chief.dispatch import Dispatcher
from turret.chief.limits import Limits
from turret.chief.progress import Progress
from turret.chief.run import Run
from turret.errors import TurretError, WorkerError, listed
from turret.step.captured import Captured, CaptureRequest
from turret.step.metrics import beside
from turret.worker.executor import ChiefHooks

CHECKED_STEP = 100  # after which the workers are compared, and parameters without a gradient are reported


class _StoppedError(TurretError):
    """A callback that pauses nobody has called `stop` or `save`, so the step that the workers have begun is dropped."""


class StepRunner:
    """The executor calls `_plan` and `_record` within an update, so that an ordinary step costs no message."""

    def __init__(self, run: Run, dispatcher: Dispatcher, limits: Limits) -> None:
        self.progress: Progress | None = None
        self._run, self._dispatcher, self._limits = run, dispatcher, limits
        self._request: CaptureRequest | None = None  # what callbacks want to see of the first step
        # By step: whose `on_step_end` is due, and whether in the pause that follows rather than as soon as it can be.
        self._due: dict[int, tuple[list[Callback], bool]] = {}
        self._has_checked_saving = False
        self._looks = 2  # looks left after the first steps, to tell set-up on first use from per-step changes

    def run_until_pause(self, step: int) -> Captured | None:
        """Run steps from `step` on. If callbacks want to see something of `step`, run only it and return that."""
        workers = self._run.workers
        executor, self._request = workers.worker.executor, self._dispatcher.request(step)
        try:
            workers.train(step, self._request, ChiefHooks(self._plan, self._record))
        except _StoppedError:
            return workers.captured(step, None)
        except WorkerError:
            fault = executor and executor.fault  # of a callback that pauses nobody, which the loss must not hide
            if fault and not isinstance(fault, _StoppedError | WorkerError):
                raise fault from None
            raise
        return workers.captured(step, self._request)

    def _plan(self, step: int, ends_pass: bool) -> tuple[bool, list[int]]:
        """Whether the workers are to pause after this step, and which edits they make first."""
        run, dispatcher, per_epoch = self._run, self._dispatcher, self._run.job.steps_per_epoch
        executor = run.workers.worker.executor
        assert executor is not None
        due, edits = dispatcher.due("step_end", step), dispatcher.edits(step)
        waited_for = self._request or (due and (not executor.weights_current or any(c.pauses for c in due)))
        self._due[step] = due, bool(waited_for)
        pause = (
            waited_for
            or (step % per_epoch == 0 if per_epoch else ends_pass)
            or step in (self._limits.steps, CHECKED_STEP)
            or run.workers.group.signal
            or run.is_stopping()
            or run.saving
            or (run.storage and self._metrics_of_round(step))  # one of which may be a checkpoint's `best`
            or run.workers.has_news
            or (run.storage and run.storage.directory.failed)
            or dispatcher.due("step_start", step + 1)
            or dispatcher.request(step + 1)
        )
        return bool(pause), edits

    def _metrics_of_round(self, step: int) -> dict[str, float]:
        """What `generate` and `score` have logged, if this step begins a round of `Rollouts`."""
        latest = self._run.workers.worker.rollouts.round if self._run.job.primary.rollouts else None
        return latest.metrics if latest and latest.step == step else {}

    def _record(self, step: int, metrics: dict[str, float], examples: int) -> None:
        """Enter a finished step in the history, and call the callbacks that need no pause."""
        run, state, storage = self._run, self._run.state, self._run.storage
        run.is_unsaved, run.logged = True, frozenset(metrics)
        of_round = self._metrics_of_round(step)
        twice = sorted(of_round.keys() & metrics.keys()) if of_round else []
        beside(metrics, of_round)
        if storage:
            storage.directory.close_step(state.history)
        state.history.append(step, metrics)
        if self._looks and storage and run.workers.worker.executor and run.workers.worker.executor.weights_current:
            self._looks -= 1
            run.workers.script.look(is_narrow=True)
        state.examples, state.started = state.examples + examples, []
        due, waited_for = self._due.pop(step)
        if due:
            state.pending["step_end"] = due
        if run.exposed or run.gradients or run.tower_gradients:
            self._dispatcher.show(None)
        if self.progress:
            self.progress.update(step, state.epochs + 1, metrics["loss"], examples)
        if twice:
            raise TurretError(f"The tower logs {listed(twice)}, and so does `generate` or `score`. Use two names.")
        if due and not waited_for:
            run.workers.group.catch_up()
            asked = run.stopping, run.saving
            try:
                self._dispatcher.fire_pending()
            finally:
                run.workers.show_own_state()
            if (run.stopping, run.saving) != asked:
                raise _StoppedError
        if storage:
            storage.directory.keep_up(state.history)
        if storage and not self._has_checked_saving:
            self._has_checked_saving = True
            storage.check_after_first_step()
