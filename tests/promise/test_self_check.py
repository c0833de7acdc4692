"""Where the result would depend on the devices, `fit` says so once; on sound code it says nothing."""

import importlib
import random
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import turret
from tests.helpers import assert_close, assert_identical, on_every_layout
from tests.promise.plain import BATCHES, X, Y, by_hand, fit, mse, net, on_1_and_2, one_warning, trainer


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
    generator = np.random.default_rng(0)
    return lambda model, x, y: mse(model, x + generator.normal(), y)


@on_every_layout
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: carries_in_an_attribute, ["`model.carried`", "context().state"]),
        (warms_up_by_a_counter, ["global `calls`", "context().step"]),
        (draws_by_itself, ["generator of its own"]),
    ],
)
def test_state_outside_the_model_gets_one_warning(devices, strategy, make, words, warned):
    fit(net(), make(), towers=3, devices=devices, strategy=strategy)
    one_warning(warned, *words)


def test_features_that_a_gathering_tower_keeps_in_a_global(warned):
    features = {}

    def tower(model, x, y):
        features["out"] = model(x)
        return (turret.gather(x).mean() + features["out"].detach().mean() + model(x)).square().mean()

    fit(net(), tower)
    one_warning(warned, "`features.out`")


@pytest.mark.parametrize(("options", "calls"), [({}, 13), ({"self_check": False}, 12), ({"towers": 1}, 6)])
def test_one_tower_runs_twice_once_in_a_run(options, calls, tmp_path):
    seen = []
    for steps in 1, 3, 6:
        fit(net(), lambda *batch: seen.append(1) or mse(*batch), steps=steps, run_dir=tmp_path, **options)
    assert len(seen) == calls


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


@pytest.fixture
def module(tmp_path, monkeypatch):
    """A module of the user's project, which a worker imports for itself."""
    name = f"losses_{tmp_path.name}".replace("-", "_")
    (tmp_path / f"{name}.py").write_text(
        "import types\nSCALE, OPTIONS, ARGUMENTS = 1, {'shift': 0}, None\nclass Defaults:\n    power = 2\n"
        "LOADED, TABLE = False, None\n"
        "def squash(x):\n"
        "    global LOADED, TABLE\n"
        "    if not LOADED:\n"
        "        LOADED, TABLE = True, x.new_ones(())\n"
        "    return x * TABLE\n"
        "def tower(m, x, y):\n"
        "    gain = ARGUMENTS.gain if ARGUMENTS else 1\n"
        "    return gain * (squash(m(x)) - SCALE * y - OPTIONS['shift']).abs().pow(Defaults.power).mean()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module(name)
    del sys.modules[name]


def test_plain_values_that_the_script_puts_into_a_module_reach_the_workers(module, warned):
    module.SCALE, module.OPTIONS["shift"], module.Defaults.power = 2, 0.5, 1.5
    module.ARGUMENTS = module.types.SimpleNamespace(gain=0.5)
    expected = by_hand(net(), module.tower)  # which loads the table, in this process alone
    assert_close(fit(net(), module.tower, devices=2), expected)
    module.SCALE = 3
    assert_close(fit(net(), module.tower, devices=2), by_hand(net(), module.tower))
    assert warned() == []


def test_a_patched_function_gets_a_warning_also_after_a_resume_on_more_workers(module, tmp_path, warned):
    module.squash = torch.tanh
    fit(net(), module.tower, steps=3, run_dir=tmp_path / "run")
    assert warned() == []
    with trainer(net(), module.tower, devices=2, run_dir=tmp_path / "run") as run:
        assert run.verify().cause == "other globals"
        run.fit(steps=6)
    one_warning(warned, "worker 1 sees other globals")


@pytest.mark.parametrize(("devices", "strategy"), [(1, "auto"), (2, "auto"), (2, "replicated"), (2, "async")])
@pytest.mark.parametrize("step", [1, 5])
def test_a_write_through_data_gets_one_warning(devices, strategy, step, warned):
    def tower(model, x, y):
        if turret.context().step >= step and turret.context().tower == 1:
            model[0].bias.data[:2].clamp_(-9, 9)
        return mse(model, x, y) + 0 * model[2].bias.data.sum()

    fit(net(), tower, devices=devices, strategy=strategy)
    one_warning(warned, "wrote to `0.bias` through `.data`")
    assert "data" not in vars(nn.Parameter)


@pytest.mark.parametrize("strategy", ["replicated", pytest.param("replicated", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("step", "saved"), [(1, []), (4, ["step-000000003"])])
def test_workers_that_differ_are_an_error_and_never_saved(strategy, step, saved, tmp_path):
    def tower(model, x, y):
        if turret.context().step == step:
            model[0].bias.data.copy_(-model[0](x).mean(0))
        return mse(model, x, y)

    with pytest.raises(turret.TurretError, match=r"differ in .*`0\.bias`"):
        fit(net(), tower, devices=2, strategy=strategy, run_dir=tmp_path, callbacks=[turret.callbacks.Checkpoint(3)])
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == saved


def test_a_readonly_callback_that_changes_the_rate_is_found_out():
    slip = turret.at(5, lambda run: run.optimizer.param_groups[0].update(lr=0.2), readonly=True)
    with pytest.raises(turret.TurretError, match=r"param_groups\[0\]\['lr'\]"):
        fit(net(), steps=5, devices=2, strategy="replicated", callbacks=[slip])


class AverageMeter:
    total = 0

    def reset(self):
        self.total = 0

    def update(self, *values):
        self.total += 1


@on_1_and_2
@pytest.mark.parametrize("call", ["fit", "evaluate"])
@pytest.mark.parametrize("home", ["model", "closure"])
def test_a_metric_object_that_a_tower_updates_gets_one_warning(devices, call, home, warned):
    model, outside = nn.ModuleDict({"net": net()}), AverageMeter()
    model["deviation"] = pytest.importorskip("torchmetrics").MeanAbsoluteError()

    def tower(model, x, y):
        (model["deviation"] if home == "model" else outside).update(model["net"](x).detach(), y)
        return mse(model["net"], x, y)

    with trainer(model, tower, devices=devices) as run:
        for steps in 3, 6:
            run.fit(steps) if call == "fit" else run.evaluate(BATCHES)
    one_warning(warned, "`model.deviation`" if home == "model" else "`outside`", "turret.log")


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
    def __init__(self, kind):
        self.kind, self.loads, self.generator = kind, 0, np.random.default_rng(0)

    def __len__(self):
        return 48

    def __getitem__(self, index):
        self.loads += 1
        noise = {"own": self.generator.normal, "counter": lambda: self.loads / 50, "global": np.random.normal}
        return X[index] + noise[self.kind](), Y[index]


@on_1_and_2
@pytest.mark.parametrize(("kind", "count"), [("own", 1), ("counter", 1), ("global", 0)])
def test_a_dataset_with_a_memory_gets_one_warning(devices, kind, count, warned):
    fit(net(), data=Noisy(kind), batch_size=8, devices=devices)
    assert ["loaded again with the same seed" in text for text in warned()] == [True] * count


class Residual:
    def __init__(self, matters):
        self.matters, self.last = matters, 0.0

    def __call__(self, gradients):
        before, self.last = self.last, float(gradients["0.bias"].norm())
        return {name: gradient / (1 + before * self.matters) for name, gradient in gradients.items()}


@pytest.mark.parametrize("matters", [True, False])
@pytest.mark.parametrize("argument", ["tower_grad_transforms", "grad_transforms"])
def test_a_transform_with_unsaved_state_gets_one_warning(matters, argument, tmp_path, warned):
    fit(net(), run_dir=tmp_path, **{argument: [Residual(matters)]})
    assert ["transform `Residual`" in text for text in warned()] == [True] * matters


class Shuffling:
    def __init__(self, in_place):
        self.rows, self.in_place = list(range(48)), in_place

    def __iter__(self):
        rows = self.rows if self.in_place else self.rows.copy()
        random.shuffle(rows)
        return iter(rows)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_sampler_that_cannot_draw_its_order_again_gets_a_warning_on_a_resume(in_place, tmp_path, warned):
    for steps in 8, 10:
        data = DataLoader(list(zip(X, Y, strict=True)), 8, sampler=Shuffling(in_place))
        fit(net(), data=data, steps=steps, run_dir=tmp_path)
    assert ["The sampler gives another order" in text for text in warned()] == [True] * in_place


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
        (lambda: mse, {"data": Noisy("own"), "batch_size": 8}, "randomness"),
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


@on_1_and_2
def test_an_early_write_through_numpy_gets_a_warning(devices, warned):
    def tower(model, x, y):
        if turret.context().step == 1:
            model[0].bias.detach().numpy()[:] = x.mean().item()
        return mse(model, x, y)

    fit(net(), tower, devices=devices)
    one_warning(warned, "wrote to `0.bias`")


def test_an_attribute_that_is_set_from_the_first_batch_is_named(warned):
    def tower(model, x, y):
        model.mean = getattr(model, "mean", x.mean(0))
        return mse(model, x - model.mean, y)

    fit(net(), tower, devices=2)
    one_warning(warned, "`model.mean`")
