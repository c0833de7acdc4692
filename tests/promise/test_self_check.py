"""On sound code the checks change nothing and say nothing. Workers that differ are an error, and `verify` says why."""

import os
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset

import turret
from tests.helpers import assert_close, assert_identical, on_every_layout
from tests.promise.plain import X, Y, by_hand, fit, mse, net, on_1_and_2, trainer


def carries_in_an_attribute(model, x, y):
    model.carried = getattr(model, "carried", 0) / 2 + x.mean().item()
    return mse(model, x + model.carried, y)


def warms_up_by_a_counter():
    calls = [0]

    def tower(model, x, y):
        calls[0] += 1
        return mse(model, x, y) * calls[0]

    return tower


def draws_by_itself():
    return lambda model, x, y: mse(model, x + np.random.default_rng().normal(), y)


class Busy(nn.Module):
    """Everything that a second run has to put back."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        self.calls, self.seen, self.total, self.mask = 0, [], torch.zeros(()), None

    def forward(self, x):
        self.calls += 1
        self.seen.append(len(x))
        self.total += 1
        self.mask = torch.ones(4, device=x.device) if self.mask is None else self.mask
        x.mul_(self.mask * (1 + random.random() + np.random.rand()))
        return self.layers(x)


@on_every_layout
@pytest.mark.parametrize("synchronised", [False, True])
def test_sound_code_gets_no_warning_and_the_same_result(devices, strategy, synchronised, warned):
    def run(self_check):
        torch.manual_seed(0)
        model = turret.sync_batch_norm(Busy()) if synchronised else Busy()
        return fit(model, towers=3, devices=devices, strategy=strategy, exact=True, self_check=self_check)

    checked, unchecked = run(True), run(False)
    assert_identical(checked, unchecked)
    assert (checked.calls, checked.seen, checked.total) == (unchecked.calls, unchecked.seen, unchecked.total)
    assert warned() == []


@on_1_and_2
@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert", "t5"])
def test_hugging_face_models_with_dropout_and_caches_get_no_warning(devices, kind, tmp_path, warned):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16}
    extra = {
        "llama": {
            "attention_dropout": 0.1,
            "intermediate_size": 16,
            "max_position_embeddings": 4,
            "num_key_value_heads": 2,
        }
        | {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
        "t5": {"d_ff": 16, "decoder_start_token_id": 0, "num_decoder_layers": 1},
        "bert": {"intermediate_size": 16},
    }
    head = {"bert": "MaskedLM", "t5": "Seq2SeqLM"}.get(kind, "CausalLM")
    config = transformers.AutoConfig.for_model(kind, **sizes, **extra.get(kind, {}))
    batches = [torch.randint(50, (4, length)) for length in (3, 6, 9, 5, 3, 12)]

    def run(devices, **options):
        torch.manual_seed(0)
        model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
        peek = turret.every(2, lambda run: run.evaluate(batches))
        return fit(
            model,
            lambda m, ids: m(ids, labels=ids).loss,
            batches,
            devices=devices,
            exact=True,
            callbacks=[peek],
            **options,
        )

    run(devices, steps=3, run_dir=tmp_path)
    assert_identical(run(devices, run_dir=tmp_path), run(1))
    assert [text for text in warned() if "no tower has given a gradient" not in text] == []


@pytest.mark.parametrize("strategy", ["replicated", pytest.param("replicated", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("step", "saved"), [(1, []), (4, ["step-000000003"])])
def test_workers_that_differ_are_an_error_and_never_saved(strategy, step, saved, tmp_path):
    def tower(model, x, y):
        if turret.context().step == step:
            model[0].bias.data.copy_(-model[0](x).mean(0))
        return mse(model, x, y)

    with pytest.raises(turret.TurretError, match=r"differ in .*`0\.bias`"):
        options = {"callbacks": [turret.callbacks.Checkpoint(3)], "allow": ("parameter", "replay")}
        fit(net(), tower, devices=2, strategy=strategy, run_dir=tmp_path, **options)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == saved


def test_a_readonly_callback_that_changes_the_rate_is_found_out():
    slip = turret.at(5, lambda run: run.optimizer.param_groups[0].update(lr=0.2), readonly=True)
    with pytest.raises(turret.TurretError, match=r"param_groups\[0\]\['lr'\]"):
        fit(net(), steps=5, devices=2, strategy="replicated", callbacks=[slip])


def test_a_metric_object_that_a_callback_updates_gets_none(warned):
    model = nn.ModuleDict({"net": net(), "deviation": pytest.importorskip("torchmetrics").MeanAbsoluteError()})

    def score(run):
        model["deviation"].update(torch.cat(run.exposed["error"]), torch.zeros(8, 1))

    def tower(model, x, y):
        return turret.expose("error", model["net"](x) - y).square().mean()

    fit(model, tower, devices=2, callbacks=[turret.every(1, score, wants=["error"])])
    assert (model["deviation"].total, warned()) == (48, [])


@pytest.mark.parametrize(
    ("repair", "count"),
    [
        (lambda model: None, 1),
        (lambda model: model.train(), 0),
        (lambda model: model[0].requires_grad_(False), 0),
        (lambda model: setattr(model[0][1], "p", 0.0), 0),
    ],
)
def test_a_trained_part_with_dropout_in_eval_mode_gets_one_warning(repair, count, warned):
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1)).eval(), nn.Linear(8, 1))
    repair(model)
    with trainer(model) as run:
        run.fit(steps=2)
        run.fit(steps=4)
    assert ["`0` is trained in eval mode" in text for text in warned()] == [True] * count


class Noisy(Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return X[index] + np.random.default_rng().normal(), Y[index]


def test_verify_finds_a_worker_with_another_loss():
    with trainer(net(), lambda *batch: mse(*batch) * (1 + int(os.environ.get("TURRET_WORKER", 0))), devices=2) as run:
        assert run.verify().cause == "other globals"


def caches(model, x, y):
    model.identity = getattr(model, "identity", torch.eye(4))
    model.features = x @ model.identity
    return F.mse_loss(model(model.features), y, reduction=turret.context().settings.get("reduction", "mean"))


@on_1_and_2
@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (lambda: carries_in_an_attribute, {}, "state written"),
        (warms_up_by_a_counter, {}, "state outside the model"),
        (draws_by_itself, {}, "state outside the model"),
        (lambda: caches, {}, None),
        (lambda: lambda *batch: caches(*batch) * len(batch[1]), {}, "loss weight"),
        (lambda: mse, {"data": Noisy(), "batch_size": 8}, "randomness"),
    ],
)
def test_verify_names_the_true_cause(devices, make, options, cause):
    with trainer(net(), make(), devices=devices, **options) as run:
        assert run.verify().cause == cause
    assert not {"carried", "identity", "features"} & vars(run.model).keys()


def test_a_metric_module_that_is_used_as_the_loss_gets_no_warning(warned):
    model = nn.ModuleDict({"net": net(), "loss": pytest.importorskip("torchmetrics").MeanSquaredError()})
    fit(model, lambda model, x, y: model["loss"](model["net"](x), y), devices=2)
    assert_close(model["net"], by_hand(net()))
    assert warned() == []
