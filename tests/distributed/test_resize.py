"""`resize` changes the workers, and nothing else."""

import os
import threading

import pytest
import torch

import turret
from tests.distributed import jobs
from tests.distributed.processes import is_alive, workers_of
from tests.helpers import classify, examples, gpus, slow
from turret.callbacks import EMA, Evaluate
from turret.distributed import devices


@pytest.mark.parametrize(
    "strategy",
    [
        "auto",
        "fully_sharded",
        slow("replicated"),
        slow("sharded_optimizer"),
        pytest.param("auto", marks=pytest.mark.cuda),
    ],
)
@pytest.mark.timeout(300)
def test_from_a_callback_and_between_fits(strategy, tmp_path):
    def tower(model, x, y):
        if turret.context().training:
            (tmp_path / f"{turret.context().step} {os.getpid()}").touch()
        return classify(model, x * turret.context().settings.get("gain", 1) * getattr(model, "gains", [1])[0], y)

    def fit(plan, between):
        places = gpus if torch.cuda.device_count() else int
        ema, callbacks = EMA(0.9), [turret.at(at, lambda run, n=n: run.resize(places(n))) for at, n in plan.items()]
        callbacks += [ema, Evaluate(examples(20), 2), turret.at(4, lambda run: setattr(run.model, "gains", [0.5]))]
        with jobs.exact(tower, devices=1, strategy=strategy, callbacks=callbacks) as run:
            run.fit(7)
            run.resize(places(between))
            return {"history": dict(run.fit(9)), "ema": ema.state_dict()} | jobs.outcome(run)

    rough = fit({2: 3, 4: 2, 6: 1}, between=2)
    assert [len(list(tmp_path.glob(f"{step} *"))) for step in range(1, 10)] == [1, 1, 3, 3, 2, 2, 1, 2, 2]
    torch.testing.assert_close(rough, fit({}, between=1), rtol=0, atol=0, check_device=False)


def test_workers_that_stay_are_kept_and_the_rest_end_at_once():
    with jobs.exact(devices=3) as run:
        run.fit(1)
        stays, goes = workers_of(run)
        run.resize(2)
        assert not is_alive(goes)
        run.fit(2)
        assert (workers_of(run), run.description["devices"]) == ([stays], "2 x cpu")


def test_what_cannot_work_is_refused_and_changes_nothing():
    run = jobs.exact(devices=1)
    run.model.lock = threading.Lock()
    for wanted, message in [(0, "`devices` must be"), (["tpu"], "`devices` takes"), (2, "cannot be shipped")]:
        with pytest.raises(turret.TurretError, match=message):
            run.resize(wanted)
    assert run.fit(1).last_step == 1


def test_the_chief_keeps_its_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(devices, "_gpu_uuids", lambda count: list("abcd"))
    monkeypatch.setattr(devices, "_gpu_loads", lambda: "")
    now = [torch.device("cuda", index) for index in (2, 3)]
    found = [
        [each.index for each in devices.in_place_of(now, wanted)] for wanted in (1, 3, "auto", ["cuda:0", "cuda:2"])
    ]
    assert found == [[2], [2, 3, 0], [2, 0, 1, 3], [2, 0]]
    with pytest.raises(turret.TurretError, match="has to include that"):
        devices.in_place_of(now, ["cuda:0"])
