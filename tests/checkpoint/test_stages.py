"""A script that calls `fit` several times makes each change between the calls once, however often it is run."""

import pytest
import torch

import turret
from tests import lost


def script(run_dir, *, fails_at=None, change=lambda rate: rate / 10, stops=(3, 6, 9), **options):
    def tower(model, x, y):
        assert turret.context().step != fails_at
        return lost.mse(model, x, y)

    with lost.trainer_of(run_dir, tower=tower, **options) as trainer:
        for stop in stops:
            trainer.fit(stop)
            if stop != stops[-1]:
                trainer.optimizer.param_groups[0]["lr"] = change(trainer.optimizer.param_groups[0]["lr"])
                shrink(trainer.model)
    return trainer.model.state_dict()


@torch.no_grad()
def shrink(model):
    model[2].weight.mul_(0.5)


def expected(*rates):
    return lost.plain([rate for rate in rates for _ in range(3)], lambda step, model: step in (3, 6) and shrink(model))


@pytest.mark.parametrize("fails_at", [2, 4, 5, 7, 8])
@pytest.mark.parametrize("devices", [1, 2])
def test_a_rerun_makes_no_change_twice(fails_at, devices, tmp_path):
    with pytest.raises(turret.TowerError):
        script(tmp_path, fails_at=fails_at, towers=2)
    for _ in range(2):  # the second finds the run finished
        torch.testing.assert_close(script(tmp_path, devices=devices, towers=2), expected(0.1, 0.01, 0.001))


def test_another_change_at_a_step_that_has_passed_is_refused(tmp_path):
    script(tmp_path, change=lambda _: 0.01)
    with pytest.raises(
        turret.CheckpointError, match=r"after fit\(steps=3\), lr .* set to 0.01, and is now set to 0.05"
    ):
        script(tmp_path, change=lambda _: 0.05)
    torch.testing.assert_close(script(tmp_path, change=lambda _: 0.01), expected(0.1, 0.01, 0.01))


def test_an_early_call_does_not_take_the_run_for_finished(tmp_path):
    with pytest.raises(turret.TowerError):
        script(tmp_path, fails_at=8)
    found = script(tmp_path, grad_transforms=[turret.clip_norm(1e6)])
    torch.testing.assert_close(found, expected(0.1, 0.01, 0.001))
