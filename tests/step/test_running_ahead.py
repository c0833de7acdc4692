"""With the host a step ahead of the GPU, a run is the same as with a pause after every step."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import Dataset

import turret
from tests import oracle
from tests.helpers import (
    GPU_LAYOUTS,
    adamw,
    assert_close,
    assert_identical,
    classify,
    examples,
    mlp,
    noisy_mlp,
    sgd,
    slow,
    trainer,
)
from turret.callbacks import EMA, CopyWeights

pytestmark = pytest.mark.cuda
on_gpus = pytest.mark.parametrize(("devices", "strategy"), GPU_LAYOUTS)

DATA = examples(96)  # three steps an epoch
FAULTS = ("nan", "overflow", "0/0", "no weight", "all 0/0", "raises", "lone reach")


def pausing():
    return turret.every(1, lambda run: None, readonly=True)


def faulty(part, faults):
    """A tower with the faults {step: kind}, on its tower 1."""

    def tower(model, x, y):
        here = turret.context()
        fault = faults.get(here.step) if here.tower == 1 or faults.get(here.step) == "all 0/0" else None
        if fault == "raises" and here.step not in here.settings.get("mended", ()):
            raise ValueError("not yet")
        x /= 2  # a second run must not see this
        counted = (x[:, 0] > -9) * (fault not in ("0/0", "all 0/0", "no weight", "lone reach"))
        logits = model[part](x) + model["target"](x) + (model["spare"](x) if fault == "lone reach" else 0)
        losses = F.cross_entropy(logits, y, reduction="none") * {"nan": math.nan, "overflow": 3000}.get(fault, 1)
        loss = (losses * counted).sum() / counted.sum() if fault in ("0/0", "all 0/0") else losses.mean()
        return turret.Loss(loss, counted.sum())

    return tower


def outcome(faults, critic_faults, *, pauses, precision=None, nonfinite="skip", **layout):
    """All that a run leaves, and what it had left at each error, after which it goes on."""
    parts = {"main": noisy_mlp(), "critic": noisy_mlp(), "spare": mlp(), "target": noisy_mlp().requires_grad_(False)}
    model, ema, left = nn.ModuleDict(parts), EMA(0.9), []
    optimizers = adamw(nn.ModuleList([model.main, model.spare])), sgd(model.critic)
    schedulers = lr_scheduler.OneCycleLR(optimizers[0], 0.01, 12), lr_scheduler.ExponentialLR(optimizers[1], 0.9)
    critic = turret.Objective(
        faulty("critic", critic_faults), optimizers[1], name="critic", repeat=2, scheduler=schedulers[1]
    )
    callbacks = [ema, CopyWeights(model.main, model.target, tau=0.5), *[pausing()] * pauses]
    options = {"precision": precision, "nonfinite": nonfinite, "scheduler": schedulers[0], "callbacks": callbacks}
    options |= {"batch_size": 32, "towers": 3, "exact": True, "secondary": [critic], "steps_per_epoch": 100}
    with trainer(model, faulty("main", faults), optimizers[0], DATA, **options, **layout) as run:
        while True:
            error = None
            try:
                run.fit(steps=8)
            except (turret.TowerError, turret.NonFiniteError) as caught:
                error = caught
            tensors = [model.state_dict(), [o.state_dict()["state"] for o in optimizers], ema.state_dict()["averages"]]
            plain = [run.step, [s.state_dict() for s in schedulers], [o.param_groups[0]["lr"] for o in optimizers]]
            where = error and (type(error), error.step, error.tower, getattr(error, "parameter", None))
            left.append((copy.deepcopy(tensors), repr([*plain, dict(run.history), where])))
            if not isinstance(error, turret.TowerError):
                return left
            run.settings["mended"] = [*run.settings.get("mended", ()), error.step]


def assert_same_ahead_and_not(faults, critic_faults, layout, **options):
    expected = outcome(faults, critic_faults, pauses=True, **options)
    actual = outcome(faults, critic_faults, pauses=False, devices=layout[0], strategy=layout[1], **options)
    assert [plain for _, plain in actual] == [plain for _, plain in expected]
    torch.testing.assert_close([t for t, _ in actual], [t for t, _ in expected], rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("layout", [*GPU_LAYOUTS[:2], *map(slow, GPU_LAYOUTS[2:])], ids=str)
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_gives_the_same_bits(fault, layout):
    precision = "fp16" if fault == "overflow" else None
    assert_same_ahead_and_not({3: fault, 4: fault, 7: fault}, {6: fault}, layout, precision=precision)


some_faults = st.dictionaries(st.integers(1, 8), st.sampled_from(FAULTS), max_size=4)


@pytest.mark.slow
@settings(max_examples=20)
@given(some_faults, some_faults, st.sampled_from(GPU_LAYOUTS), st.sampled_from([None, "fp16"]), st.booleans())
def test_any_mix_of_faults_gives_the_same_bits(faults, critic_faults, layout, precision, skips):
    options = {"precision": precision, "nonfinite": "skip" if skips else "raise"}
    assert_same_ahead_and_not(faults, critic_faults, layout, **options)


@on_gpus
@pytest.mark.parametrize("fault", ["0/0", "no weight", "all 0/0", "lone reach"])
def test_a_tower_of_weight_zero_is_the_definitions(devices, strategy, fault):
    model, twin = (nn.ModuleDict({"main": noisy_mlp(), "spare": mlp(), "target": mlp()}) for _ in range(2))
    tower, optimizer, plain = faulty("main", {2: fault, 5: fault}), adamw(model), adamw(twin)
    with trainer(model, tower, optimizer, DATA, batch_size=32, towers=3, devices=devices, strategy=strategy) as run:
        run.fit(steps=6)
    for step, batch in zip(range(1, 7), oracle.batches(DATA, 32), strict=False):
        towers = itertools.count()

        def by_hand(model, x, y, step=step, towers=towers):
            return faulty("main", {1: fault} if step in (2, 5) and next(towers) == 1 else {})(model, x, y)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(turret, "context", lambda: type("Here", (), {"step": 1, "tower": 1}))
            if not (fault == "all 0/0" and step in (2, 5)):
                oracle.update(twin, by_hand, plain, [field.clone() for field in batch], towers=3, step=step)
    assert_close(model, twin, 1e-4)
    assert_close(optimizer, plain, 1e-4)


def test_only_the_dropped_step_and_the_next_are_run_twice_and_a_tower_that_raised_never():
    def tower(model, x, y):
        calls.append(step := turret.context().step)
        if step == 7:
            raise ValueError(f"call {len(calls)}")
        return classify(model, x, y) * (math.nan if step in (3, 6) else 1)

    calls = []
    with trainer(tower=tower, data=examples(320), batch_size=32, nonfinite="skip") as run:
        with pytest.raises(turret.TowerError, match="call 9") as caught:
            run.fit(steps=9)
        assert calls == [1, 2, 3, 4, 3, 4, 5, 6, 7, 6]
        assert (caught.value.step, run.step, run.history.steps("skipped")) == (7, 6, [3, 6])


@on_gpus
def test_an_error_leaves_the_scheduler_and_the_data_as_the_last_good_update_did(devices, strategy):
    def tower(model, x, y):
        here = turret.context()
        return classify(model, x, y) * (math.nan if (here.step, here.tower) == (5, 1) and not here.settings else 1)

    model, twin = noisy_mlp(), noisy_mlp()
    optimizer, plain = adamw(model), adamw(twin)
    ours, theirs = (lr_scheduler.ExponentialLR(each, 0.8) for each in (optimizer, plain))
    layout = {"batch_size": 32, "towers": 2, "devices": devices, "strategy": strategy}
    with trainer(model, tower, optimizer, DATA, scheduler=ours, **layout) as run:
        with pytest.raises(turret.NonFiniteError, match="tower 1 at step 5"):
            run.fit(steps=9)
        assert (run.step, ours.last_epoch, optimizer.param_groups[0]["lr"]) == (4, 4, pytest.approx(0.01 * 0.8**4))
        run.settings["mended"] = True
        run.fit(steps=9)
    oracle.train(twin, classify, plain, DATA, batch_size=32, towers=2, steps=9, scheduler=theirs)
    assert_close(model, twin, 1e-4)


class Forgetful(lr_scheduler.LRScheduler):
    calls = 0

    def get_lr(self):
        self.calls += 1
        return [0.1 / self.calls]

    def state_dict(self):
        return {}


def counting_its_calls(optimizer):
    calls = itertools.count(1)
    return lr_scheduler.LambdaLR(optimizer, lambda _: 1 / next(calls))


@pytest.mark.parametrize("schedule", [Forgetful, counting_its_calls])
def test_a_scheduler_that_cannot_be_restored_still_steps_once_an_update(schedule):
    def tower(model, x, y):
        return classify(model, x, y) * (math.nan if turret.context().step == 3 else 1)

    optimizer = sgd(model := mlp())
    run = trainer(
        model, tower, optimizer, examples(320), batch_size=32, scheduler=schedule(optimizer), nonfinite="skip"
    )
    assert run.fit(steps=6)["lr"] == pytest.approx([0.1 / step for step in range(1, 7)])


def test_a_dataset_that_reads_the_weights_sees_those_of_its_step():
    class Reading(Dataset):
        def __init__(self, model):
            self.model = model

        def __len__(self):
            return 96

        def __getitem__(self, index):
            return DATA[0][index] + self.model["main"][4].bias.detach().sum().cpu(), DATA[1][index]

    def fit(callbacks):
        model = nn.ModuleDict({"main": noisy_mlp(), "target": mlp()})
        options = {"batch_size": 16, "towers": 2, "exact": True, "callbacks": callbacks}
        trainer(model, faulty("main", {3: "0/0"}), data=Reading(model), **options).fit(steps=6)
        return model

    assert_identical(fit([]), fit([pausing()]))


@on_gpus
@pytest.mark.parametrize("weight", [-1.0, math.nan])
def test_a_weight_that_is_no_weight_is_refused(devices, strategy, weight):
    def tower(model, x, y):
        here = turret.context()
        return turret.Loss(classify(model, x, y), x.new_full((), weight if (here.step, here.tower) == (2, 1) else 1))

    with trainer(tower=tower, towers=2, devices=devices, strategy=strategy) as run:
        with pytest.raises(turret.TowerError, match=r"Tower 1 .* step 2.* finite and not negative"):
            run.fit(steps=4)
        assert run.step == 1


@on_gpus
def test_a_tower_that_needs_what_a_retaken_update_wrote_does_not_fail(devices, strategy):
    def tower(model, x, y):
        here = turret.context()
        if here.step == 4:
            model["queue"].filled += 1
        if here.step == 5:
            assert model["queue"].filled.item() == 1
        counted = (x[:, 0] > -9) * ((here.step, here.tower) != (4, 1))
        losses = F.cross_entropy(model["net"](x), y, reduction="none")
        return turret.Loss((losses * counted).sum() / counted.sum(), counted.sum())

    model = nn.ModuleDict({"net": mlp(), "queue": nn.Module()})
    model["queue"].register_buffer("filled", torch.zeros(()))
    with trainer(model, tower, data=examples(320), batch_size=32, towers=2, devices=devices, strategy=strategy) as run:
        assert len(run.fit(steps=8)["loss"]) == 8
