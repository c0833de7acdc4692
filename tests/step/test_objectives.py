"""Several objectives over one model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import turret
from tests import oracle
from tests.helpers import assert_close, assert_identical, classify, examples, mlp, on_every_layout, sgd, trainer


def gan():
    torch.manual_seed(0)
    critic = nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1, bias=False))
    return nn.ModuleDict({"generator": nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 6)), "critic": critic})


def critic_loss(model, real):
    fake = model["generator"](torch.randn(len(real), 2, device=real.device))
    gap = -model["critic"](real).square().mean() + model["critic"](fake).square().mean()
    between = torch.lerp(real, fake.float(), torch.rand(len(real), 1, device=real.device))
    (slope,) = torch.autograd.grad(model["critic"](between).sum(), between, create_graph=True)
    turret.log("gap", gap)
    return gap + (slope.norm(dim=1) - 1).square().mean()


def generator_loss(model, real):
    return -model["critic"](model["generator"](torch.randn(len(real), 2, device=real.device))).square().mean()


def under_autocast(tower):
    def run(model, *batch):
        with torch.autocast(batch[0].device.type, torch.float16):
            return tower(model, *batch)

    return run


@on_every_layout
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_gan_matches_the_hand_written_loop(devices, strategy, precision):
    data, model, twin = examples(96)[:1], gan(), gan()
    ours, theirs = ({name: torch.optim.SGD(m[name].parameters(), 0.01, 0.5) for name in m} for m in (model, twin))
    critic = turret.Objective(critic_loss, ours["critic"], name="critic", repeat=5)
    layout = {"batch_size": 48, "towers": 3, "devices": devices, "strategy": strategy, "precision": precision}
    with trainer(model, generator_loss, ours["generator"], data, secondary=[critic], **layout) as run:
        history = run.fit(steps=3)

    wrap = under_autocast if precision else lambda tower: tower
    for_critic, for_generator, means = oracle.batches(data, 48, label="critic"), oracle.batches(data, 48), []
    for step in (1, 2, 3):
        when = {"towers": 3, "step": step}
        losses = [
            oracle.update(twin, wrap(critic_loss), theirs["critic"], next(for_critic), name="critic", repeat=n, **when)
            for n in range(5)
        ]
        means.append(sum(losses) / 5)
        oracle.update(twin, wrap(generator_loss), theirs["generator"], next(for_generator), **when)
    assert_close(model, twin, 2e-3 if precision else 2e-5)
    assert history["critic/loss"] == pytest.approx(means, rel=1e-2 if precision else 1e-4)
    assert {"critic/gap", "critic/lr"} < set(history)


@on_every_layout
def test_an_objective_has_its_own_data_period_schedule_and_transforms(devices, strategy):
    def main(model, x, y):
        return F.cross_entropy(model(x), y)

    def extra(model, x):
        return model(x).square().mean()

    model = nn.Linear(6, 3)
    twin, other = copy.deepcopy(model), (torch.randn(30, 6),)
    ours, theirs = ([torch.optim.SGD(m.parameters(), 0.1), torch.optim.Adam([m.weight], 0.1)] for m in (model, twin))
    decay = [turret.exponential_decay(each[1], 0.5, 1) for each in (ours, theirs)]
    clip = {"grad_transforms": [turret.clip_value(0.1)]}
    second = turret.Objective(extra, ours[1], other, name="b", batch_size=9, every=2, scheduler=decay[0], **clip)
    with trainer(model, main, ours[0], secondary=[second], towers=3, devices=devices, strategy=strategy) as run:
        history = run.fit(steps=6)
    own, primary = oracle.batches(other, 9, label="b"), oracle.batches(examples(), 32)
    for step in range(1, 7):
        if step % 2 == 0:
            oracle.update(twin, extra, theirs[1], next(own), towers=3, step=step, name="b", **clip)
            decay[1].step()
        oracle.update(twin, main, theirs[0], next(primary), towers=3, step=step)
    assert_close(model, twin)
    assert (history.steps("b/lr"), history["b/lr"]) == ([2, 4, 6], [0.1, 0.05, 0.025])


def test_no_gradient_is_computed_outside_the_optimizer():
    model, seen = gan(), []
    for name, parameter in model.named_parameters():
        parameter.register_hook(lambda _, name=name: seen.append(name.split(".")[0]))
    trainer(model, generator_loss, torch.optim.SGD(model["generator"].parameters()), examples()[:1], batch_size=8).fit(
        1
    )
    assert set(seen) == {"generator"}
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_two_secondary_objectives_on_one_generator_resume_where_they_were(tmp_path):
    def fit(steps, run_dir):
        model, batches = mlp(), (examples(count) for count in range(5, 50))
        others = [turret.Objective(classify, sgd(model[at]), batches, name=f"on {at}") for at in (0, 2)]
        trainer(model, data=[examples(8)], secondary=others, exact=True, run_dir=run_dir).fit(steps)
        return model

    fit(3, tmp_path)
    assert_identical(fit(6, tmp_path), fit(6, None))


@pytest.mark.parametrize("make", [iter, list, lambda batches: torch.utils.data.DataLoader(batches, batch_size=None)])
def test_objectives_with_a_stream_each_read_their_own(make):
    def tower(model, x):
        turret.log("seen", x.mean())
        return model(x).mean()

    def stream(first):
        return make([torch.full((2, 1), float(first + at)) for at in range(3)])

    model = nn.Linear(1, 1)
    secondary = [
        turret.Objective(tower, torch.optim.SGD(model.parameters()), stream(first), name=name)
        for name, first in (("a", 10), ("b", 20))
    ]
    optimizer = torch.optim.SGD(model.parameters())
    history = turret.Trainer(model, tower, optimizer, stream(0), secondary=secondary, devices=1).fit(steps=3)
    assert (history["seen"], history["a/seen"], history["b/seen"]) == ([0, 1, 2], [10, 11, 12], [20, 21, 22])
