"""Measure where a step's time goes on each worker."""

import os
import sys

from tqdm.auto import tqdm

from turret.callbacks.arguments import location
from turret.callbacks.base import Callback
from turret.callbacks.view import TrainerView
from turret.distributed.clock import PHASES
from turret.errors import TurretError, logger, whole_number
from turret.text import printable, table

_MUCH_PADDING = 0.3
_ADVICE = {
    "data": "Prepare the data ahead, or give a DataLoader `num_workers`.",
    "forward": "That is the model's own work: more devices, `precision` or `compile` can shorten it.",
    "backward": "That is the model's own work: more devices, `precision` or `compile` can shorten it.",
    "waiting": "The workers are unevenly loaded: make `towers` a multiple of `devices`, and give each a free core.",
    "exchange": "A larger batch gives more work for each exchange of gradients.",
    "optimizer": "A larger batch gives more work for each update.",
    "callbacks": "Have callbacks and checkpoints fire less often, and mark those that change nothing `readonly`.",
}


class Profile(Callback):
    """In each `fit`, let `skip` steps pass, time the next `steps`, and print a table that names the bottleneck.

    `seconds[worker][phase]` then holds the time of a mean step. With `trace`, a folder, each worker also writes
    a torch.profiler trace there.
    """

    readonly = True

    def __init__(self, steps: int = 50, *, skip: int = 5, trace: str | os.PathLike[str] | None = None) -> None:
        self._steps = whole_number("steps", steps)
        self._skip = whole_number("skip", skip, least=0)
        self._trace = None if trace is None else location("trace", trace)
        self._first = 0
        self._timing = False
        self.seconds: list[dict[str, float]] = []

    def on_train_start(self, trainer: TrainerView) -> None:
        if sum(isinstance(callback, Profile) for callback in trainer.callbacks) > 1:
            raise TurretError("`callbacks` has two Profiles, but a worker has one clock. Keep one of them.")
        self._first = trainer.history.last_step + self._skip + 1
        self._timing, self.seconds = False, []
        if self._trace:
            try:
                self._trace.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise TurretError(
                    f"`trace` must be a folder to write in, but {self._trace}: {error.strerror}."
                ) from error

    def due(self, event: str, number: int) -> bool:
        return number == self._first + (self._steps - 1 if event == "step_end" else 0)

    def on_step_start(self, trainer: TrainerView) -> None:
        trainer.start_timing(self._trace)
        self._timing = True

    def on_step_end(self, trainer: TrainerView) -> None:
        if not self._timing:
            return
        totals = trainer.stop_timing()
        self._timing, last = False, trainer.history.last_step
        steps = last - self._first + 1
        if steps > 0:
            self.seconds = [{phase: s / steps for phase, s in worker.items()} for worker in totals]
        if self.seconds:
            traces = f"\nThe traces are in {printable(self._trace)}." if self._trace else ""
            heading = f"Milliseconds a step, over steps {self._first} to {last}:"
            tqdm.write(f"{heading}\n{report(self.seconds)}{_on_padding(trainer)}{traces}")
            sys.stdout.flush()

    def on_train_end(self, trainer: TrainerView) -> None:
        self.on_step_end(trainer)
        if not self.seconds:
            logger.warning(
                "Profile timed nothing: it starts at step %d. Train for longer, or lower `skip`.", self._first
            )


def _on_padding(trainer: TrainerView) -> str:
    if (share := trainer.padding()) < _MUCH_PADDING:
        return ""
    has_lengths = trainer.objectives[-1].lengths is not None
    advice = "More `towers` would" if has_lengths else "With several `towers`, `lengths=` would"
    return f"\nPadding is {share:.0%} of the first batch. {advice} save much of that, and keep the gradient."


def report(seconds: list[dict[str, float]]) -> str:
    """Return a table of each worker's phases, and a line that names the bottleneck."""
    rows = [
        [worker, *(f"{1000 * s:.3f}" for s in (*(phases[phase] for phase in PHASES), sum(phases.values())))]
        for worker, phases in enumerate(seconds)
    ]
    # The others wait for the busiest worker, so its time is the one to shorten. They also wait out callbacks.
    work = [sum(s for phase, s in phases.items() if phase not in ("waiting", "callbacks")) for phases in seconds]
    busiest = work.index(max(work))
    phases = seconds[busiest] | {"callbacks": seconds[0]["callbacks"]}
    slowest = max(PHASES, key=phases.__getitem__)
    share = phases[slowest] / max(sum(phases.values()), 1e-12)
    where = f" on worker {0 if slowest == 'callbacks' else busiest}" if len(seconds) > 1 else ""
    grid = table([["worker", *PHASES, "total"], *rows], ">" * (len(PHASES) + 2))
    return f"{grid}\nBottleneck: {slowest}{where}, {share:.0%} of a step. {_ADVICE[slowest]}"
