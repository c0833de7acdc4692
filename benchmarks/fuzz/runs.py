"""Draw a configuration, run it with and without disturbances, and compare."""

import random
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch

import turret
from benchmarks.fuzz import parts
from turret import callbacks
from turret.cuda_graphs.recording import Recording
from turret.strategies.separability import why_not_separable
from turret.torch_internals import step_hook_count

STEPS = 12
LOSS_TOLERANCE = 0.01  # without `exact`
ENDS = ("limit", "stop at the start", "stop at the end", "tower raises", "raises at the start", "raises at the end")


class Leg(NamedTuple):
    """One call of `fit`."""

    devices: int
    strategy: str
    end: str
    step: int  # at which it ends
    resumes: bool  # with a new trainer; otherwise that of the leg before goes on, on its own devices


class Edit(NamedTuple):
    name: str
    event: str
    every: int


class Configuration(NamedTuple):
    seed: int
    towers: int
    layers: list[str]
    tower: str
    data: str
    optimizer: str
    scheduler: str
    precision: str | None
    extras: list[str]
    edits: list[Edit]
    legs: list[Leg]
    examples: int = parts.EXAMPLES
    patches: Sequence[str] = ()
    cuda_graphs: bool = False  # in the disturbed run
    exact: bool = True  # likewise. Without it, collectives start during the backward pass.

    def with_graphs(self) -> "Configuration":
        """And with four times the steps between events, so that there are some to replay.

        Three in four lose the parts that rule graphs out.
        """
        edits = [edit._replace(every=4 * edit.every) for edit in self.edits]
        legs = [
            leg._replace(
                step=4 * leg.step, strategy="auto" if leg.strategy in ("fully_sharded", "offloaded") else leg.strategy
            )
            for leg in self.legs
        ]
        graphed = self._replace(cuda_graphs=True, edits=edits, legs=legs)
        if self.seed % 4 == 0:
            return graphed
        layers = [name for name in self.layers if name not in parts.EAGER]
        legs = [leg._replace(end=leg.end.replace("tower raises", "raises at the start")) for leg in legs]
        return graphed._replace(layers=layers, legs=legs, tower="plain" if self.tower in parts.EAGER else self.tower)

    def inexact(self) -> "Configuration":
        """Under autocast, torch fails on a scripted graph that has first run unoptimized, as under `exact`."""
        return self._replace(exact=False, precision=None if "scripted" in self.layers else self.precision)

    @property
    def is_unsound(self) -> bool:
        return self.tower == parts.OUTSIDE or parts.CARRIED in self.layers

    @property
    def is_replayable(self) -> bool:
        reads_step = any(leg.end == "tower raises" for leg in self.legs)
        return self.cuda_graphs and not reads_step and parts.EAGER.isdisjoint([*self.layers, self.tower])


def draw(seed: int, most_devices: int) -> Configuration:
    chance = random.Random(seed)
    pick, towers = chance.choice, chance.randint(2, 5)
    ends = [(pick(ENDS), step) for step in sorted(chance.sample(range(1, STEPS), chance.randint(1, 3)))]
    strategies = ["auto", "replicated", "sharded_optimizer", "fully_sharded", "offloaded"]
    configuration = Configuration(
        seed,
        towers,
        chance.sample(list(parts.LAYERS), chance.randint(1, 3)),
        *(pick(list(kinds)) for kinds in (parts.TOWERS, parts.DATA, parts.OPTIMIZERS, parts.SCHEDULERS)),
        precision=pick([None, None, None, "bf16"]),
        extras=[name for name in ("secondary", "clipping", "EMA", "evaluation", "patience") if chance.random() < 0.3],
        edits=[
            Edit(name, event, 1 if event == "epoch_end" else chance.randint(1, 5))
            for name in chance.sample(list(parts.EDITS), chance.randint(0, 3))
            for event in [pick(["step_start", "step_end", "epoch_end"])]
        ],
        legs=[
            Leg(chance.randint(1, min(towers, most_devices)), pick(strategies), end, step, chance.random() < 0.7)
            for end, step in [*ends, ("limit", STEPS)]
        ],
        patches=[name for name in parts.PATCHES if chance.random() < 0.15],
    )
    if (unsound := chance.random()) < 0.08:  # it has to come to the first replay, and no tower may be cut off
        legs = [leg._replace(step=max(leg.step, 3), end="limit") for leg in configuration.legs]
        configuration = configuration._replace(legs=legs, tower=parts.OUTSIDE)
        if unsound < 0.03:
            configuration = configuration._replace(tower="plain", layers=[*configuration.layers, parts.CARRIED])
    needs_two = any("batch norm" in name for name in configuration.layers)  # examples in each tower
    return configuration if needs_two else configuration._replace(examples=pick([parts.EXAMPLES, *parts.FEW_LEFT]))


class DisturbanceError(Exception):
    pass


class _Disturber(turret.Callback):
    readonly = True

    def __init__(self) -> None:
        self.leg: Leg | None = None

    def due(self, event: str, number: int) -> bool:
        return self.leg is not None and self.leg.step == number and self.leg.end.endswith(event.removeprefix("step_"))

    def on_step_start(self, trainer: turret.Trainer) -> None:
        if self.leg and self.leg.step == trainer.step:
            if self.leg.end.startswith("raises"):
                raise DisturbanceError
            trainer.stop()

    on_step_end = on_step_start


def _failing(tower: Callable[..., Any], failing_steps: list[int]) -> Callable[..., Any]:
    def failing(model: parts.Network, x: torch.Tensor, y: torch.Tensor) -> Any:
        here = turret.context()
        loss = tower(model, x, y)
        if failing_steps and here.training and here.step in failing_steps and here.tower == here.step % 2:
            raise DisturbanceError
        return loss

    return failing


def _edit(name: str, data: Any, trainer: turret.Trainer) -> None:
    with trainer.whole_model():
        parts.EDITS[name](trainer, data=data)


class _Run:
    """What a script would build."""

    def __init__(self, c: Configuration, devices: int, strategy: str, run_dir: str | None) -> None:
        torch.manual_seed(c.seed)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of TorchScript
            model = parts.Network(c.layers)
        optimizer = parts.OPTIMIZERS[c.optimizer](model.parameters())
        data, batch_size = parts.DATA[c.data](c.examples)
        self.disturber, self.failing_steps, self.ema = _Disturber(), list[int](), callbacks.EMA(0.9)
        hooks = [turret.every(e.every, partial(_edit, e.name, data), event=e.event) for e in c.edits]
        hooks.insert(len(hooks) // 2, self.disturber)
        hooks += [parts.Patience()] if "patience" in c.extras else []
        hooks += [self.ema] if "EMA" in c.extras else []
        hooks += [callbacks.Evaluate(parts.examples(50), 5, batch_size=20)] if "evaluation" in c.extras else []
        hooks += [callbacks.Checkpoint(every=4, keep=1)] if run_dir else []
        second = turret.Objective(
            parts.plain, torch.optim.Adam(model.last.parameters()), parts.examples(60), name="second", batch_size=20
        )
        self.steps = c.legs[-1].step
        gpus, can_offload = torch.cuda.device_count(), not (why_not_separable(optimizer) or step_hook_count(optimizer))
        self.trainer = turret.Trainer(
            model,
            _failing(parts.counting() if c.tower == parts.OUTSIDE else parts.TOWERS[c.tower], self.failing_steps),
            optimizer,
            data,
            batch_size=batch_size,
            scheduler=parts.SCHEDULERS[c.scheduler](optimizer),
            grad_transforms=[turret.clip_norm(0.5)] if "clipping" in c.extras else [],
            secondary=[second] if "secondary" in c.extras else [],
            devices=[f"cuda:{at % gpus}" if gpus else "cpu" for at in range(devices)],
            towers=c.towers,
            strategy=turret.FullySharded(offload=can_offload) if strategy == "offloaded" else strategy,
            exact=c.exact,
            cuda_graphs=c.cuda_graphs,
            precision=c.precision,
            nonfinite="skip",
            callbacks=hooks,
            run_dir=run_dir,
            seed=c.seed,
            progress=False,
        )

    def go(self, leg: Leg) -> None:
        self.disturber.leg, self.failing_steps[:] = leg, [leg.step] if leg.end == "tower raises" else []
        try:
            with suppress(DisturbanceError):
                self.trainer.fit(leg.step if leg.end == "limit" else self.steps)
        except turret.TowerError as error:
            if DisturbanceError.__name__ not in str(error):
                raise

    def outcome(self) -> dict[str, Any]:
        trainer = self.trainer
        optimizers = [getattr(each.optimizer, "inner", each.optimizer) for each in trainer.objectives]
        history = {name: torch.tensor(values, dtype=torch.float64) for name, values in trainer.history.items()}
        return {
            "model": trainer.model.state_dict(),
            "optimizers": [{k: v for k, v in each.state_dict()["state"].items() if v} for each in optimizers],
            "history": history,
            "averages": self.ema.state_dict()["averages"],
        }


@contextmanager
def noting_replays() -> Iterator[list[int]]:
    """The steps that this process replays."""

    def replay(recording: Recording, batch: Any, at: Any, control: Any) -> Any:
        steps.append(at.step)
        return original(recording, batch, at, control)

    steps, original = list[int](), Recording.replay
    with mock.patch.object(Recording, "replay", replay):
        yield steps


def difference(configuration: Configuration) -> str | None:
    """How the disturbed run differs from the undisturbed one, unless it is right or has rightly been refused."""
    is_shared = any(leg.devices > 1 for leg in configuration.legs)
    name = "centre" if parts.CARRIED in configuration.layers else "calls" if is_shared else None
    with ExitStack() as undo:
        for owner, key, value in map(parts.PATCHES.get, configuration.patches):
            undo.enter_context(mock.patch.object(owner, key, value))
        try:
            return _difference(configuration)
        except turret.TowerError as error:
            if not (configuration.is_unsound and f"{name}`" in str(error)):
                raise
            return None


def _difference(configuration: Configuration) -> str | None:
    reference = _Run(configuration._replace(cuda_graphs=False, exact=True), 1, "auto", None)
    reference.trainer.fit(reference.steps)
    with tempfile.TemporaryDirectory() as run_dir:
        run = None
        try:
            for leg in configuration.legs:
                if run is None or leg.resumes:
                    if run:
                        run.trainer.close()
                    run = _Run(configuration, leg.devices, leg.strategy, run_dir)
                run.go(leg)
        finally:
            if run:
                run.trainer.close()
    assert run is not None
    try:
        actual, expected, tolerance = run.outcome(), reference.outcome(), 0.0
        if not configuration.exact:  # Adam makes much of a rounding error in a weight that hardly matters
            actual, expected, tolerance = actual["history"]["loss"], expected["history"]["loss"], LOSS_TOLERANCE
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=0, equal_nan=True, check_device=False)
    except AssertionError as error:
        return str(error)
    return None
