"""Turret deletes and overwrites only what it wrote, under the policy that wrote it."""

import errno
import fcntl
import json
import shutil

import pytest

import turret
from tests.checkpoint.test_directory import assert_goes_on, contents, folders, named, saving
from tests.fixtures import format_1
from tests.helpers import mlp, trainer
from turret.callbacks import Checkpoint
from turret.checkpoint import lease, lock
from turret.cli.main import main


@pytest.mark.parametrize(
    ("runs", "kept"),
    [
        ([(None, 3), (1, 9)], [1, 2, 3, 9]),
        ([(4, 6), (1, 7)], [4, 5, 6, 7]),
        ([(4, 6), (1, 12)], [5, 6, 12]),
        ([(2, 3), (None, 4), (1, 7)], [2, 3, 4, 7]),
        ([(1, 3), (3, 9)], [7, 8, 9]),
    ],
)
def test_a_checkpoint_stays_while_any_run_that_kept_it_would_keep_it(runs, kept, tmp_path):
    for keep, steps in runs:
        trainer(run_dir=tmp_path, callbacks=[Checkpoint(1, keep=keep)]).fit(steps)
    assert folders(tmp_path) == named(*kept)


def test_checkpoints_that_record_no_policy_stay_and_later_ones_are_pruned(tmp_path):
    shutil.copytree(format_1.RUN_DIR, tmp_path / "run")
    format_1.trainer(tmp_path / "run", callbacks=[Checkpoint(1, keep=1)]).fit(8)
    assert folders(tmp_path / "run") == named(4, 8)


def test_each_metric_keeps_its_best_and_goes_on_from_it(tmp_path):
    score = turret.every(1, lambda run: run.metrics.update(error=abs(run.step - 2), reward=-abs(run.step - 7)))
    for steps, best, mode, expected in [
        (3, "error", "min", 2),
        (5, None, None, 2),
        (8, "reward", "max", 7),
        (10, "error", "max", 10),
        (12, "error", "min", 2),
    ]:
        trainer(run_dir=tmp_path, callbacks=[score, Checkpoint(1, keep=1, best=best, mode=mode)]).fit(steps)
        assert turret.load_weights(tmp_path, mlp(), best=True) == expected
    assert folders(tmp_path) == named(2, 7, 10, 12)


def test_the_users_files_are_left_as_they_are(tmp_path, capsys):
    names = ["run.json", "run.json.tmp", "metrics.jsonl.tmp", "lock", "writer.json", "checkpoints/step-final.tmp/a"]
    names += ["checkpoints/step-000000002.old/state.json", "checkpoints/step-000000001/model.safetensors"]
    saving(tmp_path).fit(2)
    for name in [*names, "checkpoints/step-000000002/config.json"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text('{"notes": "mine"}')
    assert_goes_on(tmp_path, 2, steps=10)
    for name in [*names, "checkpoints/step-000000002.kept/config.json"]:
        assert (tmp_path / name).read_text() == '{"notes": "mine"}'
    assert not list(tmp_path.glob("checkpoints/step-000000002.kept/*.safetensors"))
    assert main(["show", str(tmp_path)]) == 0
    assert "step 10 of 10" in capsys.readouterr().out


def test_what_the_script_adds_to_the_log_during_or_after_a_fit_is_kept(tmp_path):
    def note(text):
        with (tmp_path / "metrics.jsonl").open("a") as file:
            file.write(text)

    def during(run):
        run._run.storage.directory.wait()
        note('{"step": 3, "mine": 1}\n')

    saving(tmp_path, turret.at(3, during)).fit(4)
    note('{"step": 4, "test": 2}\n')
    assert_goes_on(tmp_path, 4)
    assert (tmp_path / "metrics.jsonl.kept").read_text() == '{"step": 3, "mine": 1}\n{"step": 4, "test": 2}\n'


@pytest.fixture
def without_locks(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.3)


def test_without_file_locks_a_second_run_is_kept_out_until_the_first_ends(tmp_path, without_locks, monkeypatch):
    def intrude(_):
        with monkeypatch.context() as patch:
            patch.setattr(lock, "_held", {})  # as in another process
            assert lock.holder(tmp_path) == lease.this_process()
            with pytest.raises(turret.CheckpointError, match=r"in use by process \d+"):
                saving(tmp_path).fit(20)

    saving(tmp_path, turret.at(1, intrude)).fit(4)
    assert lock.holder(tmp_path) is None
    assert_goes_on(tmp_path, 4)


def test_without_file_locks_a_run_that_was_taken_for_dead_writes_no_more(tmp_path, without_locks):
    def lose(run):
        run._run.storage.directory.wait()
        (tmp_path / "writer.json").write_text(json.dumps({"token": "b", "holder": "another", "time": 0, "every": 1}))
        before.update(contents(tmp_path / "checkpoints"))

    before = {}
    with pytest.raises(turret.CheckpointError, match="taken over by another"):
        saving(tmp_path, turret.at(3, lose)).fit(12)
    assert before and contents(tmp_path / "checkpoints") == before
