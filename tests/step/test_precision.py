"""Autocast, the loss scale, and compilation."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

import turret
from tests import oracle
from tests.helpers import assert_close, classify, examples, mlp, on_1_2_3, sgd, trainer


@on_1_2_3
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_precision_is_autocast(devices, precision, dtype):
    def tower(model, x, y):
        assert model(x).dtype == dtype
        return classify(model, x, y)

    def by_hand(model, x, y):
        with torch.autocast(x.device.type, dtype):
            return tower(model, x, y)

    model, twin = mlp(), mlp()
    with trainer(model, tower, towers=3, devices=devices, precision=precision) as run:
        run.fit(steps=4)
        run.evaluate(examples(5))
    oracle.train(twin, by_hand, sgd(twin), examples(), batch_size=32, towers=3, steps=4)
    assert_close(model, twin, 3e-3)


@on_1_2_3
@pytest.mark.parametrize(("factor", "weight"), [(1e-7, 1), (300, 1), (1, 1e6), (1, 1e-9)])
def test_fp16_neither_underflows_nor_loses_an_update_to_overflow(devices, factor, weight):
    def tower(model, x, y):
        x /= 2  # a second try must not see this
        return turret.Loss(factor * F.cross_entropy(model(x), y), weight * len(x))

    model, twin = mlp(), mlp()
    optimizer, plain = (torch.optim.SGD(each.parameters(), 0.5 / factor) for each in (model, twin))
    with trainer(model, tower, optimizer, towers=3, devices=devices, precision="fp16") as run:
        assert "skipped" not in run.fit(steps=3)
    oracle.train(twin, tower, plain, examples(), batch_size=32, towers=3, steps=3)
    assert_close(model, twin, 3e-3)


def test_fp16_still_reports_a_gradient_that_no_scale_makes_finite():
    def tower(model, x, y):
        return classify(model, x, y) + (0 * model[2].bias).abs().sqrt().sum()

    with pytest.raises(turret.NonFiniteError, match=r"2\.bias"):
        trainer(tower=tower, precision="fp16").fit(steps=1)


def test_float16_weights_survive_large_token_counts():
    def tower(model, x, y):
        return turret.Loss(F.cross_entropy(model(x.to(model[0].weight.dtype)).float(), y), 1e7)

    model, twin = mlp().half(), mlp()
    trainer(model, tower, towers=2).fit(steps=2)
    oracle.train(twin, tower, sgd(twin), examples(), batch_size=32, towers=2, steps=2)
    assert_close(model.float(), twin, 3e-3)


@pytest.mark.slow
def test_a_compiled_tower_is_not_compiled_again_for_each_step_or_tower():
    def tower(model, x, y):
        here = turret.context()
        turret.log("when", x.new_ones(()) * (here.step * 10 + here.tower), reduce="max")
        return classify(model, x, y)

    model, twin, graphs, shapes = mlp(), mlp(), [], []
    count = turret.at([3, 12], lambda run: graphs.append(counters["stats"]["unique_graphs"]), readonly=True)
    look = turret.at([2, 9], lambda run: shapes.append([t.shape for t in run.exposed["logits"]]), wants=["logits"])
    counters.clear()
    with trainer(
        model, tower, data=examples(96), batch_size=32, towers=4, compile=True, callbacks=[count, look]
    ) as run:
        history = run.fit(steps=12)
    assert 0 < graphs[0] == graphs[1] <= 2
    assert not counters["graph_break"]
    assert history["when"] == [10 * step + 3 for step in range(1, 13)]
    assert shapes == [[(8, 3)] * 4] * 2
    oracle.train(twin, classify, sgd(twin), examples(96), batch_size=32, towers=4, steps=12)
    assert_close(model, twin)


@pytest.mark.own_workers
@pytest.mark.slow
def test_compiled_towers_gather_across_workers():
    def tower(model, x, y):
        return (turret.gather(model(x)).mean(0) - 1).square().sum()

    model, twin = mlp(), mlp()
    with trainer(model, tower, data=examples(96), batch_size=32, towers=4, devices=2, compile=True) as run:
        run.fit(steps=3)
    oracle.train(twin, tower, sgd(twin), examples(96), batch_size=32, towers=1, steps=3)
    assert_close(model, twin)


@pytest.mark.cuda
def test_a_float16_loss_can_take_the_first_loss_scale(monkeypatch):
    """A real GPU refuses to fill float16 with that scale, where the stand-in makes it infinite."""

    def spy(loss, seed):
        seeds.append(seed.item())
        backward(loss, seed)

    seeds, backward = [], turret.torch_internals.backward
    monkeypatch.setattr(turret.torch_internals, "backward", spy)
    run = trainer(tower=lambda model, x, y: model(x).mean(), precision="fp16")
    before = run.model[2].bias.detach().clone()
    run.fit(1)
    torch.testing.assert_close(run.model[2].bias.detach().cpu(), before - 0.1 / 3, atol=1e-4, rtol=0)
    assert seeds[0] == 65536
