"""A run at a URL is the run that a local directory would hold."""

import json
import logging
import shutil
import threading
import time
import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

import turret
from tests.checkpoint.test_directory import python
from tests.helpers import assert_identical, noisy_mlp, slow
from tests.remote.storage import URL, Flaky, delete, essence, on_disk, outage, steps_in, stored, training
from turret.callbacks import Checkpoint, TensorBoard
from turret.checkpoint import lease
from turret.cli.main import main
from turret.integrations.object_storage import uploader


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    training(folder).fit(8)
    return essence(on_disk(folder))


def start_of(run, steps=8):
    """Train, and return the step at which that began."""
    starts = []
    run.add_callback(turret.on("train_start", lambda run: starts.append(run.step)))
    run.fit(steps)
    return starts[-1]


def fails(run, monkeypatch, steps, match="Could not"):
    with monkeypatch.context() as patch, pytest.raises(turret.CheckpointError, match=match) as raised:
        patch.setenv("TURRET_STORAGE_LIMIT", "0.3")
        run.fit(steps)
    Flaky.mend()
    return str(raised.value)


def leave_step_6_unsent(monkeypatch):
    training().fit(4)
    outage(lambda method, name: method == "put" and "step-000000006" in name)
    message = fails(run := training(), monkeypatch, 6)
    assert steps_in(stored()) == [2, 4]
    return run, message


@pytest.mark.parametrize(
    ("devices", "strategy"),
    [(1, "auto"), (2, "fully_sharded"), *(slow(2, each) for each in ("auto", "replicated", "sharded_optimizer"))],
)
def test_a_run_that_moves_between_machines_has_the_bits_of_a_local_one(devices, strategy, move_to, undisturbed, warned):
    for machine, start, steps in [("first", 0, 2), ("second", 2, 4), ("first", 4, 6), ("first", 6, 8)]:
        move_to(machine)
        with training(devices=devices, strategy=strategy) as run:
            assert start_of(run, steps) == start
    assert essence(stored()) == undisturbed
    plain = sorted(name for name in stored() if not name.startswith("checkpoints/"))
    assert plain == ["heartbeat.json", "metrics.jsonl", "run.json", "writer.json"]
    assert steps_in(on_disk(run.run_dir)) == [8]
    assert not warned()


def test_a_file_system_with_folders_gets_a_run_that_also_opens_as_a_path(tmp_path, move_to, undisturbed):
    for machine, steps in {"first": 4, "second": 8}.items():
        move_to(machine)
        training(f"folders://{tmp_path}/run [1]").fit(steps)
    assert essence(on_disk(tmp_path / "run [1]")) == undisturbed
    assert len(list((tmp_path / "run [1]/checkpoints").iterdir())) == 2
    assert start_of(run := training(f"file://{tmp_path}/run [1]")) == 8
    assert run.run_dir == tmp_path / "run [1]"


def scoring(run_dir, keep=2):
    def score(run):
        run.metrics["val/loss"] = [5, 4, 1, 7, 3, 2, 2, 6, 2][run.step - 1]

    return training(run_dir, turret.every(1, score), saving=Checkpoint(2, keep=keep, best="val/loss"))


@pytest.mark.parametrize(("keep", "kept"), [(2, [3, 8, 9]), (None, [1, 2, 3, 4, 6, 8, 9])])
def test_the_last_and_the_best_are_kept_across_machines(keep, kept, move_to):
    for machine, steps in {"first": 6, "second": 9}.items():
        move_to(machine)
        (run := scoring(URL, keep)).fit(steps)
    assert steps_in(stored()) == kept
    assert steps_in(on_disk(run.run_dir)) == [3, 9]
    assert [turret.load_weights(place, noisy_mlp(), best=True) for place in (URL, run.run_dir)] == [3, 3]


def test_training_does_not_wait_for_uploads_and_each_checkpoint_there_has_its_best():
    trained, lacking = threading.Event(), []

    def fault(method, name):
        if method == "put" and "step-" in name:
            assert trained.wait(15)
        if method in ("put", "delete") and (steps := steps_in(files := stored())):
            best = json.loads(files[f"checkpoints/step-{steps[-1]:09d}/state.json"])["best"]
            lacking.extend({best} - {*steps})

    Flaky.fault = fault
    run = scoring(URL)
    run.add_callback(turret.at(9, lambda _: trained.set()))
    started = time.monotonic()
    run.fit(9)
    assert time.monotonic() - started < 15
    assert (steps_in(stored()), lacking) == ([3, 8, 9], [])


def test_the_log_is_uploaded_between_checkpoints(monkeypatch):
    def look(_):
        time.sleep(0.01)
        if stored().get("metrics.jsonl"):
            seen.append(steps_in(stored()))
            run.stop()

    monkeypatch.setattr(uploader, "ROUND_SECONDS", 0.05)
    seen = []
    (run := training(URL, turret.every(1, look), saving=Checkpoint())).fit(3000)
    assert seen == [[]]


def test_events_and_a_callbacks_files_follow_the_run(move_to, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def note(run):
        with (run.run_dir / "notes.txt").open("a") as file:
            file.write(f"{run.step} ")

    for machine, steps in {"first": 3, "second": 6}.items():
        move_to(machine)
        (run := training(URL, TensorBoard(), turret.on("train_end", note))).fit(steps)
    assert stored()["notes.txt"] == b"3 6 "
    for name, content in stored("/bucket/run/tensorboard/").items():
        (tmp_path / name).write_bytes(content)
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(run.history["loss"])


def test_the_last_checkpoint_is_there_when_the_closing_callbacks_run():
    Flaky.fault = lambda method, name: time.sleep(0.02 * (method == "put"))
    seen = []
    training(URL, turret.on("train_end", lambda _: seen.append(steps_in(stored())))).fit(3)
    assert seen == [[2, 3]]


def test_a_second_fit_keeps_edits_unless_another_machine_has_gone_on(move_to):
    (run := training()).fit(2)
    run.model[0].weight.detach().fill_(1)
    run.fit(2)
    assert (run.model[0].weight == 1).all()
    move_to("second")
    (other := training()).fit(4)
    run.fit(4)
    assert_identical(run.model, other.model)


def test_evaluating_before_fit_warns_of_the_checkpoint_at_the_url(move_to, warned):
    from tests.helpers import examples

    training().fit(2)
    move_to("second")
    training().evaluate(examples())
    assert f"not step 2 of {URL}" in warned()[0]


def test_failures_that_pass_cost_nothing(undisturbed, warned):
    calls = iter(range(10**9))

    def fault(method, name):
        if next(calls) % 13 < 2:
            raise OSError("slow down")

    Flaky.fault = fault
    training().fit(4)
    shutil.rmtree(training().run_dir.parent)
    assert start_of(training()) == 4
    assert essence(stored()) == undisturbed
    assert all("slow down" in warning and "Trying again" in warning for warning in warned())


@pytest.mark.slow
@given(cut=st.integers(0, 24), machine=st.sampled_from(["first", "second"]))
def test_wherever_the_uploads_stop_the_run_goes_on_from_a_whole_checkpoint(cut, machine, undisturbed, tmp_path):
    Flaky.reset()
    for cache in tmp_path.iterdir():
        shutil.rmtree(cache)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lease, "BEAT_SECONDS", 0.01)
        training().fit(2)
        changes = iter(range(10**9))
        outage(lambda method, name: method in ("put", "delete") and next(changes) == cut)
        patch.setenv("TURRET_STORAGE_LIMIT", "0.15")
        try:
            training().fit(7)
        except turret.CheckpointError:
            assert steps_in(stored())[-1] >= 2
        else:
            assert steps_in(stored()) == [6, 7]
        Flaky.mend()
        patch.setenv("TURRET_STORAGE_LIMIT", "20")
        patch.setenv("TURRET_CACHE", str(tmp_path / machine))
        newest, run = steps_in(stored())[-1], training()
        assert start_of(run) >= newest
    last = {name: content for name, content in undisturbed.items() if "006/" not in name}
    assert last.items() <= stored().items() and len(steps_in(stored())) == 2


@pytest.mark.parametrize("cut", range(0, 16, 3))
def test_a_step_that_is_saved_again_is_whole_at_every_moment(cut, monkeypatch, move_to, warned):
    class Note(turret.Callback):
        def on_last_pause(self, run):
            run.metrics["note"] = 1.0

    training(saving=Checkpoint(keep=1)).fit(2)
    changes = iter(range(10**9))
    outage(lambda method, name: method in ("put", "delete") and "step-" in name and next(changes) == cut)
    fails(training(URL, Note(), saving=Checkpoint(keep=1)), monkeypatch, 2)
    assert turret.load_weights(URL, noisy_mlp()) == 2
    move_to("second")
    assert start_of(training(saving=Checkpoint(keep=1)), 3) == 2
    assert {name.split("/")[1] for name in stored() if "/" in name} == {"step-000000003"}
    assert not [warning for warning in warned() if "damaged" in warning]


def test_fit_raises_if_it_cannot_upload_and_the_next_one_makes_up_for_it(monkeypatch, undisturbed):
    run, message = leave_step_6_unsent(monkeypatch)
    assert "the network is down" in message and str(run.run_dir) in message
    assert start_of(training(), 6) == 6
    assert steps_in(stored())[-1] == 6
    run.fit(8)
    assert essence(stored()) == undisturbed


@pytest.mark.parametrize("at", ["writer.json", "/model", "late.txt"])
def test_a_call_that_hangs_ends_fit(at, monkeypatch):
    """Which checkpoint is uploaded first depends on timing, since a newer one may supersede it."""
    over, hung = threading.Event(), []

    def fault(method, name):
        if method == "put" and at in name:
            hung.append(name)
            over.wait(60)
            raise OSError("too late")

    Flaky.fault = fault
    late = turret.on("train_end", lambda run: (run.run_dir / "late.txt").write_text("written last"))
    try:
        message = fails(training(URL, late), monkeypatch, 2 if at == "late.txt" else 10**9, "no answer for 0.3 s")
        assert any(name in message for name in hung)
    finally:
        over.set()


def test_an_error_in_training_still_uploads_what_was_saved():
    Flaky.fault = lambda method, name: time.sleep(0.02 * (method == "put"))
    with pytest.raises(ZeroDivisionError):
        training(URL, turret.at(5, lambda _: 1 / 0)).fit(8)
    assert steps_in(stored()) == [4, 5]


def test_a_second_interrupt_does_not_wait_and_says_what_is_left(warned):
    def interrupt(_):
        raise KeyboardInterrupt

    outage(lambda method, name: "step-" in name)
    started = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        training(URL, turret.at(3, interrupt)).fit(8)
    assert time.monotonic() - started < 15
    assert any("Not all of this run has reached" in warning for warning in warned())
    Flaky.mend()
    assert start_of(training()) == 2


def test_a_listing_that_fails_is_not_taken_for_an_empty_run(monkeypatch, move_to):
    def fault(method, name):
        if (method, name) == ("list", "checkpoints"):
            raise OSError("timed out")

    training().fit(4)
    before = essence(stored())
    move_to("second")
    Flaky.fault = fault
    fails(training(), monkeypatch, 8, "timed out")
    assert essence(stored()) == before


def test_what_was_never_uploaded_does_not_win_over_another_machines_run(monkeypatch, move_to, warned):
    stale, _ = leave_step_6_unsent(monkeypatch)
    move_to("second")
    (other := training(tower=lambda model, x, y: model(x).square().mean())).fit(5)
    move_to("first")
    run = training()
    assert start_of(run, 5) == 5
    assert_identical(run.model, other.model)
    aside = stale.run_dir.with_name("superseded-1")
    assert str(aside) in "".join(warned()) and turret.load_weights(aside, noisy_mlp()) == 6
    assert steps_in(stored()) == [4, 5]


@pytest.mark.parametrize(("prefix", "start"), [("", 0), ("checkpoints/", 0), ("checkpoints/step-000000004", 2)])
@pytest.mark.parametrize("unsent", [False, True])
def test_what_the_user_has_deleted_is_not_revived(prefix, start, unsent, monkeypatch, undisturbed):
    leave_step_6_unsent(monkeypatch) if unsent else training().fit(4)
    delete(prefix)
    assert start_of(training()) == start
    assert essence(stored()) == undisturbed


def test_a_deleted_best_checkpoint_or_file_is_not_uploaded_again():
    run = scoring(URL)
    run.add_callback(turret.at(1, lambda run: (run.run_dir / "sample.txt").write_text("a")))
    run.fit(6)
    delete("checkpoints/step-000000003")
    delete("sample.txt")
    scoring(URL).fit(9)
    assert steps_in(stored()) == [8, 9] and "sample.txt" not in stored()


def test_a_run_that_is_deleted_while_it_trains_stops_and_stays_deleted():
    def remove(_):
        while steps_in(stored()) != [2]:
            time.sleep(0.01)
        delete()

    with pytest.raises(turret.CheckpointError, match="deleted during this run"):
        training(URL, turret.at(3, remove)).fit(10**9)
    assert not essence(stored())


def test_losing_the_local_copy_during_a_run_deletes_nothing_at_the_url():
    training().fit(4)
    with pytest.raises(turret.CheckpointError, match="Could not write"):
        training(URL, turret.at(5, lambda run: shutil.rmtree(run.run_dir.parent, ignore_errors=True))).fit(8)
    assert start_of(training()) == 4


@pytest.mark.parametrize("machine", ["first", "second"])
def test_a_second_writer_is_refused_while_the_first_lives(machine, move_to, monkeypatch, undisturbed):
    def intrude(_):
        move_to(machine)
        with pytest.raises(turret.CheckpointError, match=r"in use by (process \d+ on|another trainer)"):
            training().fit(20)

    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.3)
    training(URL, turret.at(3, intrude)).fit(8)
    assert essence(stored()) == undisturbed


def test_a_writer_that_was_taken_for_dead_stops_without_writing(move_to, monkeypatch, undisturbed):
    def take_over(_):
        while steps_in(stored()) != [2]:
            time.sleep(0.01)
        move_to("second")
        monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)
        assert start_of(training()) == 2

    monkeypatch.setattr(lease, "BEAT_SECONDS", 1000)
    with pytest.raises(turret.CheckpointError, match="taken over by process"):
        training(URL, turret.at(3, take_over)).fit(20)
    assert essence(stored()) == undisturbed


def damage(step):
    name = f"/bucket/run/checkpoints/step-{step:09d}/model.safetensors"
    Flaky().pipe_file(name, Flaky().cat_file(name)[:-1])


def test_a_damaged_checkpoint_is_passed_over_and_kept(move_to, warned, undisturbed):
    training().fit(4)
    damage(4)
    move_to("second")
    assert start_of(training()) == 2
    assert f"{URL}/checkpoints/step-000000004 is damaged" in warned()[0]
    files = essence(stored())
    assert {name: content for name, content in files.items() if "004.damaged/" not in name} == undisturbed != files


def test_if_no_checkpoint_is_whole_nothing_starts_afresh(move_to):
    training().fit(2)
    damage(2)
    before = essence(stored())
    move_to("second")
    for _ in range(2):
        with pytest.raises(turret.CheckpointError, match=f"No checkpoint in {URL} is whole"):
            training().fit(4)
    assert essence(stored()) == before


def test_a_damaged_local_copy_is_fetched_again_or_never_uploaded(monkeypatch):
    run, _ = leave_step_6_unsent(monkeypatch)
    for file in run.run_dir.glob("checkpoints/*/model.safetensors"):
        file.write_bytes(b"rot")
    assert start_of(training(), 4) == 4
    assert turret.load_weights(URL, noisy_mlp()) == 4


def test_a_local_run_that_is_copied_to_a_url_resumes(tmp_path, undisturbed):
    training(tmp_path / "local").fit(4)
    for name, content in on_disk(tmp_path / "local").items():
        Flaky().pipe_file(f"/bucket/run/{name}", content)
    assert start_of(training()) == 4
    assert essence(stored()) == undisturbed
    with pytest.raises(turret.CheckpointError, match="one checkpoint"):
        training(f"{URL}/checkpoints/step-000000008").fit(9)


def test_credentials_reach_no_file_log_or_message(tmp_path, caplog, capsys):
    def refuse(method, name):
        raise PermissionError("flaky://ann:open/sesame@bucket is forbidden for open/sesame")

    url = "flaky://ann:open/sesame@bucket"
    caplog.set_level(logging.INFO, "turret")
    for _ in range(2):
        training(f"{url}/run", TensorBoard(), progress=True).fit(2)
    training(f"{url}/branch", turret.callbacks.Branch(f"{url}/run"), TensorBoard(), progress=True).fit(4)
    assert [main(["show", f"{url}/run"]), main(["diff", f"{url}/run", f"{url}/branch"])] == [0, 1]
    Flaky.fault, errors = refuse, []
    for use in (
        lambda: training(f"{url}/run").fit(4),
        lambda: turret.load_weights(f"{url}/run", noisy_mlp()),
        lambda: TensorBoard(folder=url),
        lambda: training(tmp_path.__class__(url)),
    ):
        with pytest.raises(turret.TurretError, match=r"\*\*\*@bucket") as raised:
            use()
        errors += traceback.format_exception(raised.value)
    everything = repr([errors, caplog.text, capsys.readouterr(), stored("/"), on_disk(tmp_path)])
    assert "flaky://***@bucket/run" in everything and "sesame" not in everything


def test_a_later_policy_deletes_nothing_that_an_earlier_one_keeps(move_to):
    scoring(URL, keep=None).fit(4)
    move_to("second")
    training(saving=Checkpoint(1, keep=1, best="lr", mode="min")).fit(8)
    assert steps_in(stored()) == [1, 2, 3, 4, 5, 8]


def test_the_users_files_at_the_url_stay_as_they_are(capsys):
    mine = {"run.json": b"{}", "checkpoints/step-000000002/config.json": b"mine"}
    training().fit(2)
    for name, content in mine.items():
        Flaky().pipe_file(f"/bucket/run/{name}", content)
    shutil.rmtree(training().run_dir.parent)
    training().fit(8)
    assert mine.items() <= stored().items() and steps_in(stored()) == [6, 8]
    assert main(["show", URL]) == 0 and "step 8 of 8" in capsys.readouterr().out
    Flaky().pipe_file("/bucket/run/writer.json", b"Ann")
    with pytest.raises(turret.CheckpointError, match=r"writer\.json is not Turret's"):
        training().fit(9)
    assert stored()["writer.json"] == b"Ann"


def test_close_uploads_an_export_unless_the_run_has_gone_on_elsewhere(move_to):
    with training() as run:
        run.fit(2)
        (run.run_dir / "final").mkdir()
        (run.run_dir / "final/config.json").write_text("first")
    assert stored()["final/config.json"] == b"first"
    move_to("second")
    training().fit(4)
    (run.run_dir / "final/config.json").write_text("stale")
    with pytest.raises(turret.CheckpointError, match=r"Could not upload `final/config\.json`.*gone on elsewhere"):
        run.close()
    assert stored()["final/config.json"] == b"first"
    shutil.rmtree(run.run_dir)


@pytest.mark.slow
def test_the_end_of_the_script_uploads_an_export_whose_trainer_is_gone(tmp_path):
    code = f"""
import fsspec, gc
from tests.remote.storage import Folders, training
fsspec.register_implementation("folders", Folders)
run = training("folders://{tmp_path}/run")
run.fit(2)
folder, run = run.run_dir, None
gc.collect()
(folder / "final.txt").write_text("last")
"""
    done = python(code)
    assert (tmp_path / "run/final.txt").read_text() == "last", done.stderr
