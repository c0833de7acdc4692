"""Peak memory on the chief's stand-in GPU, in sizes of the weights, and what happens when there is too little."""

import gc
import json
from contextlib import contextmanager, suppress
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import turret
from tests.helpers import adamw, assert_close, assert_identical, classify, counters, examples, slow, trainer
from turret.callbacks import Checkpoint, Evaluate

pytestmark = [pytest.mark.cuda, pytest.mark.standin, pytest.mark.timeout(300)]
WIDTH = 256
WEIGHTS = 24 * (WIDTH + 1) * WIDTH * 4  # bytes


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr("tests.standin.cuda.GPUS", 4)
    monkeypatch.setenv("STANDIN_GPUS", "4")


def blocks():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(24)))


def regress(model, x):
    return model(x).square().mean()


def peak_of(action):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = counters().used
    action()
    return (counters().peak - before) / WEIGHTS


def fit(model, tower=regress, steps=(3,), examples=4, **options):
    data = torch.randn(8 * examples, WIDTH)
    with trainer(model, tower, adamw(model), data, batch_size=examples, **options) as run:
        for count in steps:
            run.fit(steps=count)


GOALS = {
    "one GPU": (4.0, {"devices": 1}),
    "Replicated": (4.3, {"devices": 4}),
    "Replicated, exact": (5.0, {"devices": 4, "exact": True}),
    "ShardedOptimizer": (3.0, {"devices": 4, "strategy": "sharded_optimizer"}),
    "FullySharded": (1 + 4 / 24, {"devices": 4, "strategy": "fully_sharded"}),
    "FullySharded, exact": (1.4, {"devices": 4, "strategy": "fully_sharded", "exact": True}),
    "offload": (0.2, {"devices": 1, "strategy": turret.FullySharded(offload=True)}),
}


@pytest.mark.usefixtures("four_gpus")
@pytest.mark.parametrize("layout", GOALS)
@pytest.mark.slow
def test_the_goal_holds_through_a_save_a_second_fit_and_a_resume(layout, tmp_path):
    goal, options = GOALS[layout]
    options = options | {"run_dir": tmp_path, "grad_transforms": [turret.clip_norm(1.0)]}

    def peak(*steps):
        return peak_of(lambda: fit(blocks(), steps=steps, callbacks=[Checkpoint(2)], **options))

    peaks = peak(3, 5), peak(8)
    assert goal * 0.7 < max(peaks) < goal + 0.02  # which is for the activations


@pytest.mark.usefixtures("four_gpus")
@pytest.mark.parametrize(
    "case", ["bf16", "frozen", "frozen in bf16", "towers", "evaluation", "a user's transform", "checkpoint"]
)
@pytest.mark.slow
def test_sharded_weights_do_not_pile_up(case):
    model, options = blocks(), {"devices": 4, "strategy": "fully_sharded"}
    if "frozen" in case:
        model[1:].requires_grad_(False)
    options |= {
        "towers": 12 if case == "towers" else 4,
        "precision": "bf16" if "bf16" in case else None,
        "callbacks": [Evaluate(torch.randn(8, WIDTH), 1)] * (case == "evaluation"),
        "grad_transforms": [lambda gradients: gradients] * (case == "a user's transform"),
    }
    tower = partial(checkpoint, regress, use_reentrant=False) if case == "checkpoint" else regress
    assert peak_of(lambda: fit(model, tower, examples=12, **options)) < (0.5 if "frozen" in case else 1.3)


@pytest.mark.parametrize("exact", [False, True])
def test_towers_that_gather_do_not_each_keep_a_gradient(exact):
    def tower(model, x):
        return turret.gather(model[12:](turret.gather(model[:12](x))[: len(x)])).square().mean()

    few, many = (peak_of(lambda t=t: fit(blocks(), tower, examples=20, towers=t, exact=exact)) for t in (2, 20))
    assert many < few + (4 if exact else 0.5)  # the tree of sums holds one for each level


@contextmanager
def capped(weights):
    """The chief's GPU has room for so many times the weights."""
    gc.collect()
    torch.ops.standin.set_capacity(counters().used + int(weights * WEIGHTS))
    try:
        yield
    finally:
        torch.ops.standin.set_capacity(1 << 62)


@pytest.mark.parametrize(
    ("room", "options", "advice"),
    [
        (0.5, {"devices": 1}, r"ShardedOptimizer.*FullySharded"),
        (1.5, {"devices": 1}, r"Raise `towers`.*ShardedOptimizer.*FullySharded"),
        (3.5, {"devices": 1}, r"ShardedOptimizer.*FullySharded"),
        (1.5, {"devices": 2, "strategy": "sharded_optimizer"}, r"FullySharded"),
        (0.3, {"devices": 2, "strategy": "fully_sharded"}, r"more devices.*`units`"),
        (0.55, {"devices": 2, "strategy": "fully_sharded"}, r"Raise `towers`.*more devices"),
        (0.9, {"devices": 2, "strategy": "fully_sharded"}, r"Raise `towers`.*more devices"),
        (1.6, {"devices": 2, "strategy": "fully_sharded"}, r"more devices.*`units`"),
    ],
)
def test_running_out_of_memory_names_what_to_try_and_keeps_the_weights(room, options, advice):
    model = blocks()
    with capped(room), pytest.raises(turret.TurretError, match=f"(?s){advice}") as raised:
        fit(model, **options)
    assert "out of memory" in str(raised.value)
    assert_identical(model, blocks())


@pytest.mark.parametrize("room", [1.3, 1.6, 2.0])
def test_running_out_of_memory_in_a_transform_keeps_what_has_been_trained(room):
    def run(steps, *callbacks):
        model, options = blocks(), {"exact": True, "grad_transforms": [lambda gradients: gradients], "batch_size": 4}
        optimizer, data = torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(32, WIDTH)
        options |= {"devices": 2, "strategy": "fully_sharded", "callbacks": callbacks}
        with trainer(model, regress, optimizer, data, **options) as run, suppress(turret.TurretError):
            run.fit(steps=steps)
        return run

    with capped(100):
        limit = counters().used + int(room * WEIGHTS)
        failed = run(4, turret.at(2, lambda _: torch.ops.standin.set_capacity(limit), readonly=True))
    assert failed.step == 2
    assert_identical(failed.model, run(2).model)


def test_state_that_does_not_fit_after_fit_stays_on_the_host_and_training_goes_on(tmp_path, four_gpus, warned):
    def run(devices, *steps, **options):
        gc.collect()
        torch.manual_seed(1)
        fit(model := blocks(), steps=steps, devices=devices, towers=4, **options)
        return model

    with capped(2.85):
        run(4, 2, 3, strategy="sharded_optimizer", run_dir=tmp_path, exact=True)
        resumed = run(4, 5, strategy="sharded_optimizer", run_dir=tmp_path, exact=True).cpu()
    assert ["stays on the host" in text for text in warned()] == [True, True]
    assert_identical(resumed, run(1, 5, exact=True))


@pytest.mark.parametrize(("devices", "strategy"), [slow(1, "auto"), slow(2, "replicated"), (2, "fully_sharded")])
@pytest.mark.parametrize("streams", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["tensors", "stream"])
def test_auto_doubles_the_towers_until_later_steps_fit_too_and_then_keeps_them(devices, strategy, streams, tmp_path):
    def tower(model, x, y):
        return classify(model, F.pad(x, (0, WIDTH - 6)).mul_(2), y)

    def run(towers, steps, **options):
        model, data = blocks(), examples(3072)
        data = list(zip(*(field.split(1024) for field in data), strict=True)) if streams else data
        options |= {
            "devices": devices,
            "strategy": strategy,
            "exact": devices == 1,
            "batch_size": None if streams else 1024,
        }
        with trainer(model, tower, adamw(model), data, towers=towers, **options) as run:
            run.fit(steps=steps)
        model.cpu()
        return run

    # The whole batch's activations are four times the weights.
    with capped({"auto": 6.4, "replicated": 4.8, "fully_sharded": 3.2}[strategy]):
        towers = run("auto", 3, run_dir=tmp_path).towers
    assert devices < towers <= 16
    assert json.loads((tmp_path / "run.json").read_text())["towers"] == towers
    resumed = run("auto", 5, run_dir=tmp_path)
    assert resumed.towers == towers
    assert_close(resumed.model, run(towers, 5).model, 1e-6 if strategy == "fully_sharded" else 0)


def test_auto_keeps_one_tower_a_device_where_that_fits_and_gives_up_at_one_example():
    with trainer(devices=2, towers="auto") as run:
        assert run.fit(steps=2).last_step == 2 and run.towers == 2
    with capped(3.5), pytest.raises(turret.TowerError, match="FullySharded"):
        fit(blocks(), towers="auto")


def test_a_checkpointed_contrastive_batch_holds_one_towers_activations_at_a_time():
    def tower(model, x):
        own = checkpoint(model, x, use_reentrant=False)[:, :8]
        return (own @ turret.gather(own).T).logsumexp(1).mean()

    whole, cut = (peak_of(lambda t=t: fit(blocks(), tower, (2,), examples=1024, towers=t)) for t in (1, 16))
    assert whole > 7 and cut < whole - 0.5
