"""Steps that a CUDA graph has replayed after the tower changed unseen are an error, and reach no checkpoint."""

import os
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

import turret
from tests.distributed.processes import workers_of
from tests.helpers import assert_identical, classify, examples, mlp, noisy_mlp, sgd, slow, trainer
from tests.step.test_cuda_graphs import assert_alike, counted, eager_calls
from turret.callbacks import Checkpoint

pytestmark = pytest.mark.cuda


def flagged(folder, at, callbacks=(), who=None, **options):
    """Its loss doubles once a file is there, which Turret cannot see. A callback writes that after step `at`."""
    flag = str(folder / "flag")

    def tower(model, x, y):
        doubles = os.path.exists(flag) and who in (None, turret.context().tower)
        return classify(model, x, y) * (2.0 if doubles else 1.0)  # here

    def write(run):
        if run.step == at:
            open(flag, "w").close()

    options = {"towers": 2, "batch_size": 32, "cuda_graphs": True, "exact": True, **options}
    return trainer(
        mlp(), tower, data=examples(640), callbacks=[turret.every(at, write, readonly=True), *callbacks], **options
    )


def saved(folder):
    return sorted(int(path.name[5:]) for path in (folder / "run" / "checkpoints").glob("step-*"))


@pytest.mark.parametrize("devices", [1, slow(2)])
def test_a_watched_update_finds_them(devices, tmp_path):
    with flagged(tmp_path, 50, devices=devices) as run, pytest.raises(turret.TowerError) as raised:
        run.fit(260)
    first, last = map(int, re.search(r"Steps (\d+) to (\d+) may be wrong", str(raised.value)).groups())
    assert first <= 51 < last == run.step < first + 100
    assert "(1.0, then 2.0)" in str(raised.value)
    assert "# here" in str(raised.value)


def test_so_does_the_end_of_fit_and_the_trainer_then_refuses_to_go_on(tmp_path):
    run = flagged(tmp_path, 12)
    for _ in range(2):
        with pytest.raises(turret.TowerError, match="to 15 may be wrong"):
            run.fit(15 + run.step)


@pytest.mark.parametrize(("devices", "who"), [(1, None), (2, 1)])
def test_so_does_a_save_and_the_next_fit_makes_them_again(devices, who, tmp_path):
    options = {"devices": devices, "run_dir": tmp_path / "run", "who": who}
    with flagged(tmp_path, 12, [Checkpoint(10)], **options) as run:
        with pytest.raises(turret.TowerError, match="Steps 11 to 20 may be wrong"):
            run.fit(30)
        assert saved(tmp_path) == [10]
        run.fit(30)
    (tmp_path / "flag").unlink()
    with flagged(tmp_path, 10, cuda_graphs=False, who=who) as expected:
        expected.fit(30)
    assert_identical(run.model, expected.model)


def test_without_a_checkpoint_the_next_fit_does_not_save_them(tmp_path):
    run = flagged(tmp_path, 12, run_dir=tmp_path / "run")
    for _ in range(2):
        with pytest.raises(turret.TowerError, match="may be wrong"):
            run.fit(15)
    assert saved(tmp_path) == []


def test_nor_does_the_chief_after_a_death(tmp_path):
    kill = turret.at(16, lambda run: next(once, False) and workers_of(run)[0].kill(), readonly=True)
    once = iter([True])
    with flagged(tmp_path, 12, [Checkpoint(10), kill], devices=2, run_dir=tmp_path / "run", restarts=1) as run:
        run.fit(19)
    (tmp_path / "flag").unlink()
    with flagged(tmp_path, 10, cuda_graphs=False) as expected:
        expected.fit(19)
    assert_identical(run.model, expected.model)


HIDING = {
    "an attribute": lambda model: setattr(model, "phase", 1),
    "a weight's memory": lambda model: setattr(model[0].bias, "data", model[0].bias.data.clone()),
    "a module": lambda model: model.__setitem__(1, nn.ReLU()),
}


@pytest.mark.parametrize(("name", "every"), [*((name, 15) for name in HIDING), ("an attribute", 1)])
def test_a_change_that_turret_sees_does_not_hide_them(name, every, tmp_path):
    change = turret.every(every, lambda run: HIDING[name](run.model) if run.step == 15 else None)
    with pytest.raises(turret.TowerError, match="to 15 may be wrong"):
        flagged(tmp_path, 12, [change]).fit(30)


def test_nor_does_a_lack_of_memory_for_the_check():
    def tower(model, x, y):
        if torch.cuda.is_current_stream_capturing() and next(captures):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return classify(model, x, y)

    captures = iter(range(9))
    with pytest.raises(turret.TowerError, match=r"may be wrong.*out of memory"):
        trainer(tower=tower, data=examples(640), batch_size=32, cuda_graphs=True).fit(10)


def test_nor_is_a_change_among_the_replays_taken_for_a_callbacks():
    def rate(step):
        config.factor = 1.0 + (step >= 12)
        return 1.0

    config, optimizer = SimpleNamespace(), sgd(model := mlp())
    options = {"batch_size": 32, "scheduler": LambdaLR(optimizer, rate), "cuda_graphs": True}
    with pytest.raises(turret.TowerError, match="to 20 may be wrong"):
        trainer(model, lambda *batch: classify(*batch) * config.factor, optimizer, examples(640), **options).fit(30)


CHANGES = {
    "an attribute": lambda model: setattr(model[3], "p", 0.1),
    "an array": lambda model: model.factors.mul_(2),
    "that, and what Turret cannot see": lambda model: (setattr(model[3], "p", 0.1), model.table.fill(2)),
    "a mode": lambda model: model[3].eval(),
    "a module": lambda model: model.__setitem__(2, nn.ReLU()),
    "what is trained": lambda model: model[0].requires_grad_(False),
}


@pytest.mark.parametrize("devices", [1, slow(2)])
@pytest.mark.parametrize(
    ("name", "every"), [*((name, 10) for name in CHANGES), *((name, 1) for name in CHANGES if "cannot" not in name)]
)
def test_what_a_callback_changes_just_before_a_save_or_the_end_is_no_error(name, every, devices, tmp_path):
    def change(run):
        if run.step % 10 == 0:
            CHANGES[name](run.model)

    def build():
        model, folder = noisy_mlp(), tmp_path / str(len(list(tmp_path.iterdir())))
        model.factors, model.table = torch.ones(2), np.ones(20_000)
        return {
            "model": model,
            "tower": lambda model, x, y: classify(model, x, y) * model.factors[0] * float(model.table[0]),
            "callbacks": [turret.every(every, change), Checkpoint(10)],
            "run_dir": folder,
        }

    assert_alike(build, devices=devices)


def test_nor_is_it_after_a_stop_that_pauses_nobody():
    class Stop(turret.Callback):
        pauses, readonly = False, True

        def on_step_end(self, run):
            if run.step == 12:
                run.stop()

    class Change(turret.Callback):
        def on_pause(self, run):
            run.model[3].p = 0.1

    assert_alike(lambda: {"model": noisy_mlp(), "callbacks": [Stop(), Change()]})


def test_updates_are_watched_less_and_less_often():
    run = trainer(tower=counted(classify), data=examples(640), batch_size=32, cuda_graphs=True)
    eager_calls()
    run.fit(720)
    assert eager_calls() == 4 + 3 + 1  # up to the capture, after 100, 200 and 400 more steps, and at the end


@pytest.mark.parametrize("nan_at", [2, 3])
def test_a_dropped_update_leaves_no_trace_when_it_turns_out_to_rule_graphs_out(nan_at):
    """The check of the other objective's replays that follows must not come between the update and its roll-back."""

    def tower(model, x, y):
        return classify(model, x + np.random.rand(), y)

    def build():
        model, (x, y) = nn.Sequential(nn.BatchNorm1d(examples(1)[0].shape[1]), mlp()), examples(192)
        batches = [(x[:32] * (torch.nan if step == nan_at else 1), y[:32]) for step in range(1, 7)]
        second = turret.Objective(classify, sgd(model), (x, y), name="second", batch_size=32, repeat=5)
        options = {"optimizer": torch.optim.RMSprop(model.parameters()), "batch_size": None, "secondary": [second]}
        return {"model": model, "tower": tower, "data": batches, **options}

    assert_alike(build, 6, nonfinite="skip", self_check=False)
