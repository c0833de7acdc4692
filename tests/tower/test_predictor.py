"""Inference from the training tower."""

import pytest
import torch
import torch.nn.functional as F

import turret
from tests.helpers import classify, examples, mlp, noisy_mlp, on_1_2_3, trainer

X, Y = examples(5)


def tower(model, x, y):
    hidden = turret.expose("hidden", model[:3](x))
    logits = turret.expose("logits", model[3:](hidden))
    return turret.expose("losses", F.cross_entropy(logits, y, reduction="none")).mean()


def in_eval_mode(model, x):
    try:
        return model.eval()(x.to(next(model.parameters()).device))
    finally:
        model.train()


@on_1_2_3
def test_a_predictor_needs_no_labels_and_has_the_live_weights(devices):
    with trainer(noisy_mlp(), tower, devices=devices) as run:
        predictor, pairs = run.predictor(["x"], ["logits"]), []
        run.add_callback(turret.every(1, lambda _: pairs.append((predictor(X)["logits"], in_eval_mode(run.model, X)))))
        run.fit(steps=2)
    pairs.append((predictor(x=X.numpy())["logits"], in_eval_mode(run.model, X)))
    for actual, expected in pairs:
        torch.testing.assert_close(actual, expected)
    assert not torch.equal(pairs[0][0], pairs[1][0])
    assert run.model.training and not pairs[0][0].requires_grad


def test_a_name_that_is_exposed_twice_gives_its_first_value_whatever_else_is_wanted():
    def twice(model, x, y):
        turret.expose("input", x)
        return tower(model, turret.expose("input", -x), y)

    run = trainer(noisy_mlp(), twice)
    for outputs in (["input"], ["input", "logits"]):
        assert torch.equal(run.predictor(["x"], outputs)(X)["input"], X)
        assert torch.equal(run.predict((X, Y), outputs)["input"], X)


def test_an_exposed_name_given_as_an_input_replaces_that_tensor():
    run, hidden = trainer(noisy_mlp(), tower), torch.randn(5, 16)
    result = run.predictor(["x", "hidden"], ["logits", "hidden"], device="cpu")(X, hidden)
    torch.testing.assert_close(result, {"logits": run.model[4](hidden).detach(), "hidden": hidden})


@pytest.mark.parametrize(
    ("inputs", "outputs", "arguments", "message"),
    [
        (["x"], ["losses"], [X], "uses its input `y`"),
        (["x", "y"], ["scores"], [X, Y], "not exposed `scores`. It has exposed `hidden`, `logits`, `losses`"),
        (["image"], ["logits"], [X], r"`image` is neither a parameter of the tower \(`x`, `y`\)"),
        (["x"], ["logits"], [X, Y], "takes `x`"),
    ],
)
def test_mistakes_are_named(inputs, outputs, arguments, message):
    with pytest.raises(turret.TurretError, match=message):
        trainer(noisy_mlp(), tower).predictor(inputs, outputs)(*arguments)


def test_an_unknown_output_lists_the_known_ones_without_labels_too():
    run = trainer(noisy_mlp(), tower)
    for predict in (lambda: run.predictor(["x"], ["scores"])(X), lambda: run.predict(X, ["scores"])):
        with pytest.raises(turret.TurretError, match=r"(?s)`scores`.*`hidden`, `logits`"):
            predict()


def test_an_exposed_alias_of_a_weight_is_returned_as_a_copy():
    def tower(model, x, y):
        turret.expose("table", model[0].weight.detach())
        return classify(model, x, y)

    run = trainer(tower=tower)
    run.predictor(["x"], ["table"])(torch.ones(1, 6))["table"].zero_()
    assert torch.equal(run.model[0].weight, mlp()[0].weight)
