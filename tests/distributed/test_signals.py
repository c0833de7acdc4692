"""SIGINT and SIGTERM finish the step and save; a second one stops at once; SIGKILL leaves nothing behind."""

import os
import re
import signal
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

import turret
from tests.distributed import jobs
from tests.distributed.processes import SCRIPTS, is_alive, started, wait_until
from tests.helpers import classify, trainer

RAISED = {signal.SIGINT: KeyboardInterrupt, signal.SIGTERM: SystemExit}


def signalling_the_chief(number, times=1):
    chief = os.getpid()

    def tower(model, x, y):
        for _ in range(times if (turret.context().step, turret.context().tower) == (3, 0) else 0):
            os.kill(chief, number)
            time.sleep(0.001)
        return classify(model, x, y)

    return tower


@pytest.mark.parametrize(("devices", "strategy"), [(1, "auto"), *((2, each) for each in jobs.SYNCHRONOUS)])
@pytest.mark.parametrize("number", RAISED)
def test_signal_to_the_chief_saves_at_that_step(number, devices, strategy, tmp_path):
    events = []
    callbacks = [turret.on(name, lambda *_, name=name: events.append(name)) for name in ("train_end", "exception")]
    options = {"devices": devices, "strategy": strategy, "run_dir": tmp_path}
    before = signal.getsignal(number)
    with jobs.exact(signalling_the_chief(number), callbacks=callbacks, **options) as run:
        with pytest.raises(RAISED[number]):
            run.fit(jobs.STEPS)
        assert run.step == 3 and events == ["exception", "train_end"]
    assert signal.getsignal(number) == before
    assert os.listdir(tmp_path / "checkpoints") == ["step-000000003"]
    with jobs.exact(**options) as run:
        run.fit(jobs.STEPS)
    jobs.assert_same(jobs.outcome(run), jobs.outcome(jobs.undisturbed()))


@pytest.mark.parametrize("strategy", ["auto", "async"])
def test_sigterm_to_another_worker_stops_the_run_and_a_later_fit_goes_on(strategy, tmp_path):
    tower = jobs.signalling(signal.SIGTERM, 3, os.getpid(), tmp_path / "once")
    with trainer(tower=tower, devices=2, strategy=strategy, run_dir=tmp_path / "run") as run:
        with pytest.raises(SystemExit, match="143"):
            run.fit()
        stopped = run.step
        assert os.listdir(tmp_path / "run/checkpoints") == [f"step-{stopped:09}"]
        assert len(run.fit(stopped + 5)["loss"]) == stopped + 5


def test_signal_that_a_launcher_passes_on_counts_once(tmp_path):
    with pytest.raises(SystemExit):
        jobs.exact(signalling_the_chief(signal.SIGTERM, times=2), run_dir=tmp_path).fit(jobs.STEPS)
    assert os.listdir(tmp_path / "checkpoints") == ["step-000000003"]


def test_signal_during_the_closing_callbacks_is_not_lost():
    with pytest.raises(SystemExit, match="143"):
        trainer(callbacks=[turret.on("train_end", lambda _: signal.raise_signal(signal.SIGTERM))]).fit(2)


@contextmanager
def endless(folder, strategy):
    """The script while it trains. Afterwards none of its processes, shared memory or temporary files may be left."""
    temporary = folder / "tmp"
    temporary.mkdir()
    command = [sys.executable, SCRIPTS / "endless.py", strategy]
    with started(command, folder / "output.log", TMPDIR=temporary) as script:
        script.await_line("step 5.")
        processes = script.descendants()
        assert len(processes) >= 3  # a worker, and a loader for each of the two
        yield script
        wait_until(lambda: not any(map(is_alive, processes)), 15)
    assert script.output.count("the script runs") == 1
    assert [name for name in os.listdir(temporary) if not name.startswith("torchinductor")] == []
    owners = tuple(f"torch_{pid}_" for pid in (script.popen.pid, *(process.pid for process in processes)))
    assert [name for name in os.listdir("/dev/shm") if name.startswith(("turret", *owners))] == []


def test_killed_chief_leaves_nothing_behind_and_listened_on_loopback_only(tmp_path):
    with endless(tmp_path, "replicated") as script:
        everyone = [psutil.Process(script.popen.pid), *script.descendants()]
        addresses = {each.laddr.ip for process in everyone for each in process.net_connections("inet")}
        assert addresses and addresses <= {"127.0.0.1", "::1"}
        (tmp_path / "hold").touch()
        script.await_line("holding")  # so the worker is in no state to notice
        script.popen.kill()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, -signal.SIGINT)])
def test_signal_to_the_whole_process_group_saves_and_exits(number, status, tmp_path):
    with endless(tmp_path, "auto") as script:
        os.killpg(script.popen.pid, number)
        output = script.finish(status)
    last = re.findall(r"^step (\d+)\.", output, re.MULTILINE)[-1]
    assert f"on_exception {RAISED[number].__name__}\non_train_end {last}." in output
    assert os.listdir(tmp_path / "run/checkpoints") == [f"step-{int(last):09}"]


def test_sigterm_to_every_process_saves_and_exits(tmp_path):
    """As SLURM sends it: loader processes get it too."""
    with endless(tmp_path, "sharded_optimizer") as script:
        for process in [*script.descendants(), script.popen]:
            process.terminate()
        output = script.finish(143)
    last = re.findall(r"on_train_end (\d+)\.", output)[0]
    assert os.listdir(tmp_path / "run/checkpoints") == [f"step-{int(last):09}"]


def test_second_signal_stops_at_once_although_a_worker_hangs(tmp_path):
    with endless(tmp_path, "replicated") as script:
        (tmp_path / "hold").touch()
        script.await_line("holding")
        script.popen.terminate()
        script.await_line("stopping after this step")
        time.sleep(1)
        assert script.popen.poll() is None
        script.popen.terminate()
        assert "on_train_end" not in script.finish(143)
