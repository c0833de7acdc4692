"""The update equals the plain PyTorch loop that defines it, on every number of workers and every strategy."""

import copy
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import turret
from tests import oracle
from tests.helpers import adamw, assert_close, classify, examples, mlp, noisy_mlp, on_every_layout, sgd, trainer

pytestmark = on_every_layout


@pytest.fixture
def matches(devices, strategy):
    """Train with Turret and with the oracle, compare, and return Turret's model and history."""

    def check(build, tower=classify, optimize=sgd, data=None, *, batch_size=32, towers=4, steps=6, **options):
        data = examples() if data is None else data
        torch.manual_seed(0)
        model = build()
        torch.manual_seed(0)
        twin = build()
        schedule, tolerance = options.pop("schedule", lambda optimizer: None), options.pop("tolerance", 2e-5)
        optimizer, plain = optimize(model), optimize(twin)
        sizes = {"batch_size": batch_size, "towers": towers, **options}
        layout = {"devices": devices, "strategy": strategy, "scheduler": schedule(optimizer)}
        with trainer(model, tower, optimizer, data, **layout, **sizes) as run:
            history = run.fit(steps=steps)
        losses = oracle.train(twin, tower, plain, data, steps=steps, scheduler=schedule(plain), **sizes)
        assert_close(model, twin, tolerance)
        assert_close(optimizer, plain, tolerance)
        assert history["loss"] == pytest.approx(losses, rel=10 * tolerance, nan_ok=True)
        assert all(parameter.grad is None for parameter in model.parameters())
        return model, history

    return check


def test_each_tower_has_its_own_noise_and_the_first_writes_the_statistics(matches):
    def tower(model, x, y):
        draws = torch.rand(()).item(), np.random.rand(), random.random()
        turret.log("low", sum(draws), reduce="min")
        turret.log("high", sum(draws), reduce="max")
        return F.cross_entropy(model(x + 0.1 * torch.randn_like(x) + 0.1 * sum(draws)), y)

    _, history = matches(noisy_mlp, tower, adamw, examples(104))
    assert len({*history["low"], *history["high"]}) == 12


def test_token_weighted_loss_gives_the_whole_batchs_gradient(devices, strategy):
    tokens = torch.randint(9, (3, 100))
    labels = torch.full((3, 100), -100)
    labels[0, :10], labels[1] = tokens[0, 1:11], tokens[1].roll(1)

    def tower(model, tokens, labels):
        loss = F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())
        return turret.Loss(loss, weight=turret.count_tokens(labels))

    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    twin = copy.deepcopy(model)
    with trainer(model, tower, data=[(tokens, labels)], towers=3, devices=devices, strategy=strategy) as run:
        history = run.fit(steps=1)
    whole = tower(twin, tokens, labels)
    whole.backward()
    sgd(twin).step()
    assert_close(model, twin)
    assert history["loss"] == pytest.approx([whole.value.item()])


def test_short_last_batch_is_weighted_by_its_size(matches):
    matches(mlp, batch_size=25, steps=7)


def test_one_tower_is_a_plain_loop(matches):
    matches(noisy_mlp, towers=1)


def test_weights_of_zero_skip_the_step(matches):
    def tower(model, x, y):
        return turret.Loss(F.cross_entropy(model(x), y), weight=(x[:, 0] > 1.2).sum())

    _, history = matches(
        lambda: noisy_mlp().double(), tower, adamw, examples(104, torch.float64), batch_size=8, steps=10
    )
    assert 0 < len(history["skipped"]) < 10
    assert history.steps("skipped") == [at + 1 for at, loss in enumerate(history["loss"]) if math.isnan(loss)]


def test_unreached_parameters_do_not_move(matches, warned):
    def build():
        return nn.ModuleDict({name: nn.Linear(6, 3) for name in ("always", "rarely", "at times", "never")})

    def tower(model, x, y):
        logits = model["always"](x)
        logits = logits + model["rarely"](x) if x[0, 0] > 1 else logits
        return F.cross_entropy(logits + model["at times"](x) if y[0] == 0 else logits, y)

    model, _ = matches(build, tower, adamw, steps=10)
    torch.manual_seed(0)
    assert torch.equal(model["never"].weight.cpu(), build()["never"].weight)
    assert [("never.weight" in text, "rarely" in text) for text in warned()] == [(True, False)]


def test_a_tower_whose_loss_reaches_nothing_still_counts(matches):
    matches(mlp, lambda model, x, y: F.cross_entropy(model(x), y) if y[0] else torch.ones(()))


def ids():
    generator = torch.Generator().manual_seed(0)
    return torch.randint(12, (60, 5), generator=generator), torch.randn(60, 4, generator=generator)


def bag_loss(model, tokens, target):
    return F.mse_loss(model(tokens).sum(1), target)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad])
def test_sparse_gradients_are_summed_and_stay_sparse(matches, optimizer):
    def still_sparse(gradients):
        assert gradients["weight"].is_sparse

    def build():
        return nn.Embedding(20, 4, sparse=True)

    matches(build, bag_loss, lambda m: optimizer(list(m.parameters()), lr=0.05), ids(), grad_transforms=[still_sparse])


@pytest.mark.parametrize("declared", [True, False])
def test_sparse_on_one_tower_and_dense_on_another_is_dense(matches, declared):
    def tower(model, tokens, target):
        return F.mse_loss(F.embedding(tokens, model.weight, sparse=bool(tokens[0, 0] % 4)).sum(1), target)

    matches(lambda: nn.Embedding(20, 4, sparse=declared), tower, lambda m: torch.optim.SGD(m.parameters(), 0.1), ids())


def test_tied_weights_stay_tied(matches):
    def build():
        model = nn.Sequential(nn.Embedding(12, 4), nn.Linear(4, 12, bias=False))
        model[1].weight = model[0].weight
        return model

    model, _ = matches(build, lambda model, tokens, _: F.cross_entropy(model(tokens[:, 0]), tokens[:, 1]), data=ids())
    assert model[1].weight is model[0].weight


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("outside", [(), ("first",)])
def test_a_block_used_twice_under_checkpointing_counts_once_per_use(matches, reentrant, outside):
    def build():  # large enough for several buckets
        return nn.ModuleDict({"first": nn.Linear(6, 1100), "block": nn.Linear(1100, 1100), "last": nn.Linear(1100, 3)})

    def tower(model, x, y):
        hidden = model["first"](x)
        for _ in range(1 + int(y[0])):  # more uses than before make a bucket that has started stale
            hidden = checkpoint(model["block"], hidden.tanh(), use_reentrant=reentrant)
        return F.cross_entropy(model["last"](hidden), y)

    def optimize(model):
        return torch.optim.SGD([p for n, p in model.named_parameters() if not n.startswith(outside)], lr=0.01)

    matches(build, tower, optimize, towers=3, steps=5)


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 3, dtype=torch.complex64))
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return (x.to(self.weight.dtype) @ self.weight).abs() * self.scale


def channels_last():
    layers = nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 40, 2), nn.Conv2d(40, 40, 3, padding=1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(80, 3)).to(memory_format=torch.channels_last)


UNUSUAL = {
    "spectral norm": lambda: nn.Sequential(parametrizations.spectral_norm(nn.Linear(6, 3))),
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(6, 3)),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(6, 3)),
    "channels last": channels_last,
    "complex": Complex,
}


@pytest.mark.parametrize("kind", UNUSUAL)
def test_unusual_parameters_train(matches, kind):
    matches(UNUSUAL[kind], optimize=adamw, tolerance=1e-4)


def test_float64_trains_in_float64(matches):
    matches(lambda: mlp().double(), optimize=adamw, data=examples(dtype=torch.float64), tolerance=1e-12)


def test_mixed_dtypes_train(matches):
    def tower(model, x, y):
        return F.cross_entropy(model[1](model[0](x).double()), y)

    matches(lambda: nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 3).double()), tower, adamw)


def test_lazy_layers_are_initialised_once_for_all_workers(devices, strategy):
    model = nn.Sequential(nn.LazyLinear(8, bias=False), nn.LazyBatchNorm1d(), nn.LazyLinear(3))
    twins = []
    remember = turret.on("train_start", lambda run: twins.append(copy.deepcopy(run.model)))
    with trainer(model, data=examples(96), batch_size=32, towers=3, devices=devices, strategy=strategy) as run:
        run.add_callback(remember)
        run.fit(steps=4)
    oracle.train(twins[0], classify, sgd(twins[0]), examples(96), batch_size=32, towers=3, steps=4)
    assert_close(model, twins[0])


class Centre(nn.Module):
    """Replaces its buffers instead of writing them: one keeps its shape, one grows."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 3)
        self.register_buffer("mean", torch.zeros(6))
        self.register_buffer("trail", torch.zeros(1))
        self.register_buffer("table", torch.ones(5000))

    def forward(self, x):
        result = self.linear(x - self.mean) + self.trail.mean() * x[:, :3]
        self.mean = 0.5 * self.mean + 0.5 * x.mean(0)
        self.trail = torch.cat([self.trail, x[0, :1]])
        return result


def test_buffers_that_are_replaced_follow_the_first_tower(matches):
    matches(Centre)


def test_schedule_advances_once_per_step(matches):
    def schedule(optimizer):
        lr = torch.optim.lr_scheduler
        parts = [lr.LinearLR(optimizer, 0.1, total_iters=3), lr.CosineAnnealingLR(optimizer, 5)]
        return lr.SequentialLR(optimizer, parts, [3])

    _, history = matches(mlp, schedule=schedule, steps=8)
    assert history["lr"][:5] == pytest.approx([0.01, 0.04, 0.07, 0.1, 0.05 * (1 + math.cos(math.pi / 5))])


def test_a_schedule_of_betas_reaches_every_worker(matches):
    matches(mlp, optimize=adamw, schedule=lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.05, total_steps=8))


class Sign(torch.optim.Optimizer):
    """A user's optimizer: it keeps the last gradient without a copy, and rebinds `.data`."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                p.data = p.data - group["lr"] * (p.grad + self.state[p].get("last", 0))
                self.state[p]["last"] = p.grad


def two_groups(model):
    first, *rest = model.parameters()
    return torch.optim.AdamW([{"params": [first], "lr": 0.03, "amsgrad": True}, {"params": rest}], lr=0.01)


def clipping(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    optimizer.register_step_post_hook(lambda *_: [p.data.clamp_(-0.2, 0.2) for p in model.parameters()] and None)
    return optimizer


OPTIMIZERS = {
    "nesterov": lambda m: torch.optim.SGD(m.parameters(), 0.1, 0.9, weight_decay=0.01, nesterov=True),
    "dampened": lambda m: torch.optim.SGD(m.parameters(), 0.1, 0.9, dampening=0.5),
    "adam": lambda m: torch.optim.Adam(m.parameters(), 0.01, weight_decay=0.1, maximize=True),
    "groups": two_groups,
    "tensor rate": lambda m: torch.optim.Adam(m.parameters(), torch.tensor(0.01)),
    "rmsprop": lambda m: torch.optim.RMSprop(m.parameters(), momentum=0.5, eps=1e-3),
    "own": lambda m: Sign(m.parameters()),
    "hooked": clipping,
    "part of the model": lambda m: torch.optim.SGD(m[2].parameters(), 0.1),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_any_optimizer_works(matches, kind):
    matches(mlp, optimize=OPTIMIZERS[kind])


def test_a_large_parameter_is_stepped_in_pieces(matches):
    matches(lambda: nn.Sequential(nn.Linear(6, 901), nn.Linear(901, 703), nn.Linear(703, 3)), steps=2, tolerance=1e-4)


def test_transforms_see_whole_gradients_before_and_after_averaging(matches):
    def centre(gradients):
        return {name: g - g.mean() for name, g in gradients.items() if name != "2.bias"}

    def noise(gradients):
        gradients["0.bias"] += 0.01 * torch.randn_like(gradients["0.bias"])

    transforms = {"tower_grad_transforms": [noise, turret.clip_value(0.05)], "grad_transforms": [centre]}
    matches(mlp, **transforms)
    matches(mlp, grad_transforms=[turret.scale_gradients({"0.*": 3}), turret.clip_norm(0.2)])


def poisoned(kind):
    def tower(model, x, y):
        loss, here = F.cross_entropy(model(x), y), turret.context()
        if (here.step, here.tower) != (3, 2):
            return loss
        return loss * math.nan if kind == "loss" else loss + (0 * model[4].bias).abs().sqrt().sum()

    return tower


@pytest.mark.parametrize("kind", ["loss", "gradient"])
def test_nan_is_named_and_leaves_the_last_good_update(devices, strategy, kind):
    model, twin, data = noisy_mlp(), noisy_mlp(), examples(128)
    optimizer, plain = adamw(model), adamw(twin)
    layout = {"batch_size": 32, "towers": 4, "devices": devices, "strategy": strategy}
    with (
        trainer(model, poisoned(kind), optimizer, data, **layout) as run,
        pytest.raises(turret.NonFiniteError) as caught,
    ):
        run.fit(steps=5)
    assert (caught.value.step, caught.value.tower, run.step) == (3, 2, 2)
    assert caught.value.parameter == {"loss": "0.weight", "gradient": "4.bias"}[kind]
    oracle.train(twin, classify, plain, data, batch_size=32, towers=4, steps=2)
    assert_close(model, twin)
    assert_close(optimizer, plain)


@pytest.mark.parametrize("kind", ["loss", "gradient", "transform"])
def test_nan_is_skipped_on_all_workers(devices, strategy, kind):
    model, twin, data = noisy_mlp(), noisy_mlp(), examples(128)
    optimizer, plain = adamw(model), adamw(twin)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (optimizer, plain)]
    calls = []

    def third_call_fails(gradients):
        calls.append(None)
        gradients["4.bias"] /= len(calls) != 3

    faults = {"grad_transforms": [third_call_fails]} if kind == "transform" else {"tower": poisoned(kind)}
    layout = {"batch_size": 32, "towers": 4, "devices": devices, "strategy": strategy, **faults}
    with trainer(model, optimizer=optimizer, data=data, nonfinite="skip", scheduler=schedulers[0], **layout) as run:
        history = run.fit(steps=5)
    for step, batch in zip(range(1, 6), oracle.batches(data, 32), strict=False):
        if step != 3:
            oracle.update(twin, classify, plain, batch, towers=4, step=step)
        schedulers[1].step()
    assert_close(model, twin)
    assert (history.steps("skipped"), run.step) == ([3], 5)


def test_a_second_fit_goes_on_from_the_first_and_from_changes_between(devices, strategy):
    model, twin = noisy_mlp(), noisy_mlp()
    with trainer(model, data=examples(104), batch_size=32, towers=4, devices=devices, strategy=strategy) as run:
        run.fit(steps=3)
        model[0].weight.data *= 0.5
        run.fit(steps=7)

    def halve(step):
        twin[0].weight.data *= 0.5 if step == 3 else 1

    oracle.train(twin, classify, sgd(twin), examples(104), batch_size=32, towers=4, steps=7, after=halve)
    assert_close(model, twin)


def test_an_error_of_the_scheduler_stops_every_worker_and_keeps_the_optimizer_whole(devices, strategy):
    model, twin = mlp(), mlp()
    optimizer, plain = adamw(model), adamw(twin)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: (3 - n) / (3 - n))
    with trainer(model, optimizer=optimizer, scheduler=scheduler, towers=3, devices=devices, strategy=strategy) as run:
        with pytest.raises(ZeroDivisionError):
            run.fit(steps=9)
        assert run.step == 3
    oracle.train(twin, classify, plain, examples(), batch_size=32, towers=3, steps=3)
    assert_close(optimizer, plain)


def test_a_tower_that_clears_gradients_does_not_erase_the_earlier_towers(matches):
    def adversarial(model, x, y):
        F.cross_entropy(model(x.requires_grad_()), y).backward()
        model.zero_grad()
        return F.cross_entropy(model(x.detach() + 0.1 * x.grad.sign()), y)

    matches(mlp, adversarial)


def test_step_hooks_see_the_whole_update_and_their_changes_reach_every_worker(matches):
    def build():
        model = nn.ModuleDict({"student": mlp(), "teacher": mlp().requires_grad_(False)})
        model.temperature = 2.0
        model.register_buffer("shift", torch.zeros(3))
        return model

    def tower(model, x, y):
        logits = model["student"](x) / model.temperature + model.shift
        return F.cross_entropy(logits, y) + F.mse_loss(logits, model["teacher"](x))

    def optimize(model):
        def after(*_):
            model.temperature *= 0.8
            model.shift += model["student"][2].bias.detach()
            for teacher, student in zip(model["teacher"].parameters(), model["student"].parameters(), strict=True):
                teacher.lerp_(student.detach(), 0.5)

        optimizer = sgd(model["student"])
        optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(model.parameters(), 0.1).item() and None)
        optimizer.register_step_post_hook(after)
        return optimizer

    matches(build, tower, optimize)


class Merging(nn.Linear):
    """Folds an adapter into its weight for evaluation, as LoRA layers do."""

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -0.25 if mode else 0.25
            self.bias.data = self.bias.data * (0.5 if mode else 2)
        return super().train(mode)


def test_a_module_that_writes_weights_when_its_mode_changes_does_so_once(devices, strategy):
    def tower(model, x, y):
        return model(x).square().mean()

    model = Merging(6, 3)
    twin, expected = copy.deepcopy(model), []
    evaluate = turret.callbacks.Evaluate(examples(20), every=1)
    with trainer(model, tower, towers=3, devices=devices, strategy=strategy, callbacks=[evaluate]) as run:
        history = run.fit(steps=3)

    def measure(_):
        expected.append(tower(twin.eval(), *examples(20)).item())
        twin.train()

    oracle.train(twin, tower, sgd(twin), examples(), batch_size=32, towers=3, steps=3, after=measure)
    assert history["val/loss"] == pytest.approx(expected, rel=1e-5)
    assert_close(model, twin)
