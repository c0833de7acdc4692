import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import turret
from tests import oracle
from tests.helpers import adamw, assert_close, assert_identical, classify, examples, mlp, sgd, trainer
from turret.callbacks import Checkpoint
from turret.checkpoint import checkpoints

FILES = ["model.safetensors", "optimizer.safetensors", "state.json", "state.safetensors"]
ROOT = Path(__file__).parents[2]


def folders(run_dir):
    return sorted(path.name for path in (run_dir / "checkpoints").iterdir())


def named(*steps):
    return [f"step-{step:09d}" for step in steps]


def contents(run_dir):
    return {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file() and path.name != "lock"}


def logged(run_dir):
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def saving(run_dir, *callbacks, every=2, **options):
    return trainer(run_dir=run_dir, callbacks=[Checkpoint(every), *callbacks], **options)


def flip(path, at=-3):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def plainly_trained(steps):
    model = mlp()
    return model, oracle.train(model, classify, sgd(model), examples(), batch_size=32, towers=1, steps=steps)


def assert_goes_on(run_dir, start, steps=8):
    """A new trainer resumes at `start`, and ends as the uninterrupted run does."""
    starts = []
    run = saving(run_dir, turret.on("train_start", lambda run: starts.append(run.step)))
    history = run.fit(steps)
    model, losses = plainly_trained(steps)
    assert starts == [start]
    assert_close(run.model, model)
    assert history["loss"] == [line["loss"] for line in logged(run_dir)] == pytest.approx(losses)


def python(code, *arguments, before=()):
    command = [*before, sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200, check=False)


def test_without_a_run_dir_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer().fit(2)
    assert not list(tmp_path.iterdir())


def test_the_directory_has_the_documented_layout(tmp_path):
    run = trainer(run_dir=tmp_path)
    run.fit(3)
    assert sorted(os.listdir(tmp_path)) == ["checkpoints", "lock", "metrics.jsonl", "run.json"]
    folder = tmp_path / "checkpoints/step-000000003"
    assert sorted(os.listdir(folder)) == FILES
    torch.testing.assert_close(load_file(folder / "model.safetensors"), plainly_trained(3)[0].state_dict())
    assert [sorted(line) for line in logged(tmp_path)] == [["accuracy", "loss", "lr", "step"]] * 3
    assert json.loads((tmp_path / "run.json").read_text())["batch_size"] == 32


def test_a_finished_run_is_loaded_and_not_trained_again(tmp_path):
    saving(tmp_path).fit(4)
    before = contents(tmp_path)
    assert_goes_on(tmp_path, 4, steps=4)
    assert contents(tmp_path) == before


def scoring(run_dir, scores):
    def score(run):
        run.metrics["val/loss"] = scores[run.step - 1]

    return trainer(run_dir=run_dir, callbacks=[Checkpoint(2, keep=2, best="val/loss"), turret.every(1, score)])


def test_the_last_and_the_best_are_kept_across_a_resume(tmp_path):
    scores = [5, 4, 1, math.nan, 3, 2, 2, 6, 2]
    for steps in (4, 9):
        scoring(tmp_path, scores).fit(steps)
    assert folders(tmp_path) == named(3, 8, 9)
    model = mlp()
    assert turret.load_weights(tmp_path, model, best=True) == 3
    assert_close(model, plainly_trained(3)[0])


def test_the_best_is_not_pruned_for_a_better_one_that_failed_to_be_saved(tmp_path):
    obstacle = tmp_path / "checkpoints/step-000000005.tmp"
    run = scoring(tmp_path, [2, 3, 3, 3, 1, 3, 3, 3, 3, 3])
    run.add_callback(turret.at(5, lambda _: obstacle.touch()))
    with pytest.raises(turret.CheckpointError, match="Could not write"):
        run.fit(10)
    obstacle.unlink()
    run.fit(10)
    assert folders(tmp_path) == named(1, 8, 10)
    assert turret.load_weights(tmp_path, mlp(), best=True) == 1


def test_load_weights_takes_a_run_or_one_checkpoint_wherever_they_lie(tmp_path):
    run_dir = tmp_path / "checkpoints" / "first try"
    saving(run_dir).fit(5)
    shutil.copytree(run_dir / "checkpoints/step-000000004", tmp_path / "copy")
    for place, step in {run_dir: 5, str(run_dir / "checkpoints/step-000000002"): 2, tmp_path / "copy": 4}.items():
        model = mlp()
        assert turret.load_weights(place, model) == step
        assert_close(model, plainly_trained(step)[0])
    lazy = nn.Sequential(nn.LazyLinear(16), nn.Tanh(), nn.LazyLinear(3))
    turret.load_weights(tmp_path / "copy", lazy)
    assert_identical(lazy, model)
    for arguments, message in {
        (tmp_path / "nowhere", False): "no checkpoint in",
        (run_dir, True): "no best checkpoint",
    }.items():
        with pytest.raises(turret.CheckpointError, match=message):
            turret.load_weights(arguments[0], mlp(), best=arguments[1])
    with pytest.raises(turret.CheckpointError, match="the model has `weight`, `bias`, which the checkpoint lacks"):
        turret.load_weights(run_dir, nn.Linear(6, 3))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", [flip, lambda path: os.truncate(path, 9), os.unlink], ids=["flip", "cut", "gone"])
def test_a_damaged_checkpoint_is_named_passed_over_and_kept(tmp_path, warned, name, damage):
    saving(tmp_path).fit(6)
    damage(tmp_path / "checkpoints/step-000000006" / name)
    assert_goes_on(tmp_path, 4)
    (warning,) = warned()
    assert re.search(f"step-000000006 is damaged: {name} .* Using step-000000004", warning)
    assert "step-000000006.damaged" in folders(tmp_path)


def test_no_whole_checkpoint_is_an_error_that_changes_nothing(tmp_path):
    saving(tmp_path).fit(4)
    for path in tmp_path.glob("checkpoints/*/model.safetensors"):
        flip(path)
    before = contents(tmp_path)
    with pytest.raises(turret.CheckpointError, match=r"(?s)No checkpoint .* is whole.*000004.*000002"):
        saving(tmp_path).fit(6)
    assert contents(tmp_path) == before


def test_a_newer_format_is_an_error_that_changes_nothing(tmp_path):
    saving(tmp_path).fit(4)
    path = tmp_path / "checkpoints/step-000000004/state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    before = contents(tmp_path)
    with pytest.raises(turret.CheckpointError, match=r"format version 2.*Upgrade"):
        saving(tmp_path).fit(6)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"towers": 2}, "towers = 1, but this trainer has 2"),
        (lambda: {"batch_size": 16}, "batch_size = 32, but this trainer has 16"),
        (lambda: {"seed": 7}, "seed = 0, but this trainer has 7"),
        (lambda: {"data": examples(99), "batch_size": 32}, "data length = 103, but this trainer has 99"),
        (lambda: {"model": (m := mlp()), "optimizer": adamw(m)}, "optimizer = 'SGD', but this trainer has 'AdamW'"),
        (
            lambda: {"model": nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))},
            "`0.weight` is (16, 6) in the checkpoint, but (8, 6) in the model",
        ),
    ],
)
def test_a_changed_experiment_is_an_error_with_both_values_and_the_way_on(tmp_path, change, message):
    saving(tmp_path).fit(2)
    before, run = contents(tmp_path), saving(tmp_path, **change())
    weights = [parameter.clone() for parameter in run.model.parameters()]
    way_on = "Restore" if message.startswith(("optimizer", "`")) else "Branch"
    with pytest.raises(turret.CheckpointError, match=f"{re.escape(message)}.*{way_on}"):
        run.fit(4)
    assert contents(tmp_path) == before
    assert all(map(torch.equal, weights, run.model.parameters()))


def test_a_scheduler_that_has_gone_from_the_script_is_refused(tmp_path):
    optimizer = sgd(model := mlp())
    saving(tmp_path, model=model, optimizer=optimizer, scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 9)).fit(2)
    with pytest.raises(turret.CheckpointError, match="StepLR"):
        saving(tmp_path).fit(3)


def test_state_that_would_need_a_pickle_is_refused_before_the_first_step(tmp_path):
    class Opaque(turret.Callback):
        def state_dict(self):
            return {"thing": object()}

    run = saving(tmp_path, Opaque())
    with pytest.raises(turret.CheckpointError, match="`callback Opaque 1/thing` is a"):
        run.fit(2)
    assert run.step == 0


def test_a_cut_off_last_line_of_the_log_is_written_again(tmp_path, warned):
    saving(tmp_path).fit(4)
    os.truncate(tmp_path / "metrics.jsonl", (tmp_path / "metrics.jsonl").stat().st_size - 9)
    assert_goes_on(tmp_path, 4)
    assert ["was cut off" in warning for warning in warned()] == [True]


@pytest.mark.parametrize("damaged", ['"step": 9', '"step"; 2'])
def test_a_damaged_line_of_the_log_costs_only_that_line(tmp_path, warned, damaged):
    saving(tmp_path).fit(6)
    text = (tmp_path / "metrics.jsonl").read_text().replace('"step": 2', damaged)
    (tmp_path / "metrics.jsonl").write_text(text)
    for steps in (6, 8):
        history = saving(tmp_path).fit(steps)
    assert history.steps("loss") == [line["step"] for line in logged(tmp_path)] == [1, 3, 4, 5, 6, 7, 8]
    assert "metrics.jsonl does not match" in warned()[0]
    assert (tmp_path / "metrics.jsonl.damaged").read_text() == text


def test_steps_after_the_last_checkpoint_are_logged_once(tmp_path):
    def spoil(run):  # so that step 7 cannot be saved
        next(run.model.parameters()).data.add_(1)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        saving(tmp_path, turret.at(7, spoil), every=4).fit(8)
    assert len(logged(tmp_path)) == 7
    assert_goes_on(tmp_path, 4)


def test_odd_metric_names_and_values_survive_a_resume(tmp_path):
    odd = {'a "b"\n': 1.5, "精度/\u2028": math.inf, "$": -math.inf, "../x": 1e-320}

    def tower(model, x, y):
        for name, value in odd.items():
            turret.log(name, value, reduce="max")
        return classify(model, x, y)

    for steps in (2, 3):
        history = trainer(tower=tower, run_dir=tmp_path).fit(steps)
    assert {name: history[name] for name in odd} == {name: [value] * 3 for name, value in odd.items()}
    assert len(logged(tmp_path)) == 3


def test_a_trainer_whose_directory_was_deleted_writes_it_again(tmp_path):
    run = saving(tmp_path / "run")
    run.fit(3)
    shutil.rmtree(tmp_path / "run")
    run.fit(5)
    assert_goes_on(tmp_path / "run", 5)


def test_a_trainer_takes_up_what_another_has_trained_meanwhile(tmp_path):
    first = saving(tmp_path)
    first.fit(2)
    saving(tmp_path, turret.at(3, lambda run: run.metrics.update(other=1))).fit(5)
    assert first.fit(6).steps("other") == [3]
    assert_goes_on(tmp_path, 6)


def test_training_goes_on_while_a_checkpoint_is_written(tmp_path, monkeypatch):
    publish, released, waits = checkpoints.publish, threading.Event(), []

    def held_up(*arguments):
        waits.append(released.wait(60))
        publish(*arguments)

    def release(run):
        assert folders(tmp_path) == []
        released.set()

    monkeypatch.setattr(checkpoints, "publish", held_up)
    saving(tmp_path, turret.at(7, release), every=4, devices=2).fit(7)
    assert waits == [True, True]
    turret.load_weights(tmp_path / "checkpoints/step-000000004", model := mlp())
    assert_close(model, plainly_trained(4)[0])


def test_a_second_run_is_kept_out_even_after_a_backup_has_read_the_lock(tmp_path):
    outsider = """
import sys, pathlib
from turret.checkpoint import lock
with lock.held(pathlib.Path(sys.argv[1])): pass
"""

    def intrude(run):
        shutil.copytree(run.run_dir, tmp_path / "backup")
        with pytest.raises(turret.CheckpointError, match="in use by another trainer in this process"):
            saving(run.run_dir).fit(2)
        assert f"in use by process {os.getpid()} on" in python(outsider, run.run_dir).stderr

    saving(tmp_path / "run", turret.at(1, intrude)).fit(4)
    assert_goes_on(tmp_path / "run", 4)


KILLED_WHILE_SAVING = """
import os, pathlib, shutil, signal, sys, time
from tests.checkpoint.test_directory import saving
from turret.checkpoint import files, tensor_files

def kill_after(owner, name, clue):
    real = getattr(owner, name)
    def killing(*arguments):
        result = real(*arguments)
        if [str(each) for each in arguments if isinstance(each, pathlib.Path)][-1].endswith(clue):
            os.kill(os.getpid(), signal.SIGKILL)
        return result
    setattr(owner, name, killing)

moments = {
    "writing": (tensor_files, "create", "08.tmp/optimizer.safetensors"),
    "synced": (files, "sync", "08.tmp"),
    "published": (pathlib.Path, "rename", "08"),
    "pruning": (pathlib.Path, "rename", "02.tmp"),
}
for name, moment in moments.items():
    run = saving(pathlib.Path(sys.argv[1], name))
    if os.fork() == 0:
        kill_after(*moment)
        run.fit(10)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_sigkill_during_a_save_leaves_the_last_whole_checkpoint(tmp_path):
    result = python(KILLED_WHILE_SAVING, tmp_path)
    assert result.stdout.split() == [str(-signal.SIGKILL)] * 4, result.stderr
    for moment, start in {"writing": 6, "synced": 6, "published": 8, "pruning": 8}.items():
        assert start == 8 or folders(tmp_path / moment) == [*named(2, 4, 6), "step-000000008.tmp"]
        assert_goes_on(tmp_path / moment, start, steps=12)
        assert folders(tmp_path / moment) == named(8, 10, 12)


def fill(disk, leaving=0):
    with open(disk / "filler", "wb", buffering=0) as filler:
        filler.write(bytes(shutil.disk_usage(disk).free - leaving))


def on_a_small_disk(disk):
    """Runs in a mount namespace, where `disk` is a file system of its own."""
    for number, room in enumerate([0, 4096, 12288]):  # the save fails at one file after another
        run_dir = disk / f"full-{number}"
        run = saving(
            run_dir, turret.at(7, lambda run, room=room: (run._run.storage.directory.wait(), fill(disk, room)))
        )
        with pytest.raises(turret.CheckpointError, match=r"step-0+\d+: No space left.*Free some disk space"):
            run.fit(8)
        assert folders(run_dir) == named(2, 4, 6)
        with pytest.raises(turret.CheckpointError, match="No space left"):
            saving(run_dir).fit(8)
        assert folders(run_dir) == named(2, 4, 6)
        (disk / "filler").unlink()
        assert_goes_on(run_dir, 6)

    # The log is what fails, and the same trainer goes on.
    run = saving(disk / "log", turret.at(1, lambda _: fill(disk)), every=100)
    with pytest.raises(turret.CheckpointError, match=r"metrics\.jsonl: No space left"):
        run.fit(100)
    (disk / "filler").unlink()
    losses = run.fit(101)["loss"]
    assert [line["loss"] for line in logged(disk / "log")] == saving(disk / "log").fit(101)["loss"] == losses

    subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
    for place in (run_dir, disk / "new"):
        with pytest.raises(turret.CheckpointError, match=r"Read-only file system.*that you can write to"):
            saving(place).fit(10)
    assert turret.load_weights(run_dir, mlp()) == 8


def test_a_full_disk_and_a_read_only_one_give_clear_errors_and_lose_nothing(tmp_path):
    mounted = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=1m small "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], check=False, timeout=60).returncode:
        pytest.skip("needs a mount namespace, which this system does not allow")
    code = "import sys, pathlib, tests.checkpoint.test_directory as t; t.on_a_small_disk(pathlib.Path(sys.argv[1]))"
    result = python(code, tmp_path, before=mounted)
    assert result.returncode == 0, result.stderr


def test_a_run_dir_that_is_a_file_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(turret.CheckpointError, match=r"Could not write .*file"):
        saving(tmp_path / "file").fit(1)


def test_loading_calls_a_modules_hooks_as_torch_does(tmp_path):
    def hooked():
        def double(module, state, prefix, *_):
            state[f"{prefix}0.bias"] = 2 * state[f"{prefix}0.bias"]

        model = mlp()
        model.register_load_state_dict_pre_hook(double)
        model[2].register_load_state_dict_post_hook(lambda module, _: setattr(module, "loaded", module.bias.tolist()))
        return model

    (run := saving(tmp_path)).fit(2)
    (expected := hooked()).load_state_dict(run.model.state_dict())
    turret.load_weights(tmp_path, model := hooked())
    assert_identical(model, expected)
    assert model[2].loaded == expected[2].loaded
