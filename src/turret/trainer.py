"""The Trainer: Turret's public methods."""

import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch import nn
from torch.utils.data import DataLoader

from turret.callbacks import base
from turret.callbacks.base import Callback
from turret.callbacks.checkpoint import Checkpoint
from turret.callbacks.early_stopping import EarlyStopping
from turret.callbacks.ema import EMA
from turret.callbacks.evaluate import Evaluate
from turret.chief import fitting, preparation
from turret.chief.objective import Objective, check_model, tasks_of
from turret.chief.ranks import on_every_rank
from turret.chief.saving import identity
from turret.chief.state import RunState
from turret.chief.storage import Storage
from turret.chief.workers import Workers
from turret.cluster import devices as device_choice
from turret.cluster import launchers
from turret.cluster.devices import Devices
from turret.cluster.processes import signals
from turret.data.kinds import holds_examples, source_beside
from turret.data.source import Source
from turret.errors import TowerError, TurretError, one_of, whole_number
from turret.gradients.transforms import Transform
from turret.runs.history import History
from turret.state.job import Job
from turret.strategies import choice
from turret.strategies.base import Strategy
from turret.strategies.placement import Placement
from turret.strategies.sharded import ShardedOptimizer
from turret.tower.binding import Input
from turret.tower.modes import PRECISIONS
from turret.tower.predictor import Predictor, names_of
from turret.verify.diagnosis import Report, verify

T = TypeVar("T")


class Trainer:
    """Trains `model` in place by running `tower(model, *slice_of_a_batch)` on each device.

    For a given number of `towers`, the number of devices changes how long training takes, and nothing else.
    docs/api.md describes every argument.
    """

    def __init__(
        self,
        model: nn.Module,
        tower: Callable[..., Any],
        optimizer: torch.optim.Optimizer,
        data: Any,
        *,
        batch_size: int | None = None,
        steps_per_epoch: int | None = None,
        scheduler: Any = None,
        grad_transforms: Sequence[Transform] = (),
        tower_grad_transforms: Sequence[Transform] = (),
        secondary: Sequence[Objective] = (),
        devices: Devices = "auto",
        towers: int | None = None,
        strategy: str | Strategy | choice.Async = "auto",
        exact: bool = False,
        precision: str | None = None,
        compile: bool = False,
        nonfinite: str = "raise",
        callbacks: Sequence[Callback] = (),
        run_dir: str | os.PathLike[str] | None = None,
        restarts: int = 0,
        seed: int = 0,
        progress: bool = True,
    ) -> None:
        check_model(model)
        one_of("precision", precision, tuple(PRECISIONS))
        one_of("nonfinite", nonfinite, ("raise", "skip"))
        for name, flag in {"exact": exact, "compile": compile, "progress": progress}.items():
            one_of(name, flag, (True, False))
        launch = launchers.detect()
        places = [launch.device(devices)] if launch else device_choice.resolve(devices)
        workers = launch.size if launch else len(places)
        primary = Objective(
            tower,
            optimizer,
            data,
            name="",
            batch_size=batch_size,
            scheduler=scheduler,
            grad_transforms=grad_transforms,
            tower_grad_transforms=tower_grad_transforms,
        )
        self._job = Job(
            model,
            tasks_of(model, secondary, primary),
            workers if towers is None else whole_number("towers", towers),
            choice.resolve(strategy),
            exact,
            precision,
            compile,
            nonfinite,
            whole_number("seed", seed, least=0),
            None if steps_per_epoch is None else whole_number("steps_per_epoch", steps_per_epoch),
        )
        self._workers = Workers(self._job, places, launch)
        preparation.check_combination(self._job, self._workers.size)
        if launch is None and self._workers.size > 1:
            preparation.check_shipping(self._job)

        self._state = RunState()
        self._schedulers = {each.name: each.scheduler for each in (*secondary, primary) if each.scheduler is not None}
        self._callbacks: list[Callback] = []
        self._default_checkpoint = Checkpoint()
        self._storage = None
        if run_dir is not None:
            if not isinstance(run_dir, str | os.PathLike) or not os.fspath(run_dir):
                raise TurretError(f"`run_dir` must be a path or None, but it is {run_dir!r}.")
            path = Path(run_dir).expanduser().absolute()
            self._storage = Storage(path, self._workers, self._state, self._schedulers, self._callbacks)
        self._restarts = whole_number("restarts", restarts, least=0)
        if restarts and (launch or run_dir is None):
            raise TurretError(
                "`restarts` cannot replace a launcher's processes. Use torchrun --max-restarts, or requeue the job."
                if launch
                else "`restarts` goes on from the last checkpoint, so it needs a `run_dir`."
            )
        if not isinstance(callbacks, Sequence):
            raise TurretError(f"`callbacks` must be a list, but it is {callbacks!r}.")
        self._towers_given = towers is not None
        self._progress = progress
        self._inside: str | None = None  # the public method that is running
        for callback in callbacks:
            self.add_callback(callback)
        weakref.finalize(self, self._workers.close)

    def fit(self, steps: int | None = None, epochs: int | None = None) -> History:
        """Train until the run has made `steps` steps or `epochs` epochs in all; with neither, until stopped."""
        if self._inside:
            raise TurretError(f"fit cannot be called while `{self._inside}` is running. To end a run, call stop().")
        steps = None if steps is None else whole_number("steps", steps, least=0)
        epochs = None if epochs is None else whole_number("epochs", epochs, least=0)
        self._run("fit", lambda: fitting.fit(self, steps, epochs))
        return self.history

    def evaluate(self, data: Any, batch_size: int | None = None) -> dict[str, float]:
        """The primary tower's loss and logged metrics over `data`, in eval mode, each example counted once."""
        source = self._source_for(data, batch_size)
        return self._run("evaluate", lambda: self._workers.evaluate(source, self.step, self.epoch, None), source)

    def predict(
        self, data: Any, outputs: Sequence[str] | str, batch_size: int | None = None
    ) -> dict[str, torch.Tensor]:
        """The exposed tensors named in `outputs`, for each example of `data` in order, on the CPU."""
        source, names = self._source_for(data, batch_size), names_of("outputs", outputs)
        return self._run("predict", lambda: self._workers.evaluate(source, self.step, self.epoch, names), source)

    def predictor(
        self, inputs: Sequence[str] | str, outputs: Sequence[str] | str, device: str | torch.device | None = None
    ) -> Callable[..., dict[str, torch.Tensor]]:
        """A function from `inputs` to the exposed `outputs`. It runs in this process, with the live weights."""
        job, state = self._job, self._state
        return Predictor(
            job.model,
            job.primary.binding,
            names_of("inputs", inputs),
            names_of("outputs", outputs),
            None if device is None else device_choice.parse(device),
            job.precision,
            lambda place: job.context(state.step_in_hand, state.epoch_in_hand, place),
        )

    def verify(self) -> Report:
        """Compare one batch's gradient, cut into towers, with the uncut one. Nothing is changed."""

        def check() -> Report:
            device = self._workers.devices[0]
            if self._inside == "verify":
                preparation.prepare(self._job, device)
            return verify(self._job, self._state.step + 1, self._state.epochs + 1, device)

        return self._run("verify", check)

    def stop(self) -> None:
        """End the `fit` in hand after this step's callbacks. At the start of a step, that step is not run."""
        self._state.stopping = True

    def add_callback(self, callback: Callback) -> None:
        """Add a callback after the others."""
        base.check(callback)
        if isinstance(callback, Checkpoint):
            if self._storage is None:
                raise TurretError("A Checkpoint callback needs a `run_dir` to write to.")
            if self._default_checkpoint in self._callbacks and not self._inside:
                self._callbacks.remove(self._default_checkpoint)
            if any(isinstance(other, Checkpoint) for other in self._callbacks):
                raise TurretError("`callbacks` has two Checkpoints. Give one of them all the options.")
        if isinstance(callback, Evaluate):
            callback._check_name(self._callbacks)
        if isinstance(callback, Checkpoint | EarlyStopping | EMA):  # a sweep may give one to each of its trainers
            callback.load_state_dict(vars(callback).setdefault("_at_first", callback.state_dict()))
        if isinstance(callback, Evaluate) and not self._inside:
            data = callback._data
            data = data.dataset if type(data) is DataLoader and data.batch_sampler is not None else data
            self._job.known += [data] if holds_examples(data) else []
        if isinstance(callback, EMA):
            callback._workers = self._workers
        self._callbacks.append(callback)

    def close(self) -> None:
        """End the worker processes. A later call that needs them starts new ones."""
        if self._inside:
            raise TurretError(f"close cannot be called while `{self._inside}` is running. To end a run, call stop().")
        self._workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Trainer stays in its own process; in a tower, use turret.context()")

    @property
    def model(self) -> nn.Module:
        return self._job.model

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The primary objective's."""
        return self._job.primary.optimizer

    @property
    def step(self) -> int:
        """In a step's callbacks, that step, counted from 1. Otherwise the number of finished steps."""
        return self._state.step_in_hand

    @property
    def epoch(self) -> int:
        """In a step's or an epoch's callbacks, that epoch, counted from 1. Otherwise the number finished."""
        return self._state.epoch_in_hand

    @property
    def examples(self) -> int:
        """How many examples the primary objective has used in the whole run."""
        return self._state.examples

    @property
    def towers(self) -> int:
        return self._job.towers

    @property
    def run_dir(self) -> Path | None:
        return self._storage.directory.path if self._storage else None

    @property
    def history(self) -> History:
        return self._state.history

    @property
    def metrics(self) -> dict[str, float]:
        """The latest step's metrics. Numbers that a callback adds join the history."""
        return self._state.metrics

    @property
    def settings(self) -> dict[str, Any]:
        """Plain values that towers read as `turret.context().settings`."""
        return self._job.settings

    @property
    def exposed(self) -> dict[str, list[Any]]:
        """`exposed[name][tower]` of the latest step, for the names in a due callback's `wants`."""
        return self._state.exposed

    @property
    def gradients(self) -> dict[str, torch.Tensor]:
        """The latest step's averaged gradients, before transforms, if a due callback `wants_gradients`."""
        return self._state.gradients

    @property
    def tower_gradients(self) -> list[dict[str, torch.Tensor]]:
        """`tower_gradients[tower][name]` of the latest step, if a due callback `wants_tower_gradients`."""
        return self._state.tower_gradients

    @property
    def signature(self) -> dict[str, Input]:
        """The dtype and shape of each of the primary tower's inputs, from a first batch."""
        part = preparation.first_part(self._job, self._job.primary, self._workers.devices[0])
        if part.failure:
            raise TowerError(f"Loading the first batch raised {part.failure}", tower=part.tower)
        return self._job.primary.binding.inputs(part.data)

    @property
    def placement(self) -> Placement | None:
        """Under ShardedOptimizer, which worker owns each trained parameter."""
        job, workers = self._job, self._workers.size
        if not isinstance(job.strategy, ShardedOptimizer):
            return None
        return job.strategy._place([job.plan(task, workers) for task in job.tasks], workers)

    def _source_for(self, data: Any, batch_size: int | None) -> Source:
        return source_beside(self._job.primary.source, data, batch_size)

    def _describe(self) -> dict[str, Any]:
        """The settings of the run, as plain values."""
        job, workers = self._job, self._workers
        return {
            "model": type(job.model).__name__,
            "parameters": sum(parameter.numel() for parameter in job.model.parameters()),
            "tower": job.primary.binding.name,
            **identity(job),
            "batches per pass": job.primary.source.batches,
            "devices": f"{workers.size} x {workers.devices[0].type}",
            "launcher": workers.launch.launcher if workers.launch else None,
            "strategy": repr(job.strategy),
            **{name: getattr(job, name) for name in ("exact", "precision", "compile", "nonfinite")},
            "torch": str(torch.__version__),
        }

    def _run(self, name: str, action: Callable[[], T], source: Source | None = None) -> T:
        """Carry out a public method: within the one that is running, if a callback called it."""
        if self._inside:
            if self._workers.group.busy:
                raise TurretError(f"{name} cannot be called from a tower, a transform or a hook. Use a callback.")
            return action()
        workers, fits = self._workers, name == "fit"
        if torch.is_autocast_enabled(workers.devices[0].type) or (fits and torch.is_inference_mode_enabled()):
            raise TurretError(
                f"{name} was called under autocast or inference mode, which would hold for this process alone. "
                "Call it outside; for autocast, pass `precision`."
            )
        if name in ("evaluate", "predict") and self._storage and workers.is_chief:
            self._storage.warn_if_not_resumed(name)
        self._inside = name
        try:
            with workers.entered(name, source):
                workers.group.signal = 0
                with (
                    signals.deferred(lambda number: setattr(workers.group, "signal", number)) if fits else nullcontext()
                ):
                    averages = [callback for callback in self._callbacks if isinstance(callback, EMA)]
                    stateful = self._schedulers | {f"/EMA {at}": ema for at, ema in enumerate(averages)}
                    return on_every_rank(workers, action, self._state if fits else None, stateful)
        finally:
            self._inside = None
