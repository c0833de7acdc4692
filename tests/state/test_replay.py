"""A tower that gives another result on another worker is an error, which names the cause or the device."""

import os

import pytest
import torch.nn.functional as F
from torch import nn

import turret
from tests.helpers import on_every_layout
from tests.promise.plain import mse, net, trainer
from tests.state.scripts import refused, run


def faulty(worker, after, change):
    def tower(model, x, y):
        out = model(x)
        if os.environ.get("TURRET_WORKER", "0") == str(worker) and turret.context().step > after:
            out.register_hook(change)
        return F.mse_loss(out, y)

    return {"tower": tower}


@on_every_layout
def test_a_wrong_gradient_with_the_right_loss_is_found(devices, strategy):
    if devices == 1:
        pytest.skip("needs another worker")
    with refused("replay", r"At step 2.*the same loss, but a gradient of"):
        run(lambda: faulty(1, 0, lambda g: 1.05 * g), 4, towers=3, devices=devices, strategy=strategy)


@pytest.mark.parametrize("worker", [0, 1, 2])
def test_a_third_worker_tells_which_is_the_odd_one_out(worker):
    with refused("replay", f"the odd one out, worker {worker} "):
        run(lambda: faulty(worker, 0, lambda g: -g), 4, towers=3, devices=3, strategy="replicated")


@pytest.mark.parametrize("change", [lambda g: 1.05 * g, lambda g: g * (1 + os.urandom(1)[0] / 999 + 0.01)])
def test_a_fault_that_begins_in_mid_run_is_found_and_nothing_after_that_is_saved(change, tmp_path):
    options = {"devices": 2, "run_dir": tmp_path, "callbacks": [turret.callbacks.Checkpoint(100, keep=None)]}
    with trainer(net(), faulty(1, 150, change)["tower"], **options) as each:
        with refused("replay", r"At step 200.*worker 0 \(cpu\).*worker 1 \(cpu\).*last agreed at step 2\."):
            each.fit(1000)
        assert each.step == 199
    assert [path.name for path in tmp_path.glob("checkpoints/step-*")] == ["step-000000100"]


@pytest.mark.parametrize(("options", "again"), [({}, 3), ({"self_check": False}, 0), ({"allow": ("replay",)}, 0)])
def test_only_another_worker_runs_a_tower_again_at_step_2_and_after_a_resume(options, again, tmp_path):
    def tower(model, x, y):
        with (tmp_path / os.environ.get("TURRET_WORKER", "0")).open("a") as file:
            file.write(".")
        return mse(model, x, y)

    for steps in 3, 6:
        run(lambda: {"tower": tower}, steps, towers=2, devices=2, run_dir=tmp_path / "run", **options)
    assert [len((tmp_path / worker).read_text()) for worker in "01"] == [6, 6 + again]


def test_a_value_from_the_first_batch_is_named():
    def tower(model, x, y):
        model.mean = getattr(model, "mean", x.mean(0))
        return mse(model, x - model.mean, y)

    with refused("replay", r"`model\.mean`"):
        run(lambda: {"tower": tower}, 4, towers=2, devices=2)


def counting():
    calls = 0

    def tower(model, x, y):
        nonlocal calls
        calls += 1
        return mse(model, x, y) * calls

    return tower


@pytest.mark.parametrize("towers", [2, 3, 4, 5])
def test_a_counter_is_named_however_the_towers_are_shared_out(towers):
    with refused("replay", r"At step 2.*calls`"):
        run(lambda: {"tower": counting()}, 4, towers=towers, devices=2)


def test_a_counter_is_named_once_a_second_worker_joins():
    grow = turret.at(4, lambda trainer: trainer.resize(2))
    with refused("replay", r"At step 5.*calls`"):
        run(lambda: {"tower": counting(), "callbacks": [grow]}, 8, towers=2, devices=1)


def test_an_attribute_that_is_read_only_after_a_resume_is_named(tmp_path):
    def tower(model, x, y):
        before, model.centre = getattr(model, "centre", 0.0), x.mean(0)
        return mse(model, x - before * (turret.context().step > 3), y)

    run(lambda: {"tower": tower}, 3, towers=2, run_dir=tmp_path)
    with refused("replay", r"At step 5.*`model\.centre`"):
        run(lambda: {"tower": tower}, 8, towers=2, devices=2, run_dir=tmp_path)


def test_an_attribute_of_towers_that_gather_is_named_on_one_worker():
    def tower(model, x, y):
        before, model.centre = getattr(model, "centre", 0.0), x.mean(0)
        return mse(model, x - before + turret.gather(x).mean(), y)

    with refused("replay", r"`model\.centre`"):
        run(lambda: {"tower": tower}, 3, towers=3, devices=1)


def test_a_readonly_callback_that_leaves_the_model_in_eval_mode_is_found_out():
    slip = turret.at(3, lambda run: run.model.eval(), readonly=True)
    with pytest.raises(turret.TurretError, match=r"train and eval modes.*`readonly`"):
        run(lambda: {"model": nn.Sequential(nn.Dropout(), net()), "callbacks": [slip]}, 6, towers=2, devices=2)


def test_under_exact_a_difference_in_the_last_bits_is_refused_too():
    with refused("replay", r"At step 2.*of another kind"):
        run(lambda: faulty(1, 0, lambda g: g * (1 + 2e-7)), 3, towers=2, devices=2)
    run(lambda: faulty(1, 0, lambda g: g * (1 + 2e-7)), 3, towers=2, devices=2, exact=False)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_the_rounding_of_other_kernels_raises_nothing(precision):
    def tower(model, x, y):
        error = {None: 5e-4, "bf16": 4e-3}[precision] * int(os.environ.get("TURRET_WORKER", "0"))
        return mse(model, x * (1 + error), y)

    run(lambda: {"tower": tower}, 3, towers=2, devices=2, exact=False, precision=precision)


@pytest.mark.parametrize(("allow", "words"), [("stream", "a tuple of words"), (("streams",), "one of 'buffer'")])
def test_allow_takes_only_its_words(allow, words):
    with pytest.raises(turret.TurretError, match=words):
        trainer(net(), allow=allow)
