import json
import time

import pytest
import torch

import turret
from tests import oracle
from tests.helpers import assert_close, classify, examples, mlp, sgd, trainer
from turret.callbacks import Profile
from turret.callbacks.profile import report
from turret.distributed.clock import PHASES

NAP = 0.2  # seconds: long beside a step, also on a busy machine


def slow_last_tower(model, x, y):
    if turret.context().tower == turret.context().towers - 1:
        time.sleep(NAP)
    return classify(model, x, y)


class SlowData(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        time.sleep(NAP)
        return torch.zeros(6), 0


@pytest.mark.parametrize("strategy", ["auto", "replicated", "sharded_optimizer", "fully_sharded"])
def test_a_slow_worker_is_named_and_the_other_is_seen_to_wait(strategy, capsys):
    profile = Profile(3, skip=1)
    with trainer(tower=slow_last_tower, devices=2, strategy=strategy, callbacks=[profile]) as run:
        run.fit(steps=4)
    chief, other = profile.seconds
    assert NAP <= other["forward"] < 3 * NAP
    assert chief["waiting"] + chief["exchange"] > NAP / 2 > chief["forward"]
    out = capsys.readouterr().out
    assert "over steps 2 to 4" in out
    assert "Bottleneck: forward on worker 1" in out


@pytest.mark.parametrize(
    ("phase", "options"),
    [
        ("data", {"data": SlowData(), "batch_size": 1}),
        ("callbacks", {"devices": 2, "more": [turret.every(1, lambda run: time.sleep(NAP))]}),
        ("optimizer", {"grad_transforms": [lambda gradients: time.sleep(NAP)]}),
    ],
)
def test_the_slow_phase_is_the_bottleneck(phase, options, capsys):
    options = dict(options)
    with trainer(callbacks=[*options.pop("more", []), Profile(2, skip=1)], **options) as run:
        run.fit(steps=3)
    assert f"Bottleneck: {phase}" in capsys.readouterr().out


def test_the_table_is_in_milliseconds():
    lines = report([dict.fromkeys(PHASES, 0.001) | {"backward": 0.004}]).splitlines()
    assert lines[0].split() == ["worker", *PHASES, "total"]
    assert lines[1].split() == ["0", "1.000", "1.000", "4.000", "1.000", "1.000", "1.000", "1.000", "10.000"]
    assert lines[2].startswith("Bottleneck: backward, 40% of a step.")


def test_the_clock_runs_on_when_a_callback_makes_the_workers_start_afresh(capsys):
    profile, freeze = Profile(50, skip=0), turret.at(1, lambda run: run.model[0].requires_grad_(False))
    with trainer(tower=slow_last_tower, devices=2, callbacks=[profile, freeze]) as run:
        run.fit(steps=3)
    assert profile.seconds[1]["forward"] >= NAP
    assert "over steps 1 to 3" in capsys.readouterr().out


def test_each_worker_writes_a_trace_and_training_is_the_same(tmp_path):
    with trainer(devices=2, callbacks=[Profile(2, skip=1, trace=tmp_path / "traces")], self_check=False) as run:
        run.fit(steps=4)
    for worker in range(2):
        events = json.loads((tmp_path / f"traces/worker-{worker}.json").read_text())["traceEvents"]
        assert sum(event.get("name") == "aten::tanh" for event in events) == 2
    model = mlp()
    oracle.train(model, classify, sgd(model), examples(), batch_size=32, towers=2, steps=4)
    assert_close(run.model, model)


def test_a_run_that_is_too_short_gets_a_warning(warned):
    trainer(callbacks=[Profile()]).fit(steps=5)
    assert warned() == ["Profile timed nothing: it starts at step 6. Train for longer, or lower `skip`."]
