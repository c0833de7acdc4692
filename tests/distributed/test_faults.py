"""A worker that raises, dies or stalls ends the call with its cause."""

import os
import signal
import threading
import time
from functools import partial
from itertools import pairwise

import pytest
from torch.utils.data import DataLoader, TensorDataset

import turret
from tests.distributed import jobs
from tests.distributed.processes import is_alive, wait_until, workers_of
from tests.helpers import classify, examples, trainer
from turret.callbacks import Checkpoint

EVERY_STRATEGY = [*jobs.SYNCHRONOUS, "async"]
PROMPTLY = 15  # seconds; the promise is 5, on a machine that is not crowded


@pytest.mark.parametrize("strategy", EVERY_STRATEGY)
@pytest.mark.parametrize("culprit", [0, 1, 2])
def test_tower_that_raises_on_any_worker_gives_its_traceback_and_the_workers_live_on(strategy, culprit):
    def fussy(model, x, y):
        context = turret.context()
        if (context.step, context.tower) == (3, culprit) and not context.settings:
            raise KeyError("no such word")
        return classify(model, x, y)

    with trainer(tower=fussy, devices=3, strategy=strategy) as run:
        with pytest.raises(turret.TowerError, match=r"(?s)KeyError: 'no such word'.*in fussy") as caught:
            run.fit(9)
        assert (caught.value.tower, caught.value.step) == (culprit, 3)
        workers = workers_of(run)
        run.settings["mended"] = True
        assert run.fit(9).steps("loss") == list(range(1, 10))
        assert workers_of(run) == workers


@pytest.mark.parametrize("strategy", EVERY_STRATEGY)
def test_killed_worker_is_named_with_its_signal(strategy, tmp_path):
    once = tmp_path / "once"
    with trainer(tower=jobs.killing(3, once), devices=2, strategy=strategy) as run:
        with pytest.raises(turret.WorkerError, match=r"Worker 1 \(pid \d+\) was killed by SIGKILL"):
            run.fit()
        assert time.time() - once.stat().st_mtime < PROMPTLY
        assert not any(parameter._post_accumulate_grad_hooks for parameter in run.model.parameters())
        assert [id(p) for p in run.optimizer.param_groups[0]["params"]] == list(map(id, run.model.parameters()))


def test_worker_that_crashes_shows_where_and_its_peers_are_ended():
    def crashing(model, x, y):
        if turret.context().tower == 2 and turret.context().step == 2:
            os.kill(os.getpid(), signal.SIGSEGV)
        return classify(model, x, y)

    with trainer(tower=crashing, devices=3, strategy="replicated") as run:
        run.fit(1)
        workers = workers_of(run)
        with pytest.raises(turret.WorkerError, match=r"(?s)Worker 2 .* SIGSEGV.*in crashing"):
            run.fit(5)
        assert not any(map(is_alive, workers))


@pytest.mark.own_workers
def test_worker_killed_while_it_starts_is_named():
    @partial(turret.on, "train_start")
    def kill(run):  # once the chief is waiting for it
        (worker := workers_of(run)[0]).send_signal(signal.SIGSTOP)
        threading.Timer(2, worker.kill).start()

    with trainer(devices=2, callbacks=[kill]) as run, pytest.raises(turret.WorkerError, match=r"Worker 1 .* SIGKILL"):
        run.fit(5)


@pytest.mark.own_workers
def test_worker_that_is_dead_before_it_is_needed_is_replaced():
    @partial(turret.on, "train_start")
    def kill(run):
        workers_of(run)[0].kill()
        time.sleep(1)

    with trainer(devices=2, callbacks=[kill]) as run:
        assert len(run.fit(5)["loss"]) == 5
        assert [is_alive(worker) for worker in workers_of(run)] == [True]


def test_worker_killed_in_evaluation_is_named():
    with (
        trainer(tower=jobs.killing(0), devices=2) as run,
        pytest.raises(turret.WorkerError, match=r"Worker 1 .* SIGKILL"),
    ):
        run.evaluate(examples())


def test_worker_that_dies_between_two_calls_is_replaced():
    with jobs.exact(devices=2) as run:
        run.fit(4)
        workers_of(run)[0].kill()
        wait_until(lambda: run._workers.group.lost)
        run.fit(jobs.STEPS)
        jobs.assert_same(jobs.outcome(run), jobs.outcome(jobs.undisturbed()))


@pytest.mark.parametrize(
    ("strategy", "step"), [("auto", 7), ("replicated", 2), ("sharded_optimizer", 7), ("fully_sharded", 7)]
)
def test_restart_ends_at_the_same_bits(strategy, step, tmp_path, warned):
    tower = jobs.killing(step, tmp_path / "once")
    options = {"run_dir": tmp_path / "run", "restarts": 1, "callbacks": [Checkpoint(every=5)]}
    with jobs.exact(tower, devices=2, strategy=strategy, **options) as run:
        run.fit(jobs.STEPS)
    jobs.assert_same(jobs.outcome(run), jobs.outcome(jobs.undisturbed()))
    where = "from the last checkpoint" if "sharded" in strategy else f"after step {step - 1}, with nothing lost"
    assert sum(f"Going on {where}" in text for text in warned()) == 1
    assert len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == jobs.STEPS


def test_restarts_run_out(tmp_path, warned):
    with (
        trainer(tower=jobs.killing(2), devices=2, strategy="async", run_dir=tmp_path, restarts=1) as run,
        pytest.raises(turret.WorkerError, match="SIGKILL"),
    ):
        run.fit()
    assert sum("Going on from the last checkpoint" in text for text in warned()) == 1


def test_restart_after_a_stop_does_not_train_on(tmp_path):
    def stop_and_kill(run):
        run.stop()
        if not killed:
            run._run.storage.save(3, None)
            killed.append(workers_of(run)[0].kill())

    killed = []
    with trainer(devices=2, run_dir=tmp_path, restarts=1, callbacks=[turret.at([3], stop_and_kill)]) as run:
        run.fit(9)
    assert run.step == 3


def test_loader_processes_outlive_the_pauses_of_async():
    def tower(model, x, y):
        time.sleep(0.02 * (os.getpid() == chief))  # so that the other worker takes most towers
        return classify(model, x, y)

    chief, loader = os.getpid(), DataLoader(TensorDataset(*examples(80)), batch_size=8, num_workers=1)
    options = {"steps_per_epoch": 7, "strategy": "async", "devices": 2}
    with trainer(tower=tower, data=loader, **options) as run:
        assert len(run.fit(60)["loss"]) == 60


def stalling(release, on_chief):
    chief = os.getpid()

    def dawdle(model, x, y):
        context = turret.context()
        while context.step > 1 and (os.getpid() == chief) == on_chief and not release.exists():
            time.sleep(0.05)
        return classify(model, x, y)

    return dawdle


@pytest.mark.parametrize("strategy", ["auto", "replicated", "async"])
@pytest.mark.parametrize("on_chief", [False, True])
def test_stalled_worker_is_named_with_its_stack_and_may_recover(strategy, on_chief, tmp_path, monkeypatch, caplog):
    release, name = tmp_path / "release", f"Worker {int(not on_chief)} has stalled"

    def on_warning(record):
        if "in dawdle" in record.getMessage():
            warnings.append(record.getMessage())
            release.touch()
        return True

    warnings = []
    monkeypatch.setattr(caplog.handler, "filters", [on_warning])
    with trainer(tower=stalling(release, on_chief), devices=2, strategy=strategy) as run:
        run.fit(1)
        monkeypatch.setenv("TURRET_STALL_WARNING", "0.5")
        run.add_callback(turret.every(1, lambda run: release.exists() and run.stop()))
        run.fit()
    assert name in warnings[0] and warnings[0].count("has stalled") == 1


@pytest.mark.parametrize("on_chief", [False, True])
def test_stall_past_the_limit_is_an_error(on_chief, tmp_path, monkeypatch):
    with trainer(tower=stalling(tmp_path / "never", on_chief), devices=2) as run:
        run.fit(1)
        monkeypatch.setenv("TURRET_STALL_LIMIT", "3")
        expected = rf"(?s)Worker {int(not on_chief)} has stalled.*in dawdle.*TURRET_STALL_LIMIT"
        with pytest.raises(turret.WorkerError, match=expected):
            run.fit(5)
    assert signal.getsignal(signal.SIGURG) == signal.SIG_DFL


def test_stopped_worker_is_named(monkeypatch):
    with trainer(tower=jobs.signalling(signal.SIGSTOP, 2, os.getpid()), devices=2, strategy="replicated") as run:
        run.fit(1)
        (worker,) = workers_of(run)
        monkeypatch.setenv("TURRET_STALL_LIMIT", "3")
        with pytest.raises(turret.WorkerError, match=r"^Worker 1 has stalled for 3 s. It does not answer"):
            run.fit(5)
    assert not is_alive(worker)


def test_long_callback_is_no_stall(monkeypatch):
    times = []
    nap = turret.every(1, lambda run: (times.append(time.monotonic()), time.sleep(5 * (run.step == 2))))
    with jobs.exact(devices=2, strategy="replicated", callbacks=[nap]) as run:
        run.fit(1)
        monkeypatch.setenv("TURRET_STALL_LIMIT", "4")
        run.fit(jobs.STEPS)
    assert max(later - earlier for earlier, later in pairwise(times[1:])) > 4
    jobs.assert_same(jobs.outcome(run), jobs.outcome(jobs.undisturbed()))


@pytest.mark.parametrize("value", ["soon", "0", "nan"])
def test_bad_stall_limit_is_named(value, monkeypatch):
    monkeypatch.setenv("TURRET_STALL_LIMIT", value)
    with trainer(devices=2) as run, pytest.raises(turret.TurretError, match=f"TURRET_STALL_LIMIT .* '{value}'"):
        run.fit(1)
