"""Quantised bases and 8-bit optimizers, with stand-ins for the libraries."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import turret
from tests.helpers import slow
from tests.quantised import standins
from tests.quantised.standins import (
    BufferedLinear,
    ExtraKeysLinear,
    NestingMomentum,
    Quantised,
    QuantisedLinear,
    QuantisedMomentum,
    SubclassLinear,
)
from turret.callbacks import Checkpoint

DATA = list(zip(*(torch.randn(6, 8, n, generator=torch.Generator().manual_seed(n)) for n in (4, 1)), strict=True))
BASES = [ExtraKeysLinear, QuantisedLinear, SubclassLinear]


def mse(model, x, y):
    return F.mse_loss(model(x), y)


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.05, momentum=0.9)


def net(*bases, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(base() for base in bases), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def fit(model, steps, optimizer=sgd, devices=1, **options):
    options = {"towers": 2, "devices": ["cpu"] * devices, "progress": False, **options}
    with turret.Trainer(model, mse, optimizer(model.parameters()), DATA, **options) as trainer:
        trainer.fit(steps)
    return model


def by_hand(model, steps, optimizer=sgd):
    optimizer = optimizer(model.parameters())
    for x, y in DATA[:steps]:
        optimizer.zero_grad()
        for half in zip(x.chunk(2), y.chunk(2), strict=True):
            (mse(model, *half) / 2).backward()
        optimizer.step()
    return model


def assert_alike(model, expected):
    torch.testing.assert_close(model(DATA[0][0]), expected(DATA[0][0]))


@pytest.mark.parametrize("optimizer", [NestingMomentum, QuantisedMomentum])
@pytest.mark.parametrize("strategy", [slow("auto"), slow("replicated"), slow("sharded_optimizer"), "fully_sharded"])
def test_an_eight_bit_optimizer_resumes_on_another_number_of_workers(optimizer, strategy, tmp_path):
    for steps, devices in ((2, 1), (4, 2), (6, 1)):
        model = fit(net(), steps, optimizer, devices, strategy=strategy, run_dir=tmp_path)
    assert_alike(model, by_hand(net(), 6, optimizer))


@pytest.mark.parametrize("strategy", ["auto", slow("replicated"), slow("sharded_optimizer"), "fully_sharded"])
def test_a_quantised_base_resumes_on_another_number_of_workers(strategy, tmp_path):
    bases = [*BASES, BufferedLinear]
    for steps, devices in ((2, 1), (4, 2), (6, 1)):
        model = fit(net(*bases), steps, sgd, devices, strategy=strategy, run_dir=tmp_path)
    assert_alike(model, by_hand(net(*bases), 6))
    turret.load_weights(tmp_path, other := net(*bases, seed=1))
    assert_alike(other, model)


@pytest.mark.parametrize("base", BASES)
def test_a_small_checkpoint_leaves_a_quantised_base_out_and_knows_its_scales(base, tmp_path):
    for steps in (2, 4):
        model = fit(net(base), steps, run_dir=tmp_path, callbacks=[Checkpoint(frozen=False)])
    assert_alike(model, by_hand(net(base), 4))
    saved = load_file(tmp_path / "checkpoints/step-000000004/model.safetensors")
    assert saved.keys() == {"1.weight", "1.bias", "3.weight", "3.bias"}
    other = net(base)
    (other[0] if base is ExtraKeysLinear else other[0].weight).scale.mul_(2)
    with pytest.raises(turret.CheckpointError, match=r"frozen weights.*0\.weight\.scale"):
        turret.load_weights(tmp_path, other)


def test_a_quantised_base_does_not_load_into_a_plain_layer_or_the_other_way(tmp_path):
    layers = [QuantisedLinear, lambda: nn.Linear(4, 4, bias=False)]
    for at, layer in enumerate(layers):
        fit(net(layer), 1, run_dir=tmp_path / str(at))
        with pytest.raises(turret.CheckpointError, match="a plain tensor"):
            turret.load_weights(tmp_path / str(at), net(layers[1 - at]))


def test_a_scale_that_the_model_cannot_take_back_is_refused(tmp_path):
    class Computed(ExtraKeysLinear):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[prefix + "weight.scale"] = self.scale.log()

    fit(net(Computed), 1, run_dir=tmp_path)
    assert turret.load_weights(tmp_path, net(Computed)) == 1
    with pytest.raises(turret.CheckpointError, match=r"disagree about .*0\.weight\.scale"):
        turret.load_weights(tmp_path, net(Computed, seed=1))


def test_training_a_wrapper_tensor_is_refused():
    model = net(QuantisedLinear).requires_grad_()
    with pytest.raises(turret.TurretError, match="is a Quantised that requires grad"):
        fit(model, 1)


def test_a_resume_imports_no_class_that_the_checkpoint_names(tmp_path, monkeypatch):
    monkeypatch.setattr(Quantised, "__module__", "this")
    fit(net(), 1, QuantisedMomentum, run_dir=tmp_path)
    monkeypatch.setattr(Quantised, "__module__", standins.__name__)
    with pytest.raises(turret.CheckpointError, match=r"this\.Quantised, and loading imports nothing"):
        fit(net(), 2, QuantisedMomentum, run_dir=tmp_path)
