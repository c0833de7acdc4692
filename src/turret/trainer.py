"""The Trainer: Turret's public methods."""

import os
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import nn
from torch.utils.data import DataLoader

from turret.callbacks import base
from turret.callbacks.base import Callback
from turret.callbacks.checkpoint import Checkpoint
from turret.callbacks.view import TrainerView
from turret.checkpoint.history import History
from turret.checkpoint.places import local_folder, place
from turret.checks.verify.diagnosis import Report, verify
from turret.chief import fitting, preparation
from turret.chief.checkpointing.frozen import FrozenWeights
from turret.chief.checkpointing.parent_run import ParentRun
from turret.chief.checkpointing.storage import Storage
from turret.chief.limits import Limits
from turret.chief.objective import Objective, check_model, checked_objectives
from turret.chief.rounds import with_trial_round
from turret.chief.run import Retention, Run
from turret.chief.workers import Workers
from turret.data.kinds import holds_examples, source_to_evaluate
from turret.data.lengths import GivenLengths
from turret.data.source import Source
from turret.distributed import devices as device_choice
from turret.distributed import launchers
from turret.distributed.devices import Devices
from turret.errors import ALLOWANCES, TowerError, TurretError, number, one_of, whole_number
from turret.gradients.transforms import Transform
from turret.state import eval_weights
from turret.state.averages import Averages
from turret.state.counting import adapted
from turret.state.job import Job
from turret.state.loss_scale import LossScale
from turret.state.train_state import PRIMARY, TrainState, optimizer_key
from turret.step.evaluation import Request
from turret.step.scoring import Scoring, checked_scorers
from turret.strategies import choice
from turret.strategies.base import Strategy
from turret.strategies.placement import Placement
from turret.tower.binding import Binding, Input
from turret.tower.context import Context
from turret.tower.modes import PRECISIONS
from turret.tower.predictor import Predictor, names_of


class Trainer:
    """Trains `model` in place by running `tower(model, *slice_of_a_batch)` on each device.

    For a given number of `towers`, the number of devices changes how long training takes, and nothing else.
    docs/reference/api.md describes every argument.
    """

    def __init__(
        self,
        model: nn.Module,
        tower: Callable[..., Any],
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        data: Any,
        *,
        batch_size: int | None = None,
        lengths: GivenLengths = None,
        steps_per_epoch: int | None = None,
        scheduler: Any = None,
        grad_transforms: Sequence[Transform] = (),
        tower_grad_transforms: Sequence[Transform] = (),
        secondary: Sequence[Objective] = (),
        devices: Devices = "auto",
        towers: int | Literal["auto"] | None = None,
        strategy: str | Strategy = "auto",
        exact: bool = False,
        precision: str | None = None,
        compile: bool = False,
        nonfinite: str = "raise",
        callbacks: Sequence[Callback] = (),
        run_dir: str | os.PathLike[str] | None = None,
        restarts: int = 0,
        seed: int = 0,
        progress: bool = True,
        self_check: bool = True,
        cuda_graphs: bool = False,
        allow: Collection[str] = (),
    ) -> None:
        launch = launchers.detect()
        check_model(model, may_be_meta=bool(launch and launch.rank))
        one_of("precision", precision, tuple(PRECISIONS))
        one_of("nonfinite", nonfinite, ("raise", "skip"))
        flags = {"exact": exact, "compile": compile, "cuda_graphs": cuda_graphs}
        for name, flag in (flags | {"progress": progress, "self_check": self_check}).items():
            one_of(name, flag, (True, False))
        if isinstance(allow, str) or not isinstance(allow, Collection):
            raise TurretError(f'`allow` must be a tuple of words, as in allow=("stream",), but it is {allow!r}.')
        for word in allow:
            one_of("allow", word, ALLOWANCES)
        seeks_towers = isinstance(towers, str) and towers == "auto"
        towers = None if seeks_towers else towers
        places = [launch.device(devices)] if launch else device_choice.resolve(devices)
        launch = launch and replace(launch, has_device=isinstance(devices, list | tuple))
        primary = Objective(
            tower,
            optimizer,
            data,
            name=PRIMARY,
            batch_size=batch_size,
            lengths=lengths,
            scheduler=scheduler,
            grad_transforms=grad_transforms,
            tower_grad_transforms=tower_grad_transforms,
        )
        job = Job(
            checked_objectives(model, secondary, primary),
            (launch.size if launch else len(places)) if towers is None else whole_number("towers", towers),
            choice.resolve(strategy),
            exact,
            precision,
            compile,
            nonfinite,
            whole_number("seed", seed, least=0),
            None if steps_per_epoch is None else whole_number("steps_per_epoch", steps_per_epoch),
            self_check,
            keeps_checkpoints=run_dir is not None,
            survives=run_dir is not None and bool(restarts or launch),
            cuda_graphs=cuda_graphs,
            allow=frozenset(allow),
        )
        self._objectives = (*secondary, primary)
        keyed = [
            (optimizer_key(objective.name, at), each, objective.schedulers_of(each))
            for objective in self._objectives
            for at, each in enumerate(objective.optimizers)
        ]
        state = TrainState(
            model,
            optimizers={key: each for key, each, _ in keyed},
            loss_scales={each.name: LossScale.initial(precision) for each in self._objectives},
            schedulers={key: list(map(adapted, schedulers)) for key, _, schedulers in keyed if schedulers},
            unchecked={each.name: 1 for each in self._objectives},
        )
        workers = Workers(job, state, places, launch)
        preparation.check_combination(job, state, workers.size)
        job.strategy.check_model(model)
        if seeks_towers:
            preparation.check_choice_of_towers(job)
        if launch is None and workers.size > 1:
            preparation.check_shipping(job, state)
        if run_dir is not None and not (isinstance(run_dir, str | os.PathLike) and os.fspath(run_dir)):
            raise TurretError(f"`run_dir` must be a path, a URL or None, but it is {run_dir!r}.")
        if whole_number("restarts", restarts, least=0) and (launch or run_dir is None):
            raise TurretError(
                "`restarts` cannot replace a launcher's processes. Use torchrun --max-restarts, or requeue the job."
                if launch
                else "`restarts` may have to go back to a checkpoint, so it needs a `run_dir`."
            )
        if not isinstance(callbacks, Sequence):
            raise TurretError(f"`callbacks` must be a list, but it is {callbacks!r}.")
        storage = None if run_dir is None else Storage(place("run_dir", run_dir), workers)
        self._run = Run(job, state, workers, storage, int(restarts), progress, towers is not None, seeks_towers)
        self._job, self._state, self._workers = job, state, workers
        self._default_checkpoint = Checkpoint()
        for callback in callbacks:
            self.add_callback(callback)
        weakref.finalize(self, workers.close)

    def fit(self, steps: int | None = None, epochs: int | None = None, *, minutes: float | None = None) -> History:
        """Train until the run has made `steps` steps or `epochs` epochs in all, or this call has lasted `minutes`."""
        self._check_idle("fit")
        steps = None if steps is None else whole_number("steps", steps, least=0)
        epochs = None if epochs is None else whole_number("epochs", epochs, least=0)
        if minutes is not None:
            minutes = number("minutes", minutes, lambda value: value > 0, "above 0")
        self._run.deadline = None if minutes is None else time.monotonic() + 60 * minutes
        if self.run_dir and not any(isinstance(callback, Checkpoint) for callback in self.callbacks):
            self.add_callback(self._default_checkpoint)
        self._run.call("fit", partial(fitting.fit, self._run, self, Limits(steps, epochs)))
        return self.history

    def evaluate(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        tower: Callable[..., Any] | None = None,
        metrics: Mapping[str, Any] | None = None,
        lengths: GivenLengths = None,
    ) -> dict[str, float]:
        """The loss and the logged metrics over `data`, in eval mode, each example counted once.

        `tower` replaces the primary one, and may return None. `metrics` maps an exposed name to its scorer: a function
        of all examples' values, or an object with `update`, `compute` and `reset`.
        """
        source = self._source_to_evaluate(data, batch_size, lengths, tower)
        scorers, binding = checked_scorers(metrics), None if tower is None else Binding(tower)

        def evaluate() -> dict[str, float]:
            scoring = Scoring(scorers, self._job.seed, self._workers.devices[0])
            request = Request(source, self.step, self.epoch, list(scorers), tower=binding)
            with scoring.running():
                scores = self._workers.evaluate(request, scoring)
                scores.update(scoring.results(scores))
            return scores if scores.weightless else dict(scores)  # which torch.save and YAML take

        return self._run.call("evaluate", evaluate, source)

    def predict(
        self,
        data: Any,
        outputs: Sequence[str] | str,
        batch_size: int | None = None,
        *,
        lengths: GivenLengths = None,
        tower: Callable[..., Any] | None = None,
        seed: int | None = None,
    ) -> dict[str, torch.Tensor]:
        """The exposed tensors named in `outputs`, for each example of `data` in order, on the CPU.

        `tower` replaces the primary one. `seed` replaces the trainer's, so each one gives other samples.
        """
        source = self._source_to_evaluate(data, batch_size, lengths, tower)
        request = Request(
            *(source, self.step, self.epoch, names_of("outputs", outputs)),
            predicts=True,
            tower=None if tower is None else Binding(tower),
            seed=None if seed is None else whole_number("seed", seed, least=0),
        )
        return self._run.call("predict", partial(self._workers.evaluate, request), source)

    def _source_to_evaluate(self, data: Any, batch_size: int | None, lengths: GivenLengths, tower: object) -> Source:
        """With `Rollouts`, data for the training tower is collated as their examples are, and any other as prompts."""
        primary = self._job.primary
        source = source_to_evaluate(primary.examples, data, batch_size, lengths)
        if primary.rollouts:
            source.collate = (primary.examples if tower is None else primary.source).collate
        return source

    def predictor(
        self, inputs: Sequence[str] | str, outputs: Sequence[str] | str, device: str | torch.device | None = None
    ) -> Callable[..., dict[str, torch.Tensor]]:
        """A function from `inputs` to the exposed `outputs`. It runs in this process, with the live weights."""
        run, settings = self._run, self.settings
        return Predictor(
            self.model,
            self._job.primary.binding,
            names_of("inputs", inputs),
            names_of("outputs", outputs),
            None if device is None else device_choice.parse(device),
            self._job.precision,
            lambda place: Context(run.current_step, run.current_epoch, training=False, device=place, settings=settings),
            self._workers.eval_weights,
        )

    def verify(self) -> Report:
        """Compare one batch's gradient, cut into towers, with the uncut one, and the workers with each other."""

        def check() -> Report:
            device = self._workers.devices[0]
            if self._run.method == "verify":
                preparation.prepare(self._job, self._state, device, self._workers.size)
            device = self._job.strategy_in_use.home or device
            with self._workers.whole_model(), self._workers.script.paused():
                job = with_trial_round(self._job, self._state, device)
                return verify(job, self._state, device, self._workers.losses if self._workers.size > 1 else None)

        return self._run.call("verify", check)

    def padding(self) -> float:
        """The share of padding in the towers' inputs for a first batch, or 0 if that cannot be told."""
        return preparation.share_of_padding(self._job, self._workers.devices[0])

    def stop(self) -> None:
        """End the current `fit` after this step's callbacks. At the start of a step, that step is not run."""
        self._run.stopping = True

    def resize(self, devices: Devices) -> None:
        """Change the workers. From a callback, that happens before the next step. Towers and result stay the same."""
        workers = self._workers
        if workers.launch:
            raise TurretError(
                f"resize cannot change the processes of {workers.launch.launcher}. Start the job again at another "
                "size: it resumes from its `run_dir`."
            )
        places = device_choice.in_place_of(workers.devices, devices)
        size = min(len(places), self._job.towers)
        preparation.check_combination(self._job, self._state, size)
        if size > 1 and workers.size == 1:
            preparation.check_shipping(self._job, self._state)
        workers.resize(places)
        if not self._run.method:
            workers.dismiss_surplus()

    def save(self, *, keep: int | None = None, best: int | None = None) -> None:
        """Ask, from a callback, for a checkpoint at the end of this pause, or else of the next.

        From then on, the run keeps the checkpoint of step `best` and the last `keep`. The largest `keep` so far counts.
        """
        run = self._run
        if run.storage is None or run.method != "fit" or run.event in ("train_end", "exception"):
            raise TurretError(
                "save needs a `run_dir`, and works in a callback while `fit` trains. Each `fit` ends with one."
            )
        run.retention = Retention(
            run.retention.keep if keep is None else max(whole_number("keep", keep), run.retention.keep or 0),
            run.retention.best if best is None else whole_number("best", best, least=0),
        )
        run.saving = True

    def keep_data(self, data: Any, batch_size: int | None = None, *, lengths: GivenLengths = None) -> None:
        """Check data for `evaluate` or `predict`. Given before `fit`, it is sent to the workers once for all calls."""
        source = source_to_evaluate(self._job.primary.examples, data, batch_size, lengths)
        if source.on_chief and not self._run.method:
            self._workers.kept_streams.append(source)
        data = data.dataset if type(data) is DataLoader and data.batch_sampler is not None else data
        if holds_examples(data) and not self._run.method and not any(data is kept for kept in self._job.kept_data):
            self._job.kept_data.append(data)

    @contextmanager
    def editing(self, *, tensors: bool = True) -> Iterator[None]:
        """Send what a `readonly` callback changes in this block to every worker. `tensors=False` costs far less."""
        self._run.check_paused("editing")
        if tensors:
            self._run.watch(self)
        with self._workers.changing_attributes():
            yield

    @contextmanager
    def whole_model(self) -> Iterator[None]:
        """In a callback, gather a sharded model on the host for this block. With any other model it does nothing."""
        if self.shards_weights:
            self._run.check_paused("whole_model")
        with self._workers.whole_model():
            yield

    def average_weights(self, averages: Averages, share: float) -> None:
        """Move an `EMA`'s averages this `share` of the way to the weights, wherever those are."""
        self._workers.average_weights(averages, share)

    @contextmanager
    def eval_weights(self) -> Iterator[None]:
        """In a callback, put a schedule-free optimizer in eval mode for this block. With any other it does nothing."""
        if eval_weights.switchable(self._state):
            self._run.check_paused("eval_weights")
        with self._workers.eval_weights():
            yield

    def leave_out_frozen(self) -> None:
        """Have checkpoints keep only a checksum of each parameter that is never trained. Call it before any `fit`."""
        if self._run.storage is None or self._run.storage.has_begun:
            raise TurretError(
                "Leaving out frozen weights needs a `run_dir`, and has to be asked for before the trainer's first "
                "`fit`, while the weights are still the script's."
            )
        self._run.storage.frozen = FrozenWeights(self._workers, keeps_originals=self._run.restarts > 0)

    def branch_from(self, path: str | os.PathLike[str], step: int | None = None) -> None:
        """Start from another run's checkpoint, unless this run has one of its own. Call it before any `fit`."""
        parent_run = ParentRun(place("path", path), None if step is None else whole_number("step", step, least=0))
        if self._run.parent_run or self._run.method or self._state.step:
            raise TurretError("A trainer takes one Branch, which has to be given before its first `fit`.")
        parent_run.check_apart(self._run.storage.directory.place if self._run.storage else None)
        self._run.parent_run = parent_run

    def start_timing(self, trace: str | os.PathLike[str] | None = None) -> None:
        """Start timing each worker's phases, from a step's callback. With a `trace` folder, each writes a profile."""
        self._run.check_paused("start_timing")
        if not self._workers.is_training:
            raise TurretError("start_timing works in a step's or an epoch's callback, when the workers are training.")
        self._workers.start_clock(None if trace is None else str(local_folder("trace", trace)))

    def stop_timing(self) -> list[dict[str, float]]:
        """Each worker's seconds by phase, from `start_timing` until now or the end of training."""
        self._run.check_paused("stop_timing")
        self._workers.stop_clock()
        return self._workers.seconds

    def add_callback(self, callback: Callback) -> None:
        """Add a callback after the others."""
        base.check(callback)
        if self._run.event:
            self._run.check_paused("add_callback")
        if isinstance(callback, Checkpoint) and self._default_checkpoint in self.callbacks and not self._run.method:
            self._state.callbacks.remove(self._default_checkpoint)
        view: TrainerView = self  # so that mypy checks that Trainer fits this protocol
        callback.on_attach(view)
        self._state.callbacks.append(callback)

    def close(self) -> None:
        """End the worker processes, which a later call starts again, and upload what a remote `run_dir` has gained."""
        self._check_idle("close")
        self._workers.close()
        if self._run.storage:
            self._run.storage.directory.close()

    def _check_idle(self, name: str) -> None:
        if self._run.method:
            raise TurretError(
                f"{name} cannot be called while `{self._run.method}` is running. To end a run, call stop()."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Trainer stays in its own process; in a tower, use turret.context()")

    @property
    def model(self) -> nn.Module:
        return self._state.model

    @property
    def optimizer(self) -> Any:
        """The primary objective's optimizer, or list of optimizers, as it was passed."""
        return self._objectives[-1].optimizer

    @property
    def scheduler(self) -> Any:
        """The primary objective's scheduler as it was passed: None, one, or a list."""
        return self._objectives[-1].scheduler

    @property
    def step(self) -> int:
        """The current step, counted from 1, in a step's callbacks. Elsewhere, the number of finished steps."""
        return self._run.current_step

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 1, in a step's or an epoch's callbacks. Elsewhere, the number finished."""
        return self._run.current_epoch

    @property
    def examples(self) -> int:
        """How many examples the primary objective has used in the whole run."""
        return self._state.examples

    @property
    def towers(self) -> int:
        return self._job.towers

    @property
    def run_dir(self) -> Path | None:
        """The run directory. For a URL it is the local copy, and what a callback writes there is uploaded."""
        return self._run.storage.directory.path if self._run.storage else None

    @property
    def history(self) -> History:
        return self._state.history

    @property
    def metrics(self) -> dict[str, float]:
        """The latest step's metrics. Numbers that a callback adds join the history."""
        return self._state.history.latest

    @property
    def settings(self) -> dict[str, Any]:
        """Plain values that towers read as `turret.context().settings`."""
        return self._state.settings

    @property
    def exposed(self) -> dict[str, list[Any]]:
        """`exposed[name][tower]` of the latest step, for the names in a due callback's `wants`."""
        return self._run.exposed

    @property
    def gradients(self) -> dict[str, torch.Tensor]:
        """The latest step's averaged gradients, before transforms, if a due callback `wants_gradients`."""
        return self._run.gradients

    @property
    def tower_gradients(self) -> list[dict[str, torch.Tensor]]:
        """`tower_gradients[tower][name]` of the latest step, if a due callback `wants_tower_gradients`."""
        return self._run.tower_gradients

    @property
    def signature(self) -> dict[str, Input]:
        """The dtype and shape of each of the primary tower's inputs, from a first batch."""
        if self._job.primary.rollouts:
            raise TurretError("With Rollouts there is no first batch to take a `signature` from.")
        part = preparation.first_micro_batch(self._job, self._job.primary, self._workers.devices[0])
        if part.failure:
            raise TowerError(f"Loading the first batch raised {part.failure}", tower=part.tower)
        return self._job.primary.binding.inputs(part.data)

    @property
    def placement(self) -> Placement | None:
        """Under ShardedOptimizer, which worker owns each trained parameter."""
        return self._job.strategy.place(self._job.plans(self._state, self._workers.size), self._workers.size)

    @property
    def shards_weights(self) -> bool:
        """Whether a callback needs `whole_model` for the weights, once training has begun."""
        workers, strategy = self._workers, self._job.strategy_in_use
        return strategy.offloads or (strategy.shards_weights and max(workers.size, workers.group.size) > 1)

    @property
    def objectives(self) -> tuple[Objective, ...]:
        """The objectives, in the order of their updates. The last is the primary one."""
        return self._objectives

    @property
    def callbacks(self) -> tuple[Callback, ...]:
        return tuple(self._state.callbacks)

    @property
    def description(self) -> dict[str, Any]:
        """The run's options and sizes, as plain values."""
        return self._run.describe()

    @property
    def logged(self) -> frozenset[str]:
        """The names among `metrics` that the step itself has given, and not a callback, `generate` or `score`."""
        return self._run.logged

    @property
    def saving(self) -> bool:
        """Whether a checkpoint has been asked for, and not yet made."""
        return self._run.saving
