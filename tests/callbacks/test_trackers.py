"""What MLflow and W&B hold, as their own clients read it, is the history: each step once, in one run."""

import json
import math
import re
import shutil
import signal
import socket
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import turret
from tests.callbacks import tracked
from tests.callbacks.tracked import training
from tests.distributed.processes import is_alive, started, wait_until
from tests.helpers import assert_identical, slow
from tests.remote.s3 import Relay
from turret.callbacks import Branch, MLflow, WandB
from turret.integrations.trackers import mlflow_run, wandb_run

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    """Making MLflow's tables takes seconds."""
    import mlflow

    mlflow.MlflowClient(f"sqlite:///{(path := tmp_path_factory.mktemp('mlflow') / 'empty.db')}").search_experiments()
    return path


@pytest.fixture(autouse=True)
def uri(empty_store, tmp_path, monkeypatch):
    import wandb

    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    yield f"sqlite:///{shutil.copy(empty_store, tmp_path / 'mlflow.db')}"
    wandb.teardown()


def curves(history):
    return {name: list(zip(history.steps(name), history[name], strict=True)) for name in history}


def in_mlflow(uri):
    """Each run, with its curves."""
    import mlflow

    client = mlflow.MlflowClient(uri)
    runs = client.search_runs([each.experiment_id for each in client.search_experiments()], order_by=["start_time"])
    read = lambda run, key: sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, key))  # noqa: E731
    return [(run, {key: read(run, key) for key in run.data.metrics}) for run in runs]


def in_wandb():
    """Each run's config and curves, by its id."""
    runs = defaultdict(lambda: ({}, defaultdict(list)))
    for path in sorted(Path("wandb").glob("offline-run-*/*.wandb")):
        config, found = runs[path.stem.removeprefix("run-")]
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", path]
        for record in map(json.loads, subprocess.run(command, capture_output=True, timeout=60).stdout.splitlines()):
            config.update(record.get("config", {}).get("update", {}))
            row = record.get("history", {}).get("item", {})
            for axis in [name for name in row if name.endswith("turret/step")]:
                for name in row.keys() - {axis, "_step", "_runtime", "_timestamp"}:
                    found[name].append((row[axis], row[name]))
    return runs


def assert_both_hold(history, uri):
    ((run, mlflows),), ((config, wandbs),) = in_mlflow(uri), in_wandb().values()
    assert mlflows == wandbs == curves(history)
    return run, config


@pytest.mark.parametrize(
    ("devices", "strategy"), [(2, "auto"), *(slow(2, s) for s in ("replicated", "sharded_optimizer", "fully_sharded"))]
)
def test_a_resume_goes_on_in_one_run_and_no_bit_changes(devices, strategy, uri, warned):
    for steps in (5, 10, 10):
        trackers = MLflow("trials", uri=uri, params={"note": 1}, tags={"team": "a"}), WandB("trials", config={"n": 1})
        with training(*trackers, devices=devices, strategy=strategy) as run:
            history = run.fit(steps)
    assert history.steps("val/loss") == [3, 5, 6, 9, 10]
    theirs, config = assert_both_hold(history, uri)
    assert (theirs.info.run_id, *in_wandb()) == tuple(tracker.run_id for tracker in trackers)
    assert (theirs.info.status, theirs.info.run_name, theirs.data.tags["team"]) == ("FINISHED", "first run", "a")
    for name, value in {"optimizer/lr": 0.01, "settings/margin": 0.5, "batch_size": 32}.items():
        assert (theirs.data.params[name], config["turret"][name]) == (str(value), value)
    assert (theirs.data.params["note"], config["n"]) == ("1", 1)
    (plain := training(run_dir=None)).fit(10)
    assert_identical(run.model, plain.model)
    assert ["trains nothing" in each for each in warned()] == [True]


@pytest.mark.slow
def test_steps_that_are_made_again_after_a_kill_are_there_once(uri, tmp_path, warned):
    with started([sys.executable, tracked.__file__, uri], tmp_path / "log") as script:
        children = set()
        wait_until(lambda: children.update(script.descendants()) or script.popen.poll())
        script.finish(-signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, children)), 60)
    assert len(in_mlflow(uri)[0][1]["loss"]) == 6
    assert_both_hold(training(MLflow("trials", uri=uri), WandB("trials")).fit(10), uri)
    assert not warned()


@pytest.mark.slow
def test_values_of_a_lost_attempt_are_corrected_where_they_differ(uri, tmp_path, warned):
    def attempt(factor, steps):
        def tower(model, x, y):
            return tracked.tower(model, x, y) * (factor if turret.context().step > 5 else 1)

        return training(MLflow("trials", uri=uri), WandB("trials"), tower=tower).fit(steps)

    attempt(10, 4)
    shutil.copytree("first run", "at step 4")
    lost = curves(attempt(10, 8))["loss"]
    shutil.rmtree("first run")
    shutil.move("at step 4", "first run")
    attempt(1, 6)
    assert ["still shows steps 7 to 8" in warning for warning in warned()] == [True, True]
    now = curves(attempt(1, 9))["loss"]

    import mlflow

    ((run, _),), ((_, wandbs),) = in_mlflow(uri), in_wandb().values()
    entries = sorted(mlflow.MlflowClient(uri).get_metric_history(run.info.run_id, "loss"), key=lambda m: m.timestamp)
    assert sorted((each.step, each.value) for each in entries) == sorted(wandbs["loss"]) == sorted(now + lost[5:])
    assert {each.step: each.value for each in entries} == dict(wandbs["loss"]) == dict(now)


@pytest.mark.slow
def test_mlflows_file_store_takes_names_that_are_also_folders(tmp_path, monkeypatch, warned):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    uri, add = f"file:{tmp_path}/mlruns", turret.every(1, lambda run: run.metrics.update({"loss/part": 1.0}))
    for steps in 2, 4:
        history = training(add, MLflow("trials", uri=uri)).fit(steps)
    ((run, found),) = in_mlflow(uri)
    assert (found["loss"], found["loss - part"]) == (curves(history)["loss"], curves(history)["loss/part"])
    assert (run.data.params["optimizer value"], run.data.params["optimizer/lr"]) == ("AdamW", "0.01")
    assert not warned()


@pytest.mark.slow
def test_credentials_reach_neither_tracker_nor_the_log_of_one_that_is_down(uri, caplog, capfd):
    given = {"hub_token": "dummy-s3cr3t", "data": "sftp://ann:dummy-s3cr3t@host/set"}
    history = training(MLflow(uri=uri, params=given, tags=given), WandB(config=given), run_dir=None).fit(1)
    run, config = assert_both_hold(history, uri)
    for held in run.data.params, run.data.tags, config:
        assert (held["hub_token"], held["data"]) == ("***", "sftp://***@host/set")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        tracker = MLflow(uri=f"http://ann:dummy-s3cr3t@127.0.0.1:{silent.getsockname()[1]}", timeout=3)
        assert training(tracker, run_dir=None).fit(1).last_step == 1
    assert "http://***@127.0.0.1" in caplog.text and "s3cr3t" not in caplog.text + capfd.readouterr().err


@pytest.mark.slow
def test_an_argument_that_the_scripts_own_run_does_not_have_is_refused(uri):
    import mlflow
    import wandb

    mlflow.set_tracking_uri(uri)
    try:
        with mlflow.start_run(run_name="mine"), wandb.init(project="mine", tags=["a"]):
            training(MLflow("Default", name="mine"), WandB("mine", mode="offline", tags=["a"]), run_dir=None).fit(1)
            for tracker in MLflow("other"), MLflow(name="other"), WandB("other"), WandB(group="other"):
                with pytest.raises(turret.TurretError, match=r"run that is active.*cannot use"):
                    training(tracker, run_dir=None).fit(1)
    finally:
        mlflow.set_tracking_uri(None)


@pytest.mark.slow
def test_a_late_tracker_gets_the_whole_history_and_a_branch_a_run_of_its_own(uri):
    training().fit(4)
    first = training(MLflow(uri=uri), WandB()).fit(6)
    branch = training(MLflow(uri=uri), WandB(), Branch("first run", 4), run_dir="branch", seed=1).fit(7)
    assert [found for _, found in in_mlflow(uri)] == [curves(first), curves(branch)]
    assert sorted((found for _, found in in_wandb().values()), key=lambda found: len(found["loss"])) == [
        curves(first),
        curves(branch),
    ]


def test_an_error_ends_the_run_as_failed_and_the_next_fit_goes_on_in_it(uri):
    run = training(MLflow(uri=uri), WandB(), turret.at(2, lambda _: 1 / 0), run_dir=None)
    with pytest.raises(ZeroDivisionError):
        run.fit(5)
    assert assert_both_hold(run.history, uri)[0].info.status == "FAILED"
    run.add_callback(turret.on("train_end", lambda run: run.metrics.update(last=1.0)))
    assert "last" in assert_both_hold(run.fit(5), uri)[0].data.metrics


def test_the_scripts_own_runs_are_used_and_left_open(uri, warned):
    import mlflow
    import wandb

    mlflow.set_tracking_uri(uri)
    try:
        with mlflow.start_run() as mine, wandb.init() as also_mine:
            one, other = (training(MLflow(), WandB(), run_dir=None, seed=seed).fit(3) for seed in (0, 1))
            assert mlflow.get_run(mine.info.run_id).info.status == "RUNNING" and wandb.run is also_mine
    finally:
        mlflow.set_tracking_uri(None)
    expected = curves(one) | {f"trainer 2/{name}": curve for name, curve in curves(other).items()}
    assert [found for _, found in (*in_mlflow(uri), *in_wandb().values())] == [expected, expected]


def test_odd_names_and_values_arrive(uri, warned):
    odd = {"acc@5": 1.0, "acc#5": 2.0, "../up": 3.0, "_step": 4.0, "é" * 300: 5.0}
    run = training(turret.at(2, lambda run: run.metrics.update(odd, nan=math.nan)), MLflow(uri=uri), WandB())
    run.fit(3)
    for (_, found), key_of in ((*in_mlflow(uri), mlflow_run.key_of), (*in_wandb().values(), wandb_run.key_of)):
        assert [found[key_of(name)] for name in odd] == [[(2, value)] for value in odd.values()]
        assert math.isnan(float(found["nan"][0][1]))
    assert any("cannot take the name `acc@5`" in warning for warning in warned())


@given(st.text(max_size=300) | st.text("./a ", max_size=6))
def test_mlflow_takes_any_name_once_it_is_respelled(name):
    from mlflow.utils.validation import _validate_metric

    _validate_metric(mlflow_run.key_of(name), 1.0, 0, 1)


@pytest.mark.slow
def test_training_goes_on_while_mlflows_server_is_away(uri, tmp_path, warned):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", uri, "-w", "1", "-p", port]
    with started(command, tmp_path / "log", MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false") as server:
        server.await_line("Application startup complete")
        relay = Relay(port)
        address = f"http://127.0.0.1:{relay.port}"
        run = training(
            MLflow(uri=address), turret.at(2, lambda _: relay.go_away()), turret.at(5, lambda _: relay.come_back())
        )
        assert in_mlflow(uri) == [] and curves(run.fit(6)) == in_mlflow(uri)[0][1]
        relay.go_away()
        assert training(MLflow(uri=address, timeout=1)).fit(9).last_step == 9
        assert re.search("MLflow may lack the steps after .* fit\\(steps=0\\)", warned()[-1], re.DOTALL)
        relay.come_back()
        history = training(MLflow(uri=address)).fit(0)
        relay.go_away()
    assert [found for _, found in in_mlflow(uri)] == [curves(history)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MLflow(3), "`experiment` must be a string"),
        (lambda: MLflow(params=[1]), "`params` must be a dict"),
        (lambda: MLflow(timeout=0), "`timeout`"),
        (lambda: WandB(id="a"), "call wandb.init before"),
        (lambda: WandB(entitty="a"), "takes `entitty`"),
        (lambda: training(MLflow(uri="sqlight://a")).fit(1), "MLflow refuses the run"),
    ],
)
def test_bad_arguments_are_refused_before_the_first_step(make, message):
    with pytest.raises(turret.TurretError, match=message):
        make()


@pytest.mark.parametrize(("tracker", "package"), [(MLflow, "mlflow"), (WandB, "wandb")])
def test_a_missing_package_is_named(tracker, package, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(turret.TurretError, match=f"pip install {package}"):
        patch.setitem(sys.modules, package, None)
        tracker()
