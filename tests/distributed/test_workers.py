"""How workers are started, what they inherit, and when they end."""

import gc
import importlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import turret
from tests.distributed import jobs
from tests.distributed.processes import SCRIPTS, is_alive, on_own_host, run, workers_of
from tests.helpers import classify, examples, mlp, trainer


@pytest.mark.own_workers
def test_two_runs_at_once_off_the_main_thread_keep_their_workers_between_calls():
    def train(each):
        each.fit(4)
        return workers_of(each)

    runs = [trainer(devices=2, strategy="replicated") for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        workers = list(pool.map(train, runs))
    alone = trainer(towers=2)
    alone.fit(9)
    for each, own in zip(runs, workers, strict=True):
        each.fit(9)  # the thread that started its worker has ended
        assert workers_of(each) == own
        torch.testing.assert_close(each.model.state_dict(), alone.model.state_dict())
    runs[0].close()
    assert not is_alive(workers[0][0]) and is_alive(workers[1][0])

    with pytest.raises(turret.TowerError):
        runs[1].evaluate((torch.zeros(4, 99), torch.zeros(4)))
    del runs, each
    gc.collect()
    assert not is_alive(workers[1][0])  # a trainer that is dropped takes its workers with it


@pytest.mark.own_workers
def test_fork_that_closes_a_trainer_leaves_its_workers_alone():
    with jobs.exact(devices=2, strategy="replicated") as each:
        each.fit(4)
        workers = workers_of(each)
        if (child := os.fork()) == 0:
            each.close()
            os._exit(0)
        os.waitpid(child, 0)
        each.fit(jobs.STEPS)
        assert workers_of(each) == workers
    jobs.assert_same(jobs.outcome(each), jobs.outcome(jobs.undisturbed()))


def seen_by_worker_1(look):
    def tower(model, x, y):
        turret.expose("seen", [look()] * len(x))
        return x.sum()

    with trainer(tower=tower, devices=2) as each:
        return each.predict(examples(2), "seen")["seen"][1]


def test_torch_settings_reach_the_workers():
    def look():
        return (
            torch.get_default_dtype(),
            torch.get_float32_matmul_precision(),
            torch.are_deterministic_algorithms_enabled(),
            os.getpid() == chief,
        )

    chief = os.getpid()
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("high")
    torch._C._set_deterministic_algorithms(True)
    try:
        assert seen_by_worker_1(look) == (torch.float64, "high", True, False)
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")
        torch._C._set_deterministic_algorithms(False)
    assert seen_by_worker_1(look) == (torch.float32, "highest", False, False)


def test_path_arguments_and_directory_reach_workers_that_are_already_running(tmp_path, monkeypatch):
    seen_by_worker_1(lambda: 0)
    (tmp_path / "late_module.py").write_text("import os, sys\ndef look(): return os.getcwd(), sys.argv[-1]")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", "--wide"])
    assert seen_by_worker_1(importlib.import_module("late_module").look) == (str(tmp_path), "--wide")


def test_module_that_a_worker_cannot_import_is_explained(tmp_path, monkeypatch):
    (tmp_path / "vanishing.py").write_text("def look(): return 0")
    monkeypatch.syspath_prepend(tmp_path)
    look = importlib.import_module("vanishing").look
    (tmp_path / "vanishing.py").unlink()
    with pytest.raises(turret.TurretError, match=r"(?s)Worker 1 could not unpickle.*No module named 'vanishing'"):
        seen_by_worker_1(look)


def test_module_that_trains_when_imported_does_not_multiply(tmp_path, monkeypatch):
    (tmp_path / "eager.py").write_text(
        "import os\nfrom tests.helpers import trainer\ndef look(): return 0\n"
        f"if os.getpid() != {os.getpid()}: trainer(devices=2).fit(1)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(turret.TurretError, match="trains when imported"):
        seen_by_worker_1(importlib.import_module("eager").look)


@pytest.mark.own_workers
def test_hook_that_a_tower_adds_does_not_displace_a_shipped_one(monkeypatch):
    def tower(model, x, y):
        for _ in range(20):
            model.register_forward_hook(lambda *_: None).remove()
        return classify(model, x, y)

    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", 10)  # as in a fresh script
    model = mlp()
    model.register_forward_hook(lambda _module, _inputs, output: 3 * output)
    x, y = examples()
    with trainer(model, tower, devices=2) as each:
        torch.testing.assert_close(each.predict((x, y), "logits")["logits"], model(x))


@pytest.mark.slow
def test_small_dev_shm_is_no_limit_and_refused_memory_falls_back_with_one_warning(tmp_path):
    mount = ("mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", "/dev/shm")
    command = ["sh", "-c", f'{" ".join(mount)} && "$@"', "-", sys.executable, SCRIPTS / "small_memory.py"]
    lines = run(on_own_host(*command, needs=mount), tmp_path).splitlines()
    assert len(lines) == 4, lines
    assert lines[:2] == ["/dev/shm has 64 MB", "weights shared: {True}"]
    assert "falls back to the slower `Replicated`" in lines[2]
    assert lines[3] == "weights shared: {False}"


@pytest.mark.slow
def test_script_that_multiprocessing_spawned_can_ship_its_tower(tmp_path):
    assert "3 steps" in run([sys.executable, SCRIPTS / "spawned.py"], tmp_path)
