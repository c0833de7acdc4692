import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import turret
from tests import oracle
from tests.helpers import assert_close, examples, mlp, noisy_mlp, on_every_layout, sgd, trainer
from turret.callbacks import Schedule


def tower(model, x, y):
    return F.cross_entropy(model(x), y, label_smoothing=turret.context().settings["smoothing"])


def two_groups(model):
    return torch.optim.SGD([{"params": model[:2].parameters()}, {"params": model[4].parameters()}], 0.1, 0.9)


@on_every_layout
def test_hyper_parameters_attributes_and_settings_follow_their_schedules_across_a_resume(devices, strategy, tmp_path):
    for steps in (5, 9):
        model = noisy_mlp()
        optimizer = two_groups(model)
        callbacks = [
            Schedule(optimizer, "lr", {0: 0.0, 3: 0.15, 8: 0.05}, linear=True),
            Schedule(optimizer, "momentum", {7: 0.1, 4: 0.5}, group=1),
            Schedule(model[3], "p", {3: 0.6}),
            Schedule("settings", "smoothing", lambda step: step / 20),
        ]
        options = {"devices": devices, "strategy": strategy, "towers": 3, "run_dir": tmp_path}
        with trainer(model, tower, optimizer, callbacks=callbacks, **options) as run:
            history = run.fit(steps=steps)

    model, rates = noisy_mlp(), np.interp(range(1, 10), [0, 3, 8], [0.0, 0.15, 0.05]).tolist()
    optimizer = two_groups(model)
    for step, batch in zip(range(1, 10), oracle.batches(examples(), 32), strict=False):
        for group in optimizer.param_groups:
            group["lr"] = rates[step - 1]
        optimizer.param_groups[1]["momentum"] = 0.9 if step < 4 else 0.5 if step < 7 else 0.1
        model[3].p = 0.3 if step < 3 else 0.6

        def loss(model, x, y, smoothing=step / 20):
            return F.cross_entropy(model(x), y, label_smoothing=smoothing)

        oracle.update(model, loss, optimizer, batch, towers=3, step=step)
    assert history["lr"] == pytest.approx(rates)
    assert_close(run.model, model)


@pytest.mark.parametrize("legs", [[6], [3, 6]])
def test_another_callbacks_change_holds_until_the_next_point_with_or_without_a_resume(legs, tmp_path):
    for steps in legs:
        model = mlp()
        optimizer = sgd(model)
        halve = turret.at(2, lambda run: run.optimizer.param_groups[0].update(lr=0.25))
        callbacks = [halve, Schedule(optimizer, "lr", {1: 0.5, 6: 0.125})]
        with trainer(model, optimizer=optimizer, callbacks=callbacks, run_dir=tmp_path, devices=2) as run:
            history = run.fit(steps=steps)
    assert history["lr"] == [0.5, 0.5, 0.25, 0.25, 0.25, 0.125]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda o: Schedule("lr", "lr", {1: 1}), "`target`"),
        (lambda o: Schedule(o, "rate", {1: 1}), "`rate`.*`lr`"),
        (lambda o: Schedule(o, "lr", {1: 1}, group=1), "0 to 0"),
        (lambda o: Schedule("settings", "a", {1: 1}, group=0), "no optimizer"),
        (lambda o: Schedule(nn.Dropout(), "rate", {1: 1}), "`rate`.*`p`"),
        (lambda o: Schedule(nn.Dropout(), "p", {1: [1]}), "Give a number"),
        (lambda o: Schedule(o, "lr", {}), "`values`"),
        (lambda o: Schedule(o, "lr", 0.1), "`values`"),
        (lambda o: Schedule(o, "lr", {0.5: 1}), "`step`"),
        (lambda o: Schedule("settings", "a", {1: "x"}, linear=True), "`linear`"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(turret.TurretError, match=message):
        make(sgd(mlp()))


def test_a_schedule_that_would_have_no_effect_is_refused():
    model = mlp()
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for target, name, message in [
        (sgd(model), "lr", "one of this trainer's"),
        (nn.Dropout(), "p", "part of `model`"),
        (optimizer, "lr", "Keep one"),
    ]:
        run = trainer(model, optimizer=optimizer, scheduler=scheduler, callbacks=[Schedule(target, name, {1: 0.1})])
        with pytest.raises(turret.TurretError, match=message):
            run.fit(steps=1)
