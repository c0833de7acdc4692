"""What gradient transforms log."""

import weakref

import pytest
import torch

import turret
from tests import oracle
from tests.helpers import classify, examples, mlp, on_every_layout, sgd, trainer


def norm_of(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients.values()]).norm()


def plain_norms(where):
    norms, model = [], mlp()
    transforms = {where: [lambda gradients: norms.append(norm_of(gradients).item()), turret.clip_norm(0.2)]}
    oracle.train(model, classify, sgd(model), examples(), batch_size=32, towers=3, steps=5, **transforms)
    return norms


@on_every_layout
@pytest.mark.parametrize("exact", [False, True])
def test_clip_norm_logs_the_norm_from_before(devices, strategy, exact):
    run = trainer(devices=devices, strategy=strategy, towers=3, exact=exact, grad_transforms=[turret.clip_norm(0.2)])
    assert run.fit(5)["grad_norm"] == pytest.approx(plain_norms("grad_transforms"), rel=1e-4)


@on_every_layout
def test_a_transform_of_the_average_logs_once_and_its_name_wins(devices, strategy):
    def measure(gradients):
        turret.log("grad_norm", -norm_of(gradients), reduce="sum")

    transforms = [measure, turret.clip_norm(0.2)]
    history = trainer(devices=devices, strategy=strategy, towers=3, grad_transforms=transforms).fit(5)
    assert [-value for value in history["grad_norm"]] == pytest.approx(plain_norms("grad_transforms"), rel=1e-4)


@on_every_layout
def test_what_towers_transforms_log_is_reduced_across_towers(devices, strategy):
    def measure(gradients):
        turret.log("largest", norm_of(gradients), reduce="max")

    transforms, norms = [measure, turret.clip_norm(0.2)], plain_norms("tower_grad_transforms")
    history = trainer(devices=devices, strategy=strategy, towers=3, tower_grad_transforms=transforms).fit(5)
    assert history["largest"] == pytest.approx([max(norms[at : at + 3]) for at in range(0, 15, 3)], rel=1e-4)
    assert "grad_norm" not in history


def test_a_towers_own_name_wins_and_an_objectives_has_its_prefix():
    def tower(model, x, y):
        turret.log("grad_norm", 7)
        return classify(model, x, y)

    model, clip = mlp(), [turret.clip_norm(1)]
    other = turret.Objective(classify, sgd(model), name="other", grad_transforms=clip)
    history = trainer(model, tower, secondary=[other], grad_transforms=clip).fit(2)
    assert history["grad_norm"] == [7, 7] and len(history["other/grad_norm"]) == 2


def test_what_a_transform_was_given_is_freed_before_the_optimizer_steps():
    def halve(gradients):
        given.extend(weakref.ref(each.untyped_storage()) for each in gradients.values())
        return {name: each / 2 for name, each in gradients.items()}

    given, alive, run = [], [], trainer(grad_transforms=[halve])
    run.optimizer.register_step_pre_hook(lambda *_: alive.extend(each() is not None for each in given))
    run.fit(1)
    assert alive and not any(alive)


def test_async_logs_the_mean_of_a_steps_updates():
    transforms = [lambda _: turret.log("seen", 3), turret.clip_norm(1)]
    history = trainer(devices=2, strategy="async", grad_transforms=transforms).fit(3)
    assert history["seen"] == [3, 3, 3] and len(history["grad_norm"]) == 3


def test_a_bad_metric_names_its_transform():
    def careless(gradients):
        turret.log("all", gradients["0.bias"])

    with pytest.raises(turret.TurretError, match=r"`careless` raised The metric 'all' is float32\[16\]"):
        trainer(devices=2, grad_transforms=[careless]).fit(1)


@pytest.mark.parametrize("where", ["tower", "callback"])
def test_once_the_user_has_logged_grad_norm_it_stays_theirs(where, tmp_path):
    def tower(model, x, y):
        if where == "tower" and turret.context().step % 2:
            turret.log("grad_norm", 7.0)
        return model(x).sum()

    own = turret.at([1, 3] if where == "callback" else [9], lambda run: run.metrics.update(grad_norm=7.0))
    for steps in (1, 4):
        history = trainer(tower=tower, grad_transforms=[turret.clip_norm(1)], callbacks=[own], run_dir=tmp_path).fit(
            steps
        )
    assert history["grad_norm"] == [7, 7]
