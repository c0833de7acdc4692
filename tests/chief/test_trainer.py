"""The Trainer's arguments, its limits, and what it leaves as it found it."""

import logging
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import turret
from tests.helpers import classify, examples, mlp, noisy_mlp, sgd, trainer
from turret.chief import connection

MODEL = mlp()


def objective(**options):
    return [turret.Objective(classify, sgd(MODEL), **{"name": "second", **options})]


def locked(lock):
    def tower(model, x, y):
        with lock:
            return classify(model, x, y)

    return tower


def aliased():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight.data = model[0].weight.data
    return model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": ["cuda:0"]}, "`devices` names 'cuda:0', but 0 GPU"),
        ({"devices": 0}, "`devices` must be a whole number"),
        ({"devices": "tpu"}, "`devices` takes"),
        ({"towers": 0}, "`towers` must be a whole number"),
        ({"batch_size": 2.5}, "`batch_size` must be a whole number"),
        ({"steps_per_epoch": 0}, "`steps_per_epoch`"),
        ({"seed": "a"}, "`seed`"),
        ({"optimizer": sgd(mlp())}, "`optimizer` holds 4 parameter.s. that are not in `model`"),
        ({"optimizer": torch.optim.LBFGS(MODEL.parameters())}, "LBFGS, whose step needs a closure"),
        ({"optimizer": torch.optim.SGD}, "`optimizer` must be"),
        ({"scheduler": turret.exponential_decay(sgd(MODEL), 0.5, 1)}, "`scheduler` belongs to another optimizer"),
        ({"tower": locked(threading.Lock()), "devices": 2}, "`tower` cannot be shipped.*at `lock`"),
        ({"tower": lambda: 0}, "must take the model"),
        ({"model": nn.DataParallel(mlp())}, "wrapped in DataParallel"),
        ({"model": nn.Embedding(3, 3, max_norm=1)}, "max_norm"),
        ({"model": aliased()}, "same memory"),
        ({"strategy": "fast"}, "`strategy` must be one of"),
        ({"strategy": "async", "exact": True}, "does not take `exact`"),
        ({"strategy": "async", "secondary": objective()}, "does not take `secondary`"),
        ({"strategy": turret.ShardedOptimizer(lambda *_: 5)}, "`placement` returned 5"),
        ({"exact": True, "compile": True, "strategy": "fully_sharded"}, "rule each other out"),
        ({"precision": "fp8"}, "`precision` must be one of"),
        ({"nonfinite": "ignore"}, "`nonfinite` must be one of"),
        ({"grad_transforms": turret.clip_norm(1)}, "`grad_transforms` must be a list"),
        ({"grad_transforms": [turret.scale_gradients({"head.*": 2})]}, "matches none"),
        ({"secondary": objective() + objective()}, "`name` of its own"),
        ({"secondary": objective(repeat=0)}, "`second`: `repeat`"),
        ({"callbacks": [print]}, "turret.every"),
        ({"callbacks": [turret.callbacks.Checkpoint()]}, "needs a `run_dir`"),
        ({"restarts": 1}, "needs a `run_dir`"),
    ],
)
def test_impossible_arguments_are_refused_by_name_before_any_worker_starts(options, message, monkeypatch):
    monkeypatch.setattr(connection, "WorkerProcesses", None)
    with pytest.raises(turret.TurretError, match=message):
        trainer(**{"model": MODEL, **options})


def test_more_gpus_than_exist_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(turret.TurretError, match="`devices` is 3, but only 2 GPU"):
        trainer(devices=3)


def test_limits_are_totals_and_the_first_reached_ends_the_run():
    run = trainer()
    for limits, expected in [({"steps": 3}, (3, 0)), ({"epochs": 2, "steps": 50}, (8, 2)), ({"steps": 5}, (8, 2))]:
        history = run.fit(**limits)
        assert (run.step, run.epoch) == expected
        assert history.steps("loss") == history.steps("lr") == list(range(1, run.step + 1))


def test_one_device_starts_no_process_and_writes_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr(connection, "WorkerProcesses", None)
    monkeypatch.chdir(tmp_path)
    assert len(trainer(towers=3).fit(steps=2)["loss"]) == 2
    assert not list(tmp_path.iterdir())


def test_devices_beyond_the_towers_idle_with_one_warning(warned):
    with trainer(devices=3, towers=2) as run:
        run.fit(steps=1)
        run.fit(steps=2)
    assert ["1 device(s) will idle" in text for text in warned()] == [True]


def test_a_parameter_without_a_gradient_is_reported_at_step_100(warned):
    model, counts = mlp(), []
    model.unused = nn.Parameter(torch.zeros(1))
    trainer(model, callbacks=[turret.at([99, 100], lambda run: counts.append(len(warned())))]).fit(steps=110)
    assert (counts, len(warned())) == ([0, 1], 1)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("fails", [False, True])
def test_the_caller_is_left_as_it_was(devices, fails):
    def draws():
        return torch.rand(1).item(), np.random.rand(), random.random()

    def reseed():
        torch.manual_seed(1), np.random.seed(1), random.seed(1)

    def tower(model, x, y):
        turret.log("training", model[3].training)
        return classify(model, x, y) / (not fails or turret.context().step < 2)

    model = noisy_mlp().eval()
    torch.set_num_threads(2)
    with trainer(model, tower, devices=devices) as run:
        reseed()
        with pytest.raises(turret.NonFiniteError) if fails else torch.no_grad():
            run.fit(steps=2)
        run.evaluate(examples(4))
    found = draws()
    reseed()
    assert found == draws()
    assert torch.get_num_threads() == 2
    assert not any(module.training for module in model.modules())
    assert run.history["training"][0] == 1
    assert not torch.equal(model[0].weight, noisy_mlp()[0].weight)


def test_a_frozen_batch_norm_stays_frozen_and_is_logged_once(caplog):
    model = noisy_mlp()
    model[1].eval()
    with caplog.at_level(logging.INFO, "turret"), trainer(model, devices=2) as run:
        run.fit(steps=3)
    assert model[1].num_batches_tracked == 0 and model.training
    assert caplog.text.count("stay in eval mode: `1`") == caplog.text.count("towers=2") == 1


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_a_mode_that_only_the_chief_would_be_in_is_refused(mode):
    run = trainer()
    with mode(), pytest.raises(turret.TurretError, match="this process alone"):
        run.fit(steps=1)


def test_a_global_step_hook_is_refused_on_several_workers():
    run = trainer(devices=2)
    with run, register_optimizer_step_post_hook(lambda *_: None), pytest.raises(turret.TurretError, match="global"):
        run.fit(steps=1)


def test_a_wholly_frozen_model_gets_a_warning(warned):
    trainer(mlp().requires_grad_(False)).fit(steps=1)
    assert ["nothing is trained" in text for text in warned()] == [True]


def test_predict_joins_several_rows_for_each_example_in_order(warned):
    x = examples(64)[0]
    run = trainer(tower=lambda model, x: turret.expose("pairs", x.reshape(-1, 2)), towers=2)
    assert run.predict(x, "pairs")["pairs"].tolist() == x.reshape(-1, 2).tolist()
    assert ["192 rows for 64 examples" in text for text in warned()] == [True]
