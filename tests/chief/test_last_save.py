"""An exit saves the finished steps, if the mended script then gets the result of a run that never failed."""

import os
import signal
import sys

import pytest
import torch
from torch.optim import lr_scheduler
from torch.testing import assert_close

import turret
from tests.lost import mse, plain, saved_steps, train, trainer_of

TWO = {"devices": ["cpu", "cpu"]}


def failing_tower(model, x, y):
    if turret.context().step == 6 and turret.context().tower == turret.context().towers - 1:
        raise ValueError("a corrupt image")
    return mse(model, x, y)


def nan_tower(model, x, y):
    return mse(model, x, y) * (torch.nan if turret.context().step == 6 else 1)


def shrink(model):
    model[0].weight.data.mul_(0.5)


@pytest.mark.parametrize(
    "options",
    [
        {"tower": failing_tower},
        {"tower": nan_tower},
        {"tower": failing_tower, **TWO},
        {"tower": nan_tower, "strategy": "fully_sharded", **TWO},
        pytest.param({"tower": nan_tower, "devices": ["cuda:0"]}, marks=pytest.mark.cuda),
        {"callbacks": [turret.at(6, lambda _: 1 / 0, event="step_start")]},
        {"callbacks": [turret.at(5, lambda _: sys.exit(1))], **TWO},
    ],
)
def test_an_error_saves_the_last_finished_step(options, tmp_path):
    with pytest.raises((turret.TurretError, ZeroDivisionError, SystemExit)):
        train(tmp_path, 8, **options)
    assert saved_steps(tmp_path) == [5]
    assert_close(train(tmp_path, 8), plain([0.1] * 8))


def test_the_hook_that_raised_is_called_by_the_resume_as_it_was_before(tmp_path):
    class Shrink(turret.Callback):
        def __init__(self, fails):
            self.fails, self.is_done = fails, False

        def on_step_end(self, trainer):
            if trainer.step >= 5 and not self.is_done:
                self.is_done = True
                assert not self.fails
                shrink(trainer.model)

    with pytest.raises(AssertionError):
        train(tmp_path, 8, callbacks=[Shrink(True)])
    assert saved_steps(tmp_path) == [5]
    expected = plain([0.1] * 8, lambda step, model: step == 5 and shrink(model))
    assert_close(train(tmp_path, 8, callbacks=[Shrink(False)]), expected)


class FailsHalfway(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.1})
        self.count = 0

    def step(self):
        self.count += 1
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= 0.1 * parameter.grad
            assert self.count != 6


def writing_tower(model, x, y):
    if turret.context().step == 6:
        model[0].weight.detach().zero_()
    return mse(model, x, y)


def raising_after(change):
    return {"callbacks": [turret.at(5, lambda trainer: (change(trainer), 1 / 0))]}


@pytest.mark.parametrize(
    "options",
    [
        raising_after(lambda trainer: shrink(trainer.model)),
        raising_after(lambda trainer: trainer.model[0].weight.detach().zero_()),
        raising_after(lambda trainer: trainer.optimizer.param_groups[0].update(lr=1)),
        raising_after(lambda trainer: setattr(trainer.model, "scale", 2)),
        {
            "callbacks": [turret.at(5, lambda _: 1 / 0, wants=["x"])],
            "tower": lambda m, x, y: mse(m, turret.expose("x", x), y),
        },
        {"optimizer": FailsHalfway},
        {"tower": writing_tower},
    ],
)
def test_a_state_that_a_resume_could_not_go_on_from_is_not_saved(options, tmp_path, warned):
    saving = [turret.callbacks.Checkpoint(every=4), *options.get("callbacks", ())]
    with pytest.raises((turret.TurretError, ZeroDivisionError)):
        train(tmp_path, 8, **options | {"callbacks": saving})
    assert saved_steps(tmp_path) == [4]
    assert any("Step 5 could not be saved" in each for each in warned())


@pytest.mark.parametrize("has_run_dir", [False, True])
def test_a_half_made_update_is_not_trained_on(has_run_dir, tmp_path):
    trainer = trainer_of(tmp_path if has_run_dir else None, optimizer=FailsHalfway)
    with pytest.raises(turret.TurretError, match=r"FailsHalfway.step"):
        trainer.fit(8)
    with pytest.raises(turret.TurretError, match="no checkpoint to go back to"):
        trainer.fit(8)


@pytest.mark.parametrize("resumes", [False, True])
def test_a_scheduler_that_has_raised_makes_up_its_step(resumes, tmp_path):
    away = tmp_path / "away"

    def schedule(optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda step: 0.7**step / (step != 3 or not os.path.exists(away)))

    away.touch()
    trainer = trainer_of(tmp_path / "run", schedule=schedule)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(8)
    away.unlink()
    trainer = trainer_of(tmp_path / "run", schedule=schedule) if resumes else trainer
    assert saved_steps(tmp_path / "run") == [3]
    trainer.fit(8)
    assert_close(trainer.model.state_dict(), plain([0.1 * 0.7**step for step in range(8)]))


@pytest.mark.parametrize(("handler", "last"), [(signal.SIG_DFL, 5), (signal.SIG_IGN, 8)], ids=["terminal", "nohup"])
def test_a_closed_terminal_saves_unless_the_script_ignores_that(handler, last, tmp_path):
    before = signal.signal(signal.SIGHUP, handler)
    try:
        train(tmp_path, 8, callbacks=[turret.at(5, lambda _: signal.raise_signal(signal.SIGHUP))])
    except SystemExit as stop:
        assert stop.code == 129
    finally:
        signal.signal(signal.SIGHUP, before)
    assert saved_steps(tmp_path) == [last]


@pytest.mark.own_workers
def test_sigterm_to_a_worker_that_is_starting_stops_the_run(tmp_path):
    def terminate(trainer):
        if not trainer.step:
            trainer._workers._processes._processes[0].popen.send_signal(signal.SIGTERM)

    with trainer_of(tmp_path, callbacks=[turret.on("train_start", terminate)], **TWO) as trainer:
        with pytest.raises(SystemExit):
            trainer.fit(8)
        assert saved_steps(tmp_path) == [1]
        trainer.fit(8)
    assert_close(trainer.model.state_dict(), plain([0.1] * 8))
