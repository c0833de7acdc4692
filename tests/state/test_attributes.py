"""Every tower starts from the same model, and the first tower's writes are kept."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import turret
from tests.helpers import assert_close, on_every_layout
from tests.promise.plain import BATCHES, X, Y, by_hand, mse, net, on_1_and_2, trainer
from tests.state.scripts import assert_devices_do_not_matter, assert_resumes, refused, resumed, run


class Around(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net()


class Annealed(Around):
    """It counts its steps in a number, in a tensor and in a list."""

    def __init__(self):
        super().__init__()
        self.calls, self.total, self.counts = 0, torch.zeros(()), {"steps": []}

    def forward(self, x):
        self.calls += 1
        self.total += 1
        self.counts["steps"].append(1)
        return self.net(x) * (1 + (self.calls + self.total.item() + len(self.counts["steps"])) / 50)


class HooksOnFirstUse(Annealed):
    def __init__(self):
        super().__init__()
        self.hooked = False

    def forward(self, x):
        if not self.hooked:
            self.net[0].register_forward_hook(lambda module, inputs, output: 2 * output)
            self.hooked = True
        return super().forward(x)


class CachesATable(Around):
    def __init__(self):
        super().__init__()
        self.length, self.table = 0, None

    def forward(self, x):
        if x.shape[1] > self.length:
            self.length, self.table = x.shape[1], torch.arange(x.shape[1], device=x.device).cos()
        return self.net(x * self.table[: x.shape[1]])


class MakesAHelper(Around):
    def __init__(self):
        super().__init__()
        self.ready = 0

    def forward(self, x):
        if not self.ready:
            self.ready, self.squash = 1, lambda x: x.tanh()
        self.belief = torch.distributions.Normal(self.net(self.squash(x)), 1.0)  # a feature, and no plain data
        return self.belief.mean


MODELS = [Annealed, HooksOnFirstUse, CachesATable, MakesAHelper]


@on_every_layout
@pytest.mark.parametrize("kind", MODELS)
def test_counters_and_set_ups_give_what_they_do_on_whole_batches(kind, devices, strategy, tmp_path, warned):
    model = resumed(lambda: {"model": kind()}, tmp_path, 3, 6, towers=4, devices=devices, strategy=strategy)
    assert_close(model, by_hand(kind()))
    assert warned() == []


@pytest.mark.parametrize("stop", [1, 4])
@pytest.mark.parametrize("kind", MODELS[:3])
def test_one_tower_resumes_with_them_too(kind, stop, tmp_path):
    assert_resumes(lambda: {"model": kind()}, tmp_path, stop, 6, expected=by_hand(kind()))


class InitialisesItself(Around):
    """Its flag has nothing to do with the set-up of the module within it."""

    def __init__(self):
        super().__init__()
        self.net, self.ready = HooksOnFirstUse(), False
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        if not self.ready:
            self.mean, self.ready = x.mean(0), True
        return self.net(x - self.mean)


def test_a_flag_that_tells_of_saved_data_is_kept(tmp_path):
    assert_resumes(lambda: {"model": InitialisesItself()}, tmp_path, 4, 6, expected=by_hand(InitialisesItself()))


def test_a_worker_without_an_example_counts_along():
    data = [(X[:size], Y[:size]) for size in (8, 1, 8, 1, 1, 8)]
    assert_devices_do_not_matter(
        lambda: {"model": Annealed(), "data": data}, 6, expected=by_hand(Annealed(), data=data)
    )


def test_a_set_up_whose_flag_is_outside_the_model_reaches_every_tower():
    def script():
        done = []

        def tower(model, x, y):
            nonlocal done
            if done is False:
                model[0].register_forward_hook(lambda module, inputs, output: 2 * output)
                done = True
            return mse(model, x, y)

        done = False
        return {"tower": tower}

    assert_devices_do_not_matter(script, 6, towers=4, expected=by_hand(net(), script()["tower"]))


@pytest.mark.parametrize("flag", [1.0, torch.ones(()), True])
def test_a_flag_that_has_been_lowered_in_an_earlier_step_goes_with_its_set_up_too(flag):
    def script():
        kept = {"flag": flag, "labels": None}

        def tower(model, x, y):
            kept["labels"] = y
            if (step := int(x[0, 0])) == 3:
                kept["flag"] = None
            if step == 5 and kept["flag"] is None:
                model[0].register_forward_hook(lambda module, inputs, output: 2 * output)
                kept["flag"] = flag
            return mse(model, x, y)

        return {"tower": tower, "data": data}

    data = [(x.index_fill(1, torch.tensor(0), step), y) for step, (x, y) in enumerate(BATCHES[:6], 1)]
    assert_devices_do_not_matter(script, 6, towers=4, expected=by_hand(net(), script()["tower"], data=data))


@on_1_and_2
def test_a_dropped_update_and_an_evaluation_count_nothing(devices):
    def tower(model, x, y):
        return mse(model, x, y) * (math.nan if turret.context().step == 3 else 1)

    look = turret.every(2, lambda run: run.evaluate(BATCHES), readonly=True)
    model = run(
        lambda: {"model": Annealed(), "tower": tower}, 6, towers=2, devices=devices, nonfinite="skip", callbacks=[look]
    )
    assert_close(model, by_hand(Annealed(), data=BATCHES[:2] + BATCHES[3:]))


class Centred(Around):
    def __init__(self):
        super().__init__()
        self.centre = torch.zeros(4)

    def forward(self, x):
        self.centre = 0.5 * self.centre + 0.5 * x.mean(0)
        return self.net(x - self.centre)


def test_a_carried_attribute_resumes_with_one_tower(tmp_path):
    assert_resumes(lambda: {"model": Centred()}, tmp_path, 3, 6, expected=by_hand(Centred()))


@pytest.mark.parametrize(("devices", "towers"), [(1, 2), (2, 2), (2, 4)])
def test_with_several_it_is_refused_by_name_and_nothing_is_saved(devices, towers, tmp_path):
    options = {"devices": devices, "towers": towers, "run_dir": tmp_path}
    with refused("replay", r"`model\.centre`.*context\(\)\.state"):
        run(lambda: {"model": Centred()}, 6, **options)
    assert not list(tmp_path.glob("checkpoints/step-*"))
    run(lambda: {"model": Centred()}, 6, allow=("replay",), **options)


def warming_up(count):
    def script():
        calls, counter = 0, itertools.count(1)

        def tower(model, x, y):
            nonlocal calls
            calls += 1
            return mse(model, x, y) * min(1.0, (calls if count == "calls" else next(counter)) / 10)

        return {"tower": tower}

    return script


@pytest.mark.parametrize("count", ["calls", "counter"])
def test_a_counter_outside_the_model_resumes_on_one_worker_and_is_refused_on_two(count, tmp_path):
    script = warming_up(count)
    assert_resumes(script, tmp_path, 3, 6, expected=by_hand(net(), script()["tower"]))
    with refused("replay", f"`tower.{count}`"):
        run(script, 6, towers=2, devices=2)


@pytest.mark.parametrize("keep", ["a dict", "a list"])
def test_towers_that_gather_each_have_their_own_features_in_a_global(keep):
    def script():
        model, features, items = net(), {}, []
        model[0].register_forward_hook(
            lambda _, __, out: features.update(hidden=out.detach()) or items.append(out.detach())
        )

        def tower(model, x, y):
            items.clear()
            everyone = turret.gather(out := model(x))
            hidden = features["hidden"] if keep == "a dict" else items[0]
            return F.mse_loss(out, y) * hidden.abs().mean() + everyone.square().mean()

        return {"model": model, "tower": tower}

    assert_devices_do_not_matter(script)


def test_what_a_tower_collects_outside_the_model_is_neither_lost_nor_doubled():
    seen = []

    def tower(model, x, y):
        seen.extend(y.tolist())
        model.features = model[0](x)
        return mse(model, x, y)

    run(lambda: {"tower": tower}, 6, towers=2)
    assert seen == Y.tolist()


class AverageMeter:
    count = 0

    def update(self, *values):
        self.count += len(values[0])

    def reset(self):
        self.count = 0


@pytest.mark.parametrize("call", ["fit", "evaluate"])
@pytest.mark.parametrize("home", ["model", "closure"])
def test_a_metric_object_counts_every_example_or_is_refused(call, home):
    def count(**options):
        model, outside = nn.ModuleDict({"net": net()}), AverageMeter()
        model["deviation"] = pytest.importorskip("torchmetrics").MeanAbsoluteError()

        def tower(model, x, y):
            (model["deviation"] if home == "model" else outside).update(model["net"](x).detach(), y)
            return mse(model["net"], x, y)

        with trainer(model, tower, **options) as each:
            each.fit(6) if call == "fit" else each.evaluate(BATCHES)
        return outside.count + model["deviation"].total

    assert count(devices=1) == 48
    with refused("metric", "`model.deviation`" if home == "model" else "`outside`"):
        count(devices=2)
    assert count(devices=2, allow=("metric",)) == 24


@pytest.mark.parametrize("strategy", ["auto", "replicated", "async"])
@pytest.mark.parametrize("step", [1, 5])
def test_a_write_to_a_parameter_through_data_is_refused_on_several_workers(strategy, step):
    def tower(model, x, y):
        if turret.context().step >= step and turret.context().tower == 1:
            model[0].bias.data[:2].clamp_(-9, 9)
        return mse(model, x, y) + 0 * model[2].bias.data.sum()

    options = {"towers": 2, "strategy": strategy, "exact": False}
    with refused("parameter", r"wrote to `0\.bias` through `\.data`"):
        run(lambda: {"tower": tower}, 6, devices=2, **options)
    assert "data" not in vars(nn.Parameter)
    if strategy != "async":
        assert_devices_do_not_matter(
            lambda: {"tower": tower}, 6, towers=2, strategy=strategy, allow=("parameter",), expected=by_hand(net())
        )


def test_an_early_write_through_numpy_is_refused_too():
    def tower(model, x, y):
        model[0].bias.detach().numpy()[:] = x.mean().item()
        return mse(model, x, y)

    with refused("parameter", r"wrote to `0\.bias`"):
        run(lambda: {"tower": tower}, 6, towers=2, devices=2)
