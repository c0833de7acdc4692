"""The `turret` command, and `history.plot`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import turret
from tests import oracle
from tests.helpers import classify, examples, mlp, sgd, trainer
from turret.callbacks import Checkpoint, Evaluate
from turret.checkpoint.plotting import plot
from turret.cli.main import main

ODD = "$\\oops_$ \x1b[31m"


def train(run_dir, *more, steps=8, **options):
    callbacks = [Checkpoint(every=2, keep=9), Evaluate(examples(8), every=3), *more]
    with trainer(run_dir=run_dir, callbacks=callbacks, **{"towers": 2, "exact": True, **options}) as run:
        return run.fit(steps=steps)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(capsys):
    """Run a command line. Returns its status and its output, with runs of spaces made one."""

    def run(*arguments):
        capsys.readouterr()
        status = main(arguments)
        return status, re.sub(" +", " ", "".join(capsys.readouterr()))

    return run


def test_show_gives_settings_progress_metrics_and_whether_checkpoints_are_whole(command):
    train("a")
    Path("a/checkpoints/step-000000004/model.safetensors").write_bytes(b"cut")
    model = mlp()
    losses = oracle.train(model, classify, sgd(model), examples(), batch_size=32, towers=2, steps=8)
    status, out = command("show", "a")
    assert status == 0
    assert out.startswith("a: step 8 of 8 (100%), not running\n")
    assert " batch_size 32\n" in out
    assert float(re.search(r" loss (\S+) at step 8\n", out)[1]) == pytest.approx(losses[-1], 1e-4)
    assert re.search(r" val/loss \S+ at step 6\n", out)
    assert re.findall(r"step-0+(\d) (whole|damaged: model)", out) == [
        ("2", "whole"),
        ("4", "damaged: model"),
        ("6", "whole"),
        ("8", "whole"),
    ]


def test_show_reads_past_a_cut_off_line_and_damaged_settings(command):
    train("a")
    Path("a/run.json").write_text("{")
    with Path("a/metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    status, out = command("show", "a")
    assert (status, out.splitlines()[0]) == (0, "a: step 8, not running")


def test_the_commands_work_on_a_live_run_without_torch_and_leave_it_alone(command):
    script = (
        "import sys; from turret.cli.main import main\n"
        "print([main(line.split()) for line in ('show live', 'diff live other', 'plot live')], 'torch' in sys.modules)"
    )
    outputs = []

    def look(run):
        run._run.storage.directory.wait()
        outputs.append(command("show", "live")[1])
        outputs.append(
            subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
        )

    train("other", seed=1)
    train("live", turret.at(5, look))
    assert "running as this process" in outputs[0]
    assert re.match(r"live: step [45] of 8 \(\d+%\), running as process \d+", outputs[1])
    assert "values differ" in outputs[1]
    assert outputs[1].endswith("[0, 1, 0] False\n")
    train("calm")
    assert command("diff", "live", "calm")[0] == 0


def test_the_installed_command_runs_and_sets_its_exit_status():
    result = subprocess.run(
        [Path(sys.executable).with_name("turret"), "show", "absent"], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (2, "turret: absent does not exist. Pass a trainer's `run_dir`.\n")


def test_a_folder_next_to_a_run_points_to_the_run(command):
    train("runs/a", steps=2)
    for near in ("runs", "runs/a/checkpoints/step-000000002"):
        status, out = command("show", near)
        assert status == 2
        assert re.search("Did you mean `.*runs/a`", out)


def test_diff_finds_a_resumed_run_on_other_devices_identical(command):
    train("a")
    train("b", steps=3, devices=2, strategy="sharded_optimizer")
    train("b", devices=2)
    status, out = command("diff", "a", "b")
    assert (status, out.splitlines()[-1]) == (0, "The runs are identical.")
    assert "devices 1 x cpu 2 x cpu" in out


def test_diff_names_the_first_step_and_the_tensors_that_differ(command):
    train("a")
    train("b", turret.at(4, lambda run: run.model[2].bias.data[:2].add_(0.25)))
    status, out = command("diff", "a", "b")
    assert status == 1
    assert "The metrics part at step 5:" in out
    assert "The checkpoints part at step 4:\n model 2.bias 2 of 3 values differ, by up to 0.25\nThe runs differ." in out


def test_diff_sees_one_bit_of_a_bfloat16_buffer_that_no_metric_shows(command):
    for name, value in (("a", 1.0), ("b", 1 + 2**-7)):
        model = mlp()
        model.register_buffer("extra", torch.tensor([value, torch.nan], dtype=torch.bfloat16))
        train(name, turret.at(1, lambda run: run.metrics.update(odd=torch.nan)), model=model, steps=2)
    status, out = command("diff", "a", "b")
    assert status == 1
    assert "The metrics are the same up to step 2." in out
    assert "extra 1 of 2 values differ, by up to 0.00781" in out


def test_diff_does_not_call_a_shorter_run_or_an_unreadable_one_identical(command):
    train("a")
    train("b", steps=6)
    status, out = command("diff", "a", "b")
    assert status == 1
    assert "same up to step 6, where one run ends; a goes on to step 8" in out
    train("b")
    Path("b/checkpoints/step-000000008/optimizer.safetensors").unlink()
    status, out = command("diff", "a", "b")
    assert status == 2
    assert "optimizer.safetensors is missing" in out


def test_names_stay_text_on_the_terminal_and_in_pictures(command):
    train("a", steps=2)
    history = train(f"_{ODD}", turret.every(1, lambda run: run.metrics.update({ODD: 1})), steps=2)
    for line in (["show", f"_{ODD}"], ["diff", "a", f"_{ODD}"], ["show", f"absent {ODD}"]):
        out = command(*line)[1]
        assert "\x1b" not in out
        assert r"$\oops_$ \x1b[31m" in out
    figure = plot({f"_{ODD}": history}, "odd.png", ODD)
    assert figure.axes[0].get_title() == r"$\oops_$ \x1b[31m"
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [r"_$\oops_$ \x1b[31m"]


def test_plot_shows_both_of_two_runs_that_lie_on_each_other(command):
    train("a")
    train("b")
    assert command("plot", "a", "b", "-o", "out/both.png", "-m", "loss") == (0, "Wrote out/both.png\n")
    picture = Image.open("out/both.png").convert("RGB")
    panel = picture.crop((0, picture.height // 3, *picture.size))
    colours = {colour for _, colour in panel.getcolors(1 << 24)}
    assert {(31, 119, 180), (255, 127, 14)} <= colours


def test_history_plot_draws_each_metric_at_its_steps():
    history = train("a")
    figure = history.plot()
    curves = {axes.get_title(): axes.lines[0].get_data() for axes in figure.axes}
    assert list(curves) == ["loss", "val/loss", "accuracy", "val/accuracy", "lr"]
    assert [list(values) for values in curves["val/loss"]] == [[3, 6], history["val/loss"]]
    assert [path.name for path in Path().iterdir()] == ["a"]
    assert history.plot("curves.svg", ["lr"])._repr_png_().startswith(b"\x89PNG")
    assert "<svg" in Path("curves.svg").read_text()


def test_plot_explains_what_it_cannot_do(command, monkeypatch):
    train("a", steps=1)
    train("empty", steps=0)
    for line, message in [
        ("a -m los", "No metric is called `los`. There are"),
        ("a -m lr -o curves.txt", "cannot be saved as .txt"),
        ("a -m lr -o a/run.json/curves.png", "Could not write"),
        ("empty", "nothing to plot"),
    ]:
        status, out = command("plot", *line.split())
        assert status == 2
        assert message in out
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install matplotlib" in command("plot", "a")[1]


def cells(out):
    title, *rows = (re.split(r"  +", line.strip()) for line in out.splitlines())
    return [dict(zip(title, row, strict=True)) for row in rows]


def test_show_on_several_runs_is_one_table_of_what_differs_and_how_each_did(capsys):
    histories = {}
    for name, rate, margin in [("a", 0.1, 1), (ODD, 3.0, 1), ("c", 0.1, 2)]:
        model, callbacks = mlp(), [Evaluate(examples(8), every=2), Checkpoint(best="val/loss")]
        run = trainer(model, optimizer=torch.optim.SGD(model.parameters(), rate), run_dir=name, callbacks=callbacks)
        run.settings.update(margin=margin, same=True)
        histories[name] = run.fit(7)
    assert main(["show", *histories]) == 0
    out = capsys.readouterr().out
    rows = cells(out)
    assert "\x1b" not in out and list(rows[0])[:4] == ["run", "optimizer/lr", "settings/margin", "step"]
    assert [(row["optimizer/lr"], row["settings/margin"]) for row in rows] == [("0.1", "1"), ("3.0", "1"), ("0.1", "2")]
    for row, history in zip(rows, histories.values(), strict=True):
        losses = history["val/loss"]
        assert [float(row[name]) for name in ("step", "loss", "val/loss", "val/loss there")] == pytest.approx(
            [7, history["loss"][-1], losses[-1], min(losses)], 1e-5
        )
        assert int(row["best step"]) == history.steps("val/loss")[losses.index(min(losses))]
    assert main(["show", "a", "-m", "lr"]) == 0
    assert list(cells(capsys.readouterr().out)[0]) == ["run", "step", "lr", "best step", "lr there"]


def test_the_table_names_what_is_no_run_or_no_metric_and_shows_the_rest(capsys):
    train("a")
    trainer(run_dir="b").fit(2)
    Path("b/run.json").write_text("{")
    assert main(["show", "a", "adapter", "b"]) == 2
    out, error = capsys.readouterr()
    assert [(row["run"], row["towers"], row["val/loss"] == "-") for row in cells(out)] == [
        ("a", "2", False),
        ("b", "-", True),
    ]
    assert "adapter" in error
    assert main(["show", "a", "b", "-m", "los"]) == 2
    assert "No run has logged `los`" in capsys.readouterr().err
