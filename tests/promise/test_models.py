"""Models and scripts as people write them."""

import os
import warnings
from functools import partial
from operator import attrgetter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import turret
from tests.helpers import assert_close, assert_identical, on_every_layout
from tests.promise.plain import X, Y, adam, by_hand, fit, mse, net, on_1_and_2, on_cpu_layouts, script, trainer

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def normed():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))


FORMS = {
    "scripted": torch.jit.script,
    "traced": lambda model: torch.jit.trace(model, X),
    "in part": lambda model: nn.Sequential(torch.jit.script(model[0]), *model[1:]),
}


@on_cpu_layouts
@pytest.mark.parametrize("form", FORMS)
def test_torchscript_trains_and_resumes(devices, strategy, form, tmp_path, warned):
    for steps in 3, 6:
        model = fit(FORMS[form](net()), make=adam, steps=steps, devices=devices, strategy=strategy, run_dir=tmp_path)
    assert_close(model, by_hand(net(), make=adam))
    assert warned() == []


@on_1_and_2
def test_a_scripted_batch_norm_is_the_plain_one(devices):
    def run(model, devices):
        with trainer(model, devices=devices, callbacks=[turret.at(4, lambda run: run.model.eval())]) as run:
            run.fit(steps=6)
            return run.evaluate((X, Y), 8)["loss"]

    model, twin = torch.jit.script(normed()), normed()
    assert run(model, devices) == pytest.approx(run(twin, 1), rel=1e-4)
    assert_close(model, twin)


def test_a_scripted_module_that_has_run_before_keeps_exact():
    def run(devices, calls):
        torch.manual_seed(0)
        model = torch.jit.script(nn.Sequential(nn.Linear(4, 128), nn.Tanh(), nn.Linear(128, 128), nn.Linear(128, 1)))
        for _ in range(calls):
            model(X[:2])
        return fit(model, towers=4, devices=devices, exact=True)

    assert_identical(run(2, 3), run(1, 0))


def test_a_scripted_function_and_an_operator_in_a_closure():
    squash = torch.jit.CompilationUnit("def squash(x):\n    return x.tanh()\n").squash
    aten, add = torch.ops.aten, torch.ops.aten.add.Tensor

    def tower(model, x, y):
        return mse(model, add(squash(x), aten.relu(x)), y)

    assert_close(fit(net(), tower, devices=2), by_hand(net(), tower))


@on_cpu_layouts
def test_observers_that_resize_their_buffers(devices, strategy, tmp_path):
    from torch.ao import quantization

    def make():
        model = net()
        model.qconfig = quantization.QConfig(nn.Identity, quantization.get_default_qat_qconfig("x86").weight)
        return quantization.prepare_qat(model)

    for steps in 3, 6:
        model = fit(make(), steps=steps, devices=devices, strategy=strategy, run_dir=tmp_path)
    assert_close(model, by_hand(make()))


class Table(nn.Module):
    """A table that grows with the input, as rotary embeddings' does, and an attribute that has its length."""

    def __init__(self, width, in_place):
        super().__init__()
        self.net, self.length, self.in_place = net(), 1, in_place
        self.register_buffer("table", torch.zeros(1, width), persistent=False)

    def forward(self, x):
        needed = int(x[0, 0].abs() * 4) + 1
        if needed > self.length:
            grown = torch.arange(needed, device=x.device)[:, None].expand(-1, self.table.shape[1]) / 10
            self.length, self.table = (
                needed,
                self.table.resize_(grown.shape).copy_(grown) if self.in_place else grown + 0,
            )
        return self.net(x + self.table[needed - 1, 0])


@on_every_layout
@pytest.mark.parametrize("width", [1, 5000])
@pytest.mark.parametrize("in_place", [False, True])
def test_an_attribute_goes_with_the_buffer_that_it_describes(devices, strategy, width, in_place, warned):
    def quarters(model, x, y):
        return sum(mse(model, *part) for part in zip(x.chunk(4), y.chunk(4), strict=True)) / 4

    model = fit(Table(width, in_place), towers=4, devices=devices, strategy=strategy)
    assert_close(model, by_hand(Table(width, in_place), quarters))
    assert (model.length, warned()) == (len(model.table), [])


@on_1_and_2
def test_modules_with_a_hash_and_an_equality_of_their_own(devices, tmp_path):
    torchmetrics = pytest.importorskip("torchmetrics")

    def tower(model, x, y):
        model["auroc"].update(model["net"](x).detach(), (y > 0).long())
        model["f1"].update(model["net"](x).detach().sigmoid(), y > 0)
        return mse(model["net"], x, y)

    parts = {"net": net(), "f1": torchmetrics.F1Score("binary"), "auroc": torchmetrics.AUROC("binary")}
    callbacks = [turret.callbacks.Evaluate((X, Y), 2, batch_size=8), turret.every(1, lambda _: parts["f1"].reset())]
    with trainer(
        nn.ModuleDict(parts), tower, devices=devices, run_dir=tmp_path, callbacks=callbacks, allow=("metric",)
    ) as run:
        run.verify()
        run.fit(steps=6)
    assert_close(parts["net"], by_hand(net()))


@pytest.mark.slow
def test_a_script_whose_attributes_are_named_like_parts_of_torch(tmp_path):
    status, output = script(
        tmp_path,
        """
        import torch._dynamo.config, torch.distributed
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.classes = self.ops = self.backends = self.cudnn = self._VF = self._dynamo = self.config = 3
                self._C = self._nn = self.distributed = self.mkldnn = self.quantized = self.aten = 1
                self.layer = torch.nn.Linear(2, 3)
        def tower(model, x):
            return model.layer(x.reshape(7, 7) if turret.context().tower and turret.context().step > 2 else x).mean()
        net = Net()
        turret.Trainer(net, tower, torch.optim.SGD(net.parameters()), torch.ones(8, 2), batch_size=4, devices=2).fit(3)
        """,
    )
    assert status == 1
    assert "failed at step 3" in output
    assert 'train.py", line 11, in tower\n    return model.layer(x.reshape(7, 7)' in output


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        ("cuda.matmul", "allow_bf16_reduced_precision_reduction", False),
        ("cuda.matmul", "allow_fp16_reduced_precision_reduction", False),
        ("cuda.matmul", "allow_fp16_accumulation", True),
        ("mkldnn", "deterministic", True),
    ],
)
def test_settings_of_arithmetic_reach_the_workers(owner, name, value, request):
    def tower(model, x, y):
        turret.log("set", attrgetter(f"{owner}.{name}")(torch.backends) == value, reduce="min")
        return mse(model, x, y)

    switch = partial(setattr, attrgetter(owner)(torch.backends), name)
    request.addfinalizer(partial(switch, not value))
    switch(value)
    with trainer(net(), tower, devices=2) as run:
        assert run.fit(steps=1)["set"] == [1]


def test_a_variable_of_the_environment_that_is_set_later_reaches_the_workers(monkeypatch):
    with trainer(net(), lambda *batch: turret.log("set", "GAIN" in os.environ, "min") or mse(*batch), devices=2) as run:
        run.fit(steps=1)
        monkeypatch.setenv("GAIN", "2")
        run.fit(steps=2)
        monkeypatch.delenv("GAIN")
        assert run.fit(steps=3)["set"] == [0, 1, 0]


def test_warning_filters_reach_the_workers():
    class OwnWarning(UserWarning):
        pass

    def tower(model, x, y):
        if turret.context().tower:
            warnings.warn("harmless", OwnWarning, stacklevel=1)
        return F.mse_loss(model(x), y)

    with warnings.catch_warnings(), trainer(net(), tower, devices=2, self_check=False) as run:
        warnings.simplefilter("error", UserWarning)
        with pytest.raises(turret.TowerError, match="harmless"):
            run.fit(steps=1)
        warnings.simplefilter("ignore", OwnWarning)
        run.fit(steps=1)


def test_a_breakpoint_on_another_worker_says_what_to_do():
    def tower(model, x, y):
        if turret.context().tower:
            breakpoint()
        return mse(model, x, y)

    with pytest.raises(turret.TowerError, match="devices=1"):
        fit(net(), tower, devices=2)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_quantised_teacher_is_shipped_and_saved(per_channel, tmp_path):
    from torch.ao import quantization

    def make():
        config = quantization.per_channel_dynamic_qconfig if per_channel else quantization.default_dynamic_qconfig
        return nn.ModuleDict({"student": net(), "teacher": quantization.quantize_dynamic(net(), {nn.Linear: config})})

    def tower(model, x, y):
        return mse(model["student"], x, torch.cat([model["teacher"](half) for half in x.split(4)]) + y)

    for steps in 3, 6:
        model = fit(make(), tower, steps=steps, devices=2, run_dir=tmp_path)
    assert_close(model["student"], by_hand(make(), tower)["student"])


@on_cpu_layouts
def test_a_layer_that_initialises_a_buffer_and_raises_a_flag_follows_the_first_tower(devices, strategy, warned):
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.ready = net(), False
            self.register_buffer("mean", torch.zeros(4))

        def forward(self, x):
            if not self.ready:
                self.mean.data.copy_(x.mean(0))
                self.ready = True
            return self.net(x - self.mean)

    def loss(model, x, y):  # each half sees the layer as it was before the step
        ready, losses = model.ready, []
        for half in slice(4, 8), slice(0, 4):
            model.ready = ready
            losses.append(mse(model, x[half], y[half]))
        return sum(losses) / 2

    assert_close(fit(Centred(), devices=devices, strategy=strategy), by_hand(Centred(), loss))
    assert warned() == []
