"""Files that are too deep, too large or of the wrong kind count as damaged, quickly, for every reader."""

import os
from pathlib import Path

import pytest

import turret
from tests.helpers import assert_close
from tests.promise.plain import BATCHES, by_hand, fit, net
from turret.callbacks import EMA, Checkpoint, Restore, TensorBoard
from turret.cli.main import main

LAST = "checkpoints/step-000000004"


def replaced_by(make):
    return lambda path: (path.unlink(), make(path))


DAMAGE = {
    "deep": lambda path: path.write_bytes(b"[" * 100_000 + b"\n"),
    "deep objects": lambda path: path.write_bytes(b'{"a":' * 50_000 + b"1" + b"}" * 50_000 + b"\n"),
    "huge": lambda path: os.truncate(path, 1 << 40),
    "a pipe": replaced_by(os.mkfifo),
    "a folder": replaced_by(Path.mkdir),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", [f"{LAST}/state.json", f"{LAST}/model.safetensors", "metrics.jsonl", "run.json"])
def test_every_reader_passes_over_it_or_names_it(name, damage, tmp_path, capsys):
    fit(net(), steps=4, run_dir=tmp_path, callbacks=[Checkpoint(every=2)])
    DAMAGE[damage](tmp_path / name)
    assert main(["show", str(tmp_path)]) == 0
    assert ("damaged: " if name.startswith(LAST) else "Passed over") in capsys.readouterr().out
    model = net()
    if name.startswith(LAST):
        with pytest.raises(turret.CheckpointError, match="is damaged"):
            turret.load_weights(tmp_path, model)
    step = turret.load_weights(tmp_path / "checkpoints/step-000000002" if name.startswith(LAST) else tmp_path, model)
    assert step == (2 if name.startswith(LAST) else 4)
    assert_close(model, by_hand(net(), data=BATCHES[:step]))
    assert_close(fit(net(), run_dir=tmp_path), by_hand(net()))


def test_show_counts_the_lines_that_it_passed_over(tmp_path, capsys):
    fit(net(), run_dir=tmp_path)
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    (tmp_path / "metrics.jsonl").write_text("\n".join(lines) + "\n\n", "utf-8-sig", newline="\r\n")
    main(["show", str(tmp_path)])
    assert "Passed over" not in capsys.readouterr().out
    (tmp_path / "metrics.jsonl").write_text("\n".join([lines[0], "?", lines[0], *lines[3:]]) + "\n")
    main(["show", str(tmp_path)])
    assert "Passed over 2 damaged line(s)" in capsys.readouterr().out


def test_a_state_that_is_too_deep_to_read_is_refused_before_the_first_step(tmp_path):
    class Deep(turret.Callback):
        def state_dict(self):
            state = {}
            state["self"] = state
            return state

    with pytest.raises(turret.CheckpointError, match="nested more than 60 deep"):
        fit(net(), run_dir=tmp_path, callbacks=[Deep()])


def test_a_url_that_has_been_made_a_path_is_never_taken_for_a_local_folder(tmp_path, monkeypatch):
    url = Path("gs://bucket/run")
    monkeypatch.chdir(tmp_path)
    for use in (
        lambda u: fit(net(), run_dir=u),
        lambda u: turret.load_weights(u, net()),
        Restore,
        lambda u: TensorBoard(folder=u),
    ):
        with pytest.raises(turret.TurretError, match="is the URL"):
            use(url)
    assert main(["show", str(url)]) == 2
    assert not list(tmp_path.iterdir())


def test_the_average_of_a_subclass_of_ema_loads(tmp_path):
    class Mine(EMA):
        pass

    ema, loaded = Mine(0.5), net()
    model = fit(net(), run_dir=tmp_path, callbacks=[ema])
    turret.load_weights(tmp_path, loaded, ema=True)
    with ema.swapped():
        assert_close(loaded, model)
