"""Towers that gather give what one process gives on the whole batch."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import turret
from tests import oracle
from tests.helpers import assert_close, classify, examples, mlp, noisy_mlp, on_1_2_3, on_every_layout, sgd, trainer
from turret.tower.gathering import Gatherer


def assert_like_whole_batch(build, tower, whole=None, convert=lambda model: model, data=None, **options):
    model, twin, data = convert(build()), build(), data or examples(35)  # the last batch leaves a tower empty
    with trainer(model, tower, data=data, batch_size=16, towers=5, **options) as run:
        history = run.fit(steps=4)
    losses = oracle.train(twin, whole or tower, sgd(twin), data, batch_size=16, towers=1, steps=4)
    assert_close(model, twin, 1e-4)
    assert history["loss"] == pytest.approx(losses, rel=1e-4)


def contrastive(model, x, y):
    queries, keys = model(x), turret.gather(model(x.flip(1)))
    return F.cross_entropy(queries @ keys.T, torch.arange(len(x), device=x.device) + turret.context().offset)


@on_every_layout
def test_contrastive_loss_has_the_one_process_gradient(devices, strategy):
    assert_like_whole_batch(mlp, contrastive, devices=devices, strategy=strategy)


def normed():
    torch.manual_seed(0)
    first = nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 4, 2, bias=False), nn.BatchNorm1d(4, momentum=None), nn.Tanh()
    return nn.Sequential(*first, nn.Flatten(), nn.Linear(8, 5, bias=False), nn.BatchNorm1d(5), nn.Linear(5, 3))


@on_every_layout
def test_sync_batch_norm_uses_the_whole_batchs_statistics(devices, strategy):
    assert_like_whole_batch(normed, classify, convert=turret.sync_batch_norm, devices=devices, strategy=strategy)


@on_1_2_3
def test_gradient_penalty_differentiates_sync_batch_norm_twice(devices):
    def tower(model, x, y):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sin().sum(), x, create_graph=True)
        return 0.1 * slope.square().sum(1).mean() + classify(model, x, y)

    def build():
        return normed().double()

    data = examples(35, torch.float64)
    assert_like_whole_batch(build, tower, convert=turret.sync_batch_norm, data=data, devices=devices)


@on_1_2_3
@pytest.mark.parametrize("reentrant", [True, False])
def test_gather_works_inside_activation_checkpointing(devices, reentrant):
    def centred(hidden):
        return (hidden - turret.gather(hidden).mean(0)).tanh()

    def tower(model, x, y):
        return F.cross_entropy(model[2](checkpoint(centred, centred(model[0](x)), use_reentrant=reentrant)), y)

    assert_like_whole_batch(mlp, tower, devices=devices)


@on_1_2_3
def test_a_tower_of_weight_zero_still_passes_gradient_on(devices):
    def tower(model, x, y):
        mine, chosen = model(x), x[:, 0] > 0
        turret.gather(mine.exp())  # a result that nobody uses
        scores = (mine @ turret.gather(mine).T).logsumexp(1) + turret.gather(y).float().mean()
        return turret.Loss(scores[chosen].mean(), weight=chosen.sum())

    assert_like_whole_batch(mlp, tower, data=examples(40), devices=devices)


@on_1_2_3
def test_interleaved_towers_keep_their_own_seeds_and_buffers(devices):
    def tower(model, x, y):
        x = x + torch.randn_like(x)
        turret.gather(x)
        loss = classify(model, x, y)
        turret.gather(model[0].weight)
        return loss * (1 + torch.rand(()))

    model, twin = noisy_mlp(), noisy_mlp()
    with trainer(model, tower, data=examples(96), batch_size=32, towers=4, devices=devices) as run:
        run.fit(steps=3)
    oracle.train(twin, tower, sgd(twin), examples(96), batch_size=32, towers=4, steps=3)
    assert_close(model, twin)


@on_1_2_3
def test_evaluation_gathers_too(devices):
    with trainer(tower=contrastive, towers=4, devices=devices) as run:
        assert run.evaluate(examples(3))["loss"] == pytest.approx(contrastive(mlp(), *examples(3)).item())


@on_every_layout
@pytest.mark.parametrize("odd_one", [0, 1, 3])
@pytest.mark.parametrize("fault", ["skips", "adds", "raises"])
def test_a_tower_that_does_not_meet_the_others_is_an_error_not_a_hang(devices, strategy, odd_one, fault):
    def tower(model, x, y):
        odd, logits = turret.context().tower == odd_one and not turret.context().settings, model(x)
        for call in range({"skips": 0, "adds": 3, "raises": 2}[fault] if odd else 2):
            if odd and fault == "raises" and call:
                raise ValueError("halfway")
            logits = logits + turret.gather(logits).mean()
        return F.cross_entropy(logits, y)

    with trainer(tower=tower, towers=4, devices=devices, strategy=strategy) as run:
        with pytest.raises(turret.TowerError, match="halfway" if fault == "raises" else "same calls of turret.gather"):
            run.fit(steps=1)
        run.settings["mended"] = True
        assert run.fit(steps=1).steps("loss") == [1]


def test_tensors_of_different_shapes_are_refused():
    with pytest.raises(turret.TowerError, match="Pad them"):
        trainer(tower=lambda m, x, y: turret.gather(m(x)[:, turret.context().tower :]).sum(), towers=2).fit(1)


def test_tower_transforms_refuse_gather():
    with pytest.raises(turret.TowerError, match="cannot be used with tower_grad_transforms"):
        trainer(tower=contrastive, tower_grad_transforms=[turret.clip_value(1)]).fit(1)


@on_1_2_3
def test_interleaved_towers_keep_what_they_leave_on_modules(devices):
    def build():
        model = mlp()
        model.features = {}
        model[1].register_forward_hook(lambda _, __, output: model.features.update(hidden=output))
        return model

    def tower(model, x, y):
        model.logits = model(x)
        centre = turret.gather(model.logits).mean(0)
        return F.cross_entropy(model.logits - centre, y) + (model.features["hidden"][:, :6] * x).mean()

    assert_like_whole_batch(build, tower, devices=devices)


def test_no_step_leaves_its_graph_behind():
    def count(_):
        gc.collect()
        counts.append(sum(type(each) is Gatherer for each in gc.get_objects()))

    counts, model = [], turret.sync_batch_norm(nn.Sequential(noisy_mlp(), nn.BatchNorm1d(3)))
    trainer(model, towers=3, callbacks=[turret.at([3, 7], count)]).fit(steps=7)
    assert counts[0] == counts[1]
