import math

import pytest

import turret
from tests.helpers import classify, examples, on_1_2_3, trainer
from turret.callbacks import EarlyStopping, Evaluate
from turret.callbacks.best import Best
from turret.chief.workers import Workers

# By evaluation, one every two steps: a best, a strike, a new best, and then three strikes in a row.
ERRORS = [5.0, 6.0, 4.0, 4.0, 4.5, 7.0, 1.0, 2.0, 2.0, 2.0, 2.0, 2.0]


def tower(model, x, y):
    turret.log("error", ERRORS[max(turret.context().step // 2 - 1, 0)])
    return classify(model, x, y)


def fit(steps=24, patience=3, evaluate_first=True, **options):
    callbacks = [Evaluate(examples(8), every=2), EarlyStopping("val/error", patience)]
    with trainer(tower=tower, callbacks=callbacks[:: 1 if evaluate_first else -1], towers=3, **options) as run:
        run.fit(steps=steps)
    return run.step


@on_1_2_3
@pytest.mark.parametrize("evaluate_first", [True, False])
def test_with_two_of_three_strikes_and_a_resume_the_third_stops_it(devices, evaluate_first, tmp_path):
    options = {"devices": devices, "evaluate_first": evaluate_first}
    assert fit(**options) == 12
    assert fit(steps=10, run_dir=tmp_path, **options) == 10
    assert fit(run_dir=tmp_path, **options) == 12


def test_a_stopped_run_stays_stopped_until_patience_is_raised(tmp_path, warned):
    assert [fit(run_dir=tmp_path), fit(run_dir=tmp_path)] == [12, 12]
    assert warned() == ["This run was stopped early at step 12. To go on, raise `patience`."]
    assert fit(run_dir=tmp_path, patience=4) == 22


@pytest.mark.parametrize(
    ("name", "values", "options", "last_step"),
    [
        ("accuracy of mine", [1, 2, 2, 1, 9], {}, 4),
        ("score", [1, 2, 3, 4, 5], {"mode": "min"}, 3),
        ("my_loss", [1, 0.96, 0.92, 0.5, 0.1], {"min_delta": 0.1}, 3),
        ("my_loss", [1, 0.96, 0.89, 0.88, 0.87, 0.1], {"min_delta": 0.1}, 5),
        ("my_loss", [1, math.nan, math.nan, 0.1], {}, 3),
    ],
)
def test_strikes_are_counted_on_a_metric_from_any_callback(name, values, options, last_step):
    source = turret.every(1, lambda run: run.metrics.update({name: values[run.step - 1]}))
    with trainer(callbacks=[source, EarlyStopping(name, 2, **options)]) as run:
        run.fit(steps=len(values))
    assert run.step == last_step


def test_workers_pause_only_when_the_evaluation_runs(monkeypatch):
    starts, train = [], Workers.train
    monkeypatch.setattr(Workers, "train", lambda self, step, *rest: starts.append(step) or train(self, step, *rest))
    with trainer(callbacks=[Evaluate(examples(8)), EarlyStopping(patience=9)]) as run:
        run.fit(epochs=3)
    assert starts == [1, 5, 9]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"metric": "val/score"}, 'mode="min"'), ({"patience": 0}, "`patience`"), ({"min_delta": -1}, "`min_delta`")],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(turret.TurretError, match=message):
        EarlyStopping(**options)


@pytest.mark.parametrize(
    ("name", "mode"), [("val/BinaryAUROC", "max"), ("val/dice", "max"), ("val/dice_loss", "min"), ("val/rmse", "min")]
)
def test_a_usual_name_says_which_way_is_better(name, mode):
    assert Best(name, None).mode == mode
