"""`context().state` belongs to a tower, wherever and whenever it runs."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import turret
from tests.helpers import assert_close, assert_identical, on_1_2_3, on_every_layout
from tests.promise.plain import BATCHES, X, Y, adam, by_hand, fit, mse, net, trainer


def cell():
    torch.manual_seed(0)
    return nn.RNNCell(4, 1)


def carrying(model, x, y):
    state = turret.context().state
    state["hidden"] = turret.expose("hidden", model(x, state.get("hidden")))
    return F.mse_loss(state["hidden"], y)


def carrying_by_hand():
    hidden = [None]

    def loss(model, x, y):
        new = model(x, hidden[0])
        hidden[0] = new.detach()
        return F.mse_loss(new, y)

    return loss


@on_every_layout
def test_it_lasts_from_step_to_step(devices, strategy, warned):
    assert_close(
        fit(cell(), carrying, towers=4, devices=devices, strategy=strategy), by_hand(cell(), carrying_by_hand())
    )
    assert warned() == []


@on_1_2_3
def test_it_follows_its_tower_through_a_resume_on_other_workers(devices, tmp_path):
    options = {"make": adam, "towers": 4, "exact": True}
    fit(cell(), carrying, steps=2, devices=devices, run_dir=tmp_path, **options)
    with trainer(cell(), carrying, devices=2, run_dir=tmp_path, **options) as run:
        run.fit(steps=4)
        run.fit(steps=6)
    assert_identical(run.model, fit(cell(), carrying, **options))


@on_1_2_3
@pytest.mark.parametrize("fault", ["nan", "raises"])
def test_it_is_rolled_back_with_a_dropped_update(devices, fault):
    def tower(model, x, y):
        here = turret.context()
        here.state.setdefault("calls", torch.zeros((), device=x.device)).add_(1)
        turret.log("calls", here.state["calls"], reduce="max")
        if (here.step, here.tower) == (5, 2) and not here.settings:
            return mse(model, x, y) * (math.nan if fault == "nan" else {}["missing"])
        return mse(model, x, y)

    with trainer(net(), tower, (X, Y), batch_size=6, towers=3, devices=devices) as run:
        with pytest.raises(turret.TurretError):
            run.fit(steps=8)
        run.settings["mended"] = True
        assert run.fit(steps=8)["calls"] == list(range(1, 9))


@on_1_2_3
def test_each_evaluation_starts_afresh_and_leaves_training_alone(devices):
    losses = []
    score = turret.every(2, lambda run: losses.append([run.evaluate(BATCHES)["loss"] for _ in range(2)]), readonly=True)
    model, twin = fit(cell(), carrying, towers=4, devices=devices, callbacks=[score]), cell()
    assert_close(model, by_hand(twin, carrying_by_hand()))
    loss = carrying_by_hand()
    assert losses[-1] == pytest.approx([sum(loss(twin, *batch).item() for batch in BATCHES) / 6] * 2, rel=1e-4)


def test_predict_carries_it_too():
    model, hidden, expected = cell(), None, []
    for x, _ in BATCHES:
        expected.append(hidden := model(x, hidden).detach())

    def tower(model, x, y):
        state = turret.context().state
        state["hidden"] = model(x, state.get("hidden"))
        return turret.expose("hidden", state["hidden"]).mean()

    with trainer(model, tower, devices=2) as run:
        torch.testing.assert_close(run.predict(BATCHES, "hidden")["hidden"], torch.cat(expected))


def test_each_objective_has_its_own():
    def counting(model, x, y):
        state = turret.context().state
        state["calls"] = state.get("calls", 0) + 1
        turret.log("calls", state["calls"], reduce="max")
        return mse(model, x, y)

    model = net()
    second = turret.Objective(counting, adam(model), name="second", every=2)
    with trainer(model, counting, devices=2, secondary=[second]) as run:
        history = run.fit(steps=4)
    assert (history["calls"], history["second/calls"]) == ([1, 2, 3, 4], [1, 2])


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [(object(), {}, r"state\['x'\] is a object"), (1, {"strategy": "async"}, "cannot be used with the Async")],
)
def test_what_cannot_be_carried_is_refused(value, options, message):
    with pytest.raises(turret.TowerError, match=message):
        fit(net(), lambda *batch: turret.context().state.update(x=value) or mse(*batch), **options)


def test_a_cycle_is_refused():
    with pytest.raises(turret.TowerError, match="nested"):
        fit(net(), lambda *batch: turret.context().state.update(x=turret.context().state) or mse(*batch))


def test_a_compiled_tower_carries_it():
    tower = torch.compile(carrying, backend="aot_eager")
    assert_close(fit(cell(), tower), by_hand(cell(), carrying_by_hand()))
