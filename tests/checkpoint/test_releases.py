"""Run directories that released versions have written resume to the run of plain PyTorch."""

import shutil

import pytest

import turret
from tests import oracle
from tests.fixtures import format_1, release_0f07712
from tests.helpers import assert_close


def test_a_run_directory_of_format_1_resumes(tmp_path, warned):
    shutil.copytree(format_1.RUN_DIR, tmp_path / "run")
    model, optimizer, scheduler = format_1.parts()
    losses = oracle.train(
        model, format_1.tower, optimizer, format_1.DATA, batch_size=8, towers=2, steps=9, scheduler=scheduler
    )
    starts = []
    run = format_1.trainer(tmp_path / "run", callbacks=[turret.on("train_start", lambda run: starts.append(run.step))])
    assert run.fit(9)["loss"] == pytest.approx(losses, abs=1e-5)
    assert_close(run.model, model)
    assert starts == [4] and not warned()


@pytest.mark.parametrize(("devices", "strategy"), [(1, "auto"), (2, "auto"), (2, "fully_sharded")])
def test_one_of_0f07712_resumes_within_a_step_with_all_its_state(devices, strategy, tmp_path, warned):
    def tower(model, x, y):
        model[0].calls = step - 1  # each tower starts from the same count
        carried.reverse()  # the two towers take turns
        return script.loss(model, x, y, carried[0], settings["smoothing"])

    script, carried, settings, losses = release_0f07712, [{}, {}], {"smoothing": 0.0}, []
    model, optimizer, second = script.parts()
    batches = oracle.batches(script.DATA, 8), oracle.batches(script.DATA, 8, label="shrink")
    for step, batch, other in zip(range(1, 10), *batches, strict=False):
        oracle.update(model, script.shrink, second, other, towers=2, step=step, name="shrink")
        losses.append(oracle.update(model, tower, optimizer, batch, towers=2, step=step))
        if step == script.CHANGED_AFTER:
            script.change(model, optimizer, settings)

    shutil.copytree(script.RUN_DIR, tmp_path / "run")
    with script.trainer(tmp_path / "run", fails_at=4, devices=devices, strategy=strategy) as run:  # if it began anew
        assert run.fit(9)["loss"] == pytest.approx(losses, abs=1e-5)
    assert_close(run.model, model)
    assert (run.model[0].calls, warned()) == (9, [])
