"""`verify` names the reason why a tower's gradient is not the whole batch's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import turret
from tests.helpers import assert_identical, classify, examples, mlp, noisy_mlp, trainer


def masked(model, x, y):
    return F.cross_entropy(model(x), y, ignore_index=0)


def contrastive(model, x, y):
    mine = model(x)
    everyone = turret.gather(mine)
    return F.cross_entropy(mine @ everyone.T, torch.arange(len(x)) + turret.context().offset)


def writes_weights(model, x, y):
    model[0].weight.data.mul_(0.9)
    return classify(model, x, y)


def carries_a_mean(model, x, y):
    before, model.mean = getattr(model, "mean", 0), x.mean(0)
    return classify(model, x - before, y)


def with_buffer():
    model = mlp()
    model.register_buffer("mean", torch.zeros(6))
    return model


def tracks_mean(model, x, y):
    model.mean.lerp_(x.mean(0), 0.1)
    return classify(model, x, y)


def transformer():
    layer = nn.TransformerEncoderLayer(2, 1, 4, dropout=0.5, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (3, 2)), nn.Linear(2, 2), layer, nn.Flatten(), nn.Linear(6, 3))


def noisy_dropout():
    return nn.Sequential(nn.Linear(6, 6), nn.Dropout(), nn.Linear(6, 3))


def checkpointed(model, x, y):
    return F.cross_entropy(checkpoint(model, x, use_reentrant=False), y)


def from_noise(model, x, y):
    return classify(model, torch.randn(len(x), 6), y)


def rebinds_weights(model, x, y):
    model[0].weight.data = model[0].weight.data.clamp(-9, 9)
    return classify(model, x, y)


CASES = {
    "plain": (mlp, classify, None),
    "dropout": (lambda: nn.Sequential(nn.Dropout(), mlp()), classify, None),
    "attention dropout": (transformer, classify, None),
    "noise": (mlp, lambda model, x, y: classify(model, x + torch.randn_like(x), y), None),
    "weighted": (mlp, lambda *batch: turret.Loss(masked(*batch), (batch[2] != 0).sum()), None),
    "gathered": (mlp, contrastive, None),
    "synchronised": (lambda: turret.sync_batch_norm(noisy_mlp()), classify, None),
    "spectral norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)), classify, None),
    "checkpointed dropout": (noisy_dropout, checkpointed, None),
    "synchronised generator": (lambda: turret.sync_batch_norm(noisy_mlp()), from_noise, None),
    "generator": (noisy_mlp, from_noise, "batch statistics"),
    "random mask": (mlp, lambda m, x, y: m(x)[torch.rand(len(x), 3) < 0.3].square().mean(), "loss weight"),
    "nan": (mlp, lambda *batch: classify(*batch) * torch.nan, "no gradient"),
    "weights rebound": (mlp, rebinds_weights, "state written"),
    "unweighted": (mlp, masked, "loss weight"),
    "summed": (mlp, lambda model, x, y: F.cross_entropy(model(x), y, reduction="sum"), "loss weight"),
    "batch norm": (noisy_mlp, classify, "batch statistics"),
    "in-batch negatives": (mlp, lambda m, x, y: F.cross_entropy(m(x) @ m(x).T, torch.arange(len(x))), "coupled loss"),
    "weights written": (mlp, writes_weights, "state written"),
    "attribute written": (mlp, carries_a_mean, "state written"),
    "buffer written": (with_buffer, tracks_mean, "state written"),
}
REPAIRS = {
    "loss weight": "turret.Loss(",
    "batch statistics": "turret.sync_batch_norm",
    "coupled loss": "turret.gather",
    "state written": "callback",
    "no gradient": "nothing to compare",
    None: "OK.",
}


@pytest.mark.parametrize("case", CASES)
def test_verify_finds_the_cause_and_changes_nothing(case):
    build, tower, cause = CASES[case]
    model = build()
    before, run, generator = copy.deepcopy(model), trainer(model, tower, towers=4), torch.get_rng_state()
    report = run.verify()
    assert (report.ok, report.cause) == (cause is None, cause), report
    assert REPAIRS[cause] in str(report)
    assert_identical(model, before)
    assert torch.equal(torch.get_rng_state(), generator)
    assert not hasattr(model, "calls")
    assert all(parameter.grad is None for parameter in model.parameters())


def test_verify_uses_up_nothing_of_a_generator():
    x, y = examples(40)
    run = trainer(
        tower=lambda m, x, y: turret.log("n", len(x), "sum") or classify(m, x, y),
        data=zip(x, y, strict=True),
        batch_size=16,
        towers=2,
    )
    assert run.verify().ok
    assert run.fit(epochs=1)["n"] == [16, 16, 8]


def test_verify_checks_secondary_objectives_and_per_tower_streams():
    model, (x, y) = mlp(), examples(40)
    data = turret.PerTower(lambda tower, towers: [(x[tower::towers], y[tower::towers])])
    second = turret.Objective(masked, torch.optim.SGD(model.parameters()), name="second")
    report = trainer(model, data=data, towers=3, secondary=[second]).verify()
    assert report.cause == "loss weight"
    assert "OK. `classify`" in str(report)
    assert "Not OK. `second`" in str(report)


def test_one_tower_is_checked_as_two():
    assert trainer(tower=masked).verify().cause == "loss weight"


class Merging(nn.Linear):
    """As LoRA's layers, it adds to its weight in eval mode."""

    def train(self, mode=True):
        self.weight.data += float(self.training) - float(mode)
        return super().train(mode)


def test_verify_leaves_the_weights_of_a_model_in_eval_mode_merged():
    model = Merging(6, 3).eval()
    before = model.weight.detach().clone()
    trainer(model, towers=2).verify()
    torch.testing.assert_close(model.weight.detach(), before)
