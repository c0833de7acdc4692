from types import SimpleNamespace

import pytest

import turret
from tests.helpers import assert_identical, examples, on_every_layout, trainer
from turret.callbacks import Evaluate


@on_every_layout
def test_minutes_end_a_fit_like_a_stop(devices, strategy, tmp_path, monkeypatch):
    def fit(**limit):
        callbacks = [Evaluate(examples(8), 100, final=True), turret.on("train_end", lambda run: ends.append(run.step))]
        with trainer(devices=devices, strategy=strategy, run_dir=tmp_path, callbacks=callbacks, **options) as run:
            runs.append(run)
            run.fit(**limit)
        return run

    runs, ends, options = [], [], {"towers": 3, "exact": True}
    clock = SimpleNamespace(monotonic=lambda: 60.0 * runs[-1].history.last_step)  # a minute a step
    monkeypatch.setattr("turret.chief.run.time", clock)
    monkeypatch.setattr("turret.trainer.time", clock)
    first = fit(steps=9, minutes=1.5)
    assert first.step == 3 and first.history.steps("val/loss") == [3]
    second, reference = fit(steps=9, minutes=100), trainer(**options)
    reference.fit(9)
    assert_identical(second.model, reference.model)
    assert ends == [3, 9]


def test_with_the_real_clock_and_no_other_limit_it_ends_and_the_next_fit_has_no_deadline():
    run = trainer(steps_per_epoch=10**9)
    step = run.fit(minutes=0.005).last_step
    assert run.fit(step + 2).last_step == step + 2


@pytest.mark.parametrize("minutes", [0, -1, "5", True, float("nan")])
def test_bad_minutes_are_refused(minutes):
    with pytest.raises(turret.TurretError, match="`minutes` must be a number above 0"):
        trainer().fit(minutes=minutes)
