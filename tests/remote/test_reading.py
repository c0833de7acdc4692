"""`load_weights`, `Restore`, `Branch` and the command take URLs, and bad URLs are refused."""

import functools
import gc
import http.server
import io
import json
import pickle
import sys
import threading

import pytest
import torch
from safetensors.torch import save

import turret
from tests.callbacks.test_restore import donor, restored, save_sharded
from tests.helpers import assert_identical, noisy_mlp
from tests.remote.storage import URL, Flaky, delete, essence, on_disk, stored, training
from turret.callbacks import Branch, Checkpoint, Profile, Restore, TensorBoard
from turret.checkpoint.places import Url
from turret.cli.main import main


@pytest.fixture
def local(tmp_path):
    """The same run as at the URL, with checkpoints of steps 2, 4 and 6."""
    for place in (URL, tmp_path / "local"):
        training(place, saving=Checkpoint(2, best="loss", mode="max")).fit(6)
    return tmp_path / "local"


@pytest.mark.parametrize("within", ["", "/", "/checkpoints/step-000000004"])
@pytest.mark.parametrize("best", [False, True])
def test_load_weights_gives_what_it_gives_from_a_path_and_leaves_no_download(within, best, local, tmp_path):
    def fault(method, name):
        assert method not in ("put", "delete") and not (method == "get" and "optimizer" in name)

    Flaky.fault = fault
    models = noisy_mlp(), noisy_mlp()
    steps = [turret.load_weights(f"{run}{within}", m, best=best) for run, m in zip((URL, local), models, strict=True)]
    assert steps[0] == steps[1]
    assert_identical(*models)
    gc.collect()
    assert not list((tmp_path / "first/downloads").iterdir())


def test_a_checkpoint_counts_once_its_state_is_there_and_a_deleted_run_is_gone(local, warned):
    delete("checkpoints/step-000000006/state.json")
    assert turret.load_weights(URL, noisy_mlp()) == 4 and not warned()
    delete()
    with pytest.raises(turret.CheckpointError, match=f"There is no checkpoint in {URL}"):
        turret.load_weights(URL, noisy_mlp())


def test_a_reader_whose_checkpoint_is_pruned_takes_the_newer_one(local):
    newest = {name: content for name, content in stored().items() if "006/" in name}

    def go_on(method, name):
        if method == "get" and "004/" in name:
            Flaky.mend()
            for name, content in newest.items():
                Flaky().pipe_file(f"/bucket/run/{name}", content)
            delete("checkpoints/step-000000004")

    delete("checkpoints/step-000000006")
    Flaky.fault = go_on
    assert turret.load_weights(URL, noisy_mlp()) == 6


@pytest.mark.parametrize("name", ["run", "run/checkpoints/step-000000006", "w.pt", "w.safetensors", "pretrained"])
def test_restore_reads_runs_checkpoints_and_files(name, local):
    trained, pickled = noisy_mlp(), io.BytesIO()
    turret.load_weights(local, trained)
    torch.save(trained.state_dict(), pickled)
    Flaky().pipe_file("/bucket/w.pt", pickled.getvalue())
    for file in ("w.safetensors", "pretrained/model.safetensors"):
        Flaky().pipe_file(f"/bucket/{file}", save(trained.state_dict()))
    (run := training("flaky://bucket/new", Restore(f"flaky://bucket/{name}"))).fit(0)
    assert_identical(run.model, trained)


@pytest.mark.parametrize("within", ["", "/model.safetensors.index.json"])
def test_restore_reads_a_sharded_folder(within, tmp_path):
    save_sharded(donor().state_dict(), tmp_path / "model.safetensors.index.json")
    for file in tmp_path.glob("model*"):
        Flaky().pipe_file(f"/bucket/sharded/{file.name}", file.read_bytes())
    assert_identical(restored(noisy_mlp(), f"flaky://bucket/sharded{within}"), donor())


def test_restore_reads_a_signed_link(tmp_path, caplog):
    trained = noisy_mlp()
    trained[0].weight.detach().fill_(3)
    (tmp_path / "w.safetensors").write_bytes(save(trained.state_dict()))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    caplog.set_level("INFO", "turret")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            link = f"http://127.0.0.1:{server.server_port}/w.safetensors?signature=sesame"
            (run := training(URL, Restore(link))).fit(0)
        finally:
            server.shutdown()
    assert_identical(run.model, trained)
    assert "w.safetensors?***" in caplog.text and "sesame" not in caplog.text


@pytest.mark.parametrize(("within", "step"), [("", None), ("", 4), ("/checkpoints/step-000000002", None)])
def test_a_branch_between_urls_is_the_branch_between_paths(within, step, local, tmp_path, warned):
    before = stored()
    for origin, place in {URL: "flaky://bucket/branch", local: tmp_path / "branch"}.items():
        training(place, Branch(f"{origin}{within}", step), seed=1).fit(8)
    assert essence(stored("/bucket/branch/")) == essence(on_disk(tmp_path / "branch"))
    assert URL in json.loads(stored("/bucket/branch/")["run.json"])["branch of"]
    assert stored() == before and not warned()


def test_a_branch_needs_another_url_and_a_step_that_is_there(local):
    with pytest.raises(turret.TurretError, match="needs another `run_dir`"):
        training(f"{URL}/", Branch(f"{URL}/checkpoints/step-000000002"))
    with pytest.raises(turret.CheckpointError, match="Branch from one of: 2, 4, 6"):
        training("flaky://bucket/branch", Branch(URL, 3)).fit(8)


def test_the_commands_say_what_they_say_of_a_path(local, tmp_path, capsys):
    before = stored()
    Flaky.fault = lambda method, name: method == "get" and name.endswith(".safetensors") and 1 / 0
    assert main(["show", URL, str(local)]) == 0
    _, remote, near = (line.split()[1:] for line in capsys.readouterr().out.splitlines())
    assert remote == near
    assert main(["show", "flaky://bucket/r*", "-m", "loss"]) == 0
    assert capsys.readouterr().out.splitlines()[1].startswith(f"{URL} ")
    assert main(["show", URL]) == 0
    Flaky.mend()
    shown = capsys.readouterr().out
    assert all(
        text in shown for text in (f"{URL}: step 6 of 6", "not running", "step-000000002  uploaded", "batch_size")
    )
    assert main(["diff", URL, str(local)]) == 0
    assert "the same in 3 checkpoint(s)" in capsys.readouterr().out
    fetched = []
    Flaky.fault = lambda method, name: fetched.extend([name] * (method == "get"))
    assert main(["plot", URL, "-o", str(tmp_path / "curves.png")]) == 0
    assert (tmp_path / "curves.png").stat().st_size and fetched == ["metrics.jsonl", "run.json"]
    assert main(["show", "flaky://bucket/none"]) == 2
    assert "flaky://bucket/none is no run directory" in capsys.readouterr().err
    assert stored() == before


def test_show_names_the_live_writer(capsys, monkeypatch):
    monkeypatch.setattr("turret.checkpoint.lease.BEAT_SECONDS", 100)
    training(URL, turret.on("train_end", lambda _: main(["show", URL]))).fit(2)
    assert "running as process" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s4://bucket/run", "knows no `s4://`"),
        ("simplecache::memory://run", "Leave it out"),
        ("s3://key:se/cret@bucket/run", r"s3://\*\*\*@bucket/run holds credentials"),
        ("memory://", "names no place"),
    ],
)
def test_a_url_that_cannot_work_is_refused_at_once(url, message):
    for use in (training, Restore, Branch, lambda url: turret.load_weights(url, noisy_mlp())):
        with pytest.raises(turret.TurretError, match=message):
            use(url)


@pytest.mark.parametrize(("url", "package"), [("s3://bucket/run", "s3fs"), ("memory://run", "fsspec")])
def test_a_missing_package_is_named(url, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(turret.TurretError, match=f"pip install {package}"):
        training(url)


def test_other_folders_have_to_be_local_and_the_settings_sound(monkeypatch, tmp_path):
    for use in (lambda: TensorBoard(folder=URL), lambda: Profile(trace=URL)):
        with pytest.raises(turret.TurretError, match=r"below `trainer\.run_dir` is uploaded"):
            use()
    monkeypatch.setenv("TURRET_STORAGE_LIMIT", "soon")
    with pytest.raises(turret.TurretError, match="TURRET_STORAGE_LIMIT must be"):
        training().fit(1)
    (tmp_path / "file").touch()
    monkeypatch.setenv("TURRET_CACHE", str(tmp_path / "file"))
    with pytest.raises(turret.CheckpointError, match="Set TURRET_CACHE"):
        training().fit(1)


@pytest.mark.parametrize(
    ("whole", "shown"),
    [
        ("sftp://ann:p@ss/word@host:22/run", "sftp://***@host:22/run"),
        ("https://token@host/w.pt?X-Signature=abc", "https://***@host/w.pt?***"),
        ("zip://run::ftp://ann:secret@host/a.zip", "zip://run::ftp://***@host/a.zip"),
        ("sftp://ann@host:22/a@b", "sftp://ann@host:22/a@b"),
        ("abfs://container@account.dfs.core.windows.net/run", "abfs://container@account.dfs.core.windows.net/run"),
        ("s3://bucket/lr:0.1@adam/", "s3://bucket/lr:0.1@adam"),
    ],
)
def test_only_the_credentials_of_a_url_are_hidden(whole, shown):
    url = pickle.loads(pickle.dumps(Url(whole)))
    assert (url, url.whole) == (shown, whole)
