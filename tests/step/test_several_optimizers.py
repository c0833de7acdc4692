"""Several optimizers and schedulers on one loss."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import turret
from tests import oracle
from tests.helpers import assert_close, assert_identical, classify, examples, mlp, on_every_layout, trainer
from turret.callbacks import Evaluate, Schedule
from turret.strategies import fused


def muon_and_adamw(model):
    matrices, rest = ([p for p in model.parameters() if (p.dim() == 2) == flag] for flag in (True, False))
    return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(rest, lr=0.01)]


def two_fused(model):
    return [torch.optim.SGD(model[0].parameters(), lr=0.1, momentum=0.9), torch.optim.Adam(model[2].parameters(), 0.01)]


def fused_and_not(model):
    return [torch.optim.SGD(model[0].parameters(), lr=0.1), torch.optim.RMSprop(model[2].parameters(), lr=0.01)]


def schedulers_for(optimizers):
    first, second = optimizers
    return [
        lr_scheduler.ExponentialLR(second, 0.8),
        lr_scheduler.LinearLR(first, 0.2, total_iters=3),
        lr_scheduler.StepLR(first, 2, 0.5),
    ]


def in_turn(parts):
    groups = [group for part in parts for group in getattr(part, "param_groups", ())]
    return SimpleNamespace(param_groups=groups, state=Joint(parts), step=lambda: [part.step() for part in parts])


class Joint:
    def __init__(self, optimizers):
        self.optimizers = optimizers

    def items(self):
        return [item for optimizer in self.optimizers for item in optimizer.state.items()]


def plain(build, steps, model=None, tower=classify, data=None, **options):
    model = mlp() if model is None else model
    optimizers = build(model)
    scheduler, data = in_turn(schedulers_for(optimizers)), examples() if data is None else data
    oracle.train(
        model, tower, in_turn(optimizers), data, batch_size=32, towers=3, steps=steps, scheduler=scheduler, **options
    )
    return model, optimizers


def trained(build, steps, **options):
    model = options.pop("model", None) or mlp()
    optimizers = build(model)
    with trainer(model, optimizer=optimizers, scheduler=schedulers_for(optimizers), towers=3, **options) as run:
        run.fit(steps)
    return run


@on_every_layout
@pytest.mark.parametrize("build", [muon_and_adamw, two_fused, fused_and_not])
def test_they_equal_the_plain_loop(build, devices, strategy, warned):
    clip = {"grad_transforms": [turret.clip_norm(0.2)] if build is fused_and_not else []}
    run, (model, optimizers) = trained(build, 6, devices=devices, strategy=strategy, **clip), plain(build, 6, **clip)
    tolerance = 1e-3 if build is muon_and_adamw else 2e-5  # Muon works in bfloat16
    assert_close(run.model, model, tolerance)
    for actual, expected in zip(run.optimizer, optimizers, strict=True):
        assert_close(actual, expected, tolerance)
        assert actual.param_groups[0]["lr"] == expected.param_groups[0]["lr"]
    assert run.history["lr2"] == pytest.approx([0.01 * 0.8**step for step in range(6)])
    assert len(run.scheduler) == 3 and warned() == []


@on_every_layout
def test_they_keep_their_bits_through_a_resume_on_other_workers(devices, strategy, tmp_path):
    trained(muon_and_adamw, 3, exact=True, devices=devices, strategy=strategy, run_dir=tmp_path)
    trained(muon_and_adamw, 4, exact=True, run_dir=tmp_path)
    run = trained(muon_and_adamw, 7, exact=True, devices=devices, strategy=strategy, run_dir=tmp_path)
    reference = trained(muon_and_adamw, 7, exact=True)
    for actual, expected in zip([run.model, *run.optimizer], [reference.model, *reference.optimizer], strict=True):
        assert_identical(actual, expected)


@pytest.mark.parametrize("strategy", ["auto", "replicated", "sharded_optimizer", "fully_sharded"])
def test_adamw_keeps_its_kernel_beside_muon(strategy, monkeypatch):
    calls, kernel = [], fused.fused_adamw_
    monkeypatch.setattr(fused, "fused_adamw_", lambda *args, **kwargs: calls.append(kernel(*args, **kwargs)))
    model = nn.Sequential(nn.Linear(6, 2), nn.Linear(2, 9000), nn.Linear(9000, 2), nn.Linear(2, 3))
    trained(muon_and_adamw, 2, model=model, devices=2, strategy=strategy)
    assert calls


def embedded():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(3, 8, sparse=True), nn.Tanh(), nn.Linear(8, 3))


@on_every_layout
def test_a_sparse_table_has_its_own_optimizer(devices, strategy):
    def build(model):
        return [torch.optim.SparseAdam(model[0].parameters(), lr=0.05), torch.optim.AdamW(model[2].parameters())]

    data = (examples()[1], examples()[1].roll(1))
    run = trained(build, 4, model=embedded(), data=data, batch_size=32, devices=devices, strategy=strategy)
    assert_close(run.model, plain(build, 4, embedded(), data=data)[0])


@on_every_layout
def test_a_hook_on_one_sees_and_changes_the_gradients_of_all(devices, strategy, warned):
    def build(model):
        optimizers, parameters = two_fused(model), list(model.parameters())
        optimizers[0].register_step_pre_hook(lambda *_: torch.nn.utils.clip_grad_norm_(parameters, 0.05) and None)
        return optimizers

    assert_close(trained(build, 4, devices=devices, strategy=strategy).model, plain(build, 4)[0])
    assert len(warned()) == ("sharded" in strategy)


@on_every_layout
def test_a_callback_changes_the_second_and_clears_its_state_alone(devices, strategy):
    def change(optimizers):
        optimizers[1].state.clear()
        optimizers[1].param_groups[0]["lr"] = 0.05

    model, twin = mlp(), mlp()
    callbacks = [turret.at(2, lambda run: change(run.optimizer))]
    trainer(model, optimizer=two_fused(model), callbacks=callbacks, devices=devices, strategy=strategy, towers=3).fit(5)
    optimizers = two_fused(twin)
    options = {"batch_size": 32, "towers": 3, "steps": 5, "after": lambda step: step == 2 and change(optimizers)}
    oracle.train(twin, classify, in_turn(optimizers), examples(), **options)
    assert_close(model, twin)


def test_clearing_one_does_not_hide_a_change_to_a_part_of_another():
    def change(run):
        run.optimizer[1].state.clear()
        for state in run.optimizer[0].state.values():
            state["momentum_buffer"].zero_()

    with pytest.raises(turret.TurretError, match="holds only its own part"):
        trained(two_fused, 3, callbacks=[turret.at(2, change)], devices=2, strategy="sharded_optimizer")


def test_a_secondary_objective_takes_several_too():
    def run(split):
        model = mlp()
        parts = [model[0], model[2]] if split else [model]
        optimizers = [torch.optim.SGD(part.parameters(), lr=0.1) for part in parts]
        schedulers = [lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers]
        other = turret.Objective(classify, optimizers, name="other", repeat=2, scheduler=schedulers)
        trainer(model, secondary=[other], devices=2).fit(3)
        return model

    assert_close(run(split=True), run(split=False))


def test_a_plateau_and_a_schedule_each_find_their_optimizer():
    model = mlp()
    first, second = two_fused(model)
    plateau = lr_scheduler.ReduceLROnPlateau(second, patience=0, factor=0.5, threshold=10, threshold_mode="abs")
    callbacks = [Evaluate(examples(8), every=1), Schedule(first, "lr", {2: 0.3})]
    history = trainer(model, optimizer=(first, second), scheduler=plateau, callbacks=callbacks, devices=2).fit(4)
    assert (history["lr"], history["lr2"]) == ([0.1, 0.3, 0.3, 0.3], [0.01, 0.01, 0.005, 0.0025])


def test_async_steps_them_all():
    run, (model, _) = trained(fused_and_not, 1, strategy="async"), plain(fused_and_not, 0)
    assert not any(map(torch.equal, run.model.parameters(), model.parameters()))


def test_bad_lists_are_refused():
    model = mlp()
    first, second = two_fused(model)
    scheduler = lr_scheduler.StepLR(second, 1)
    for options, message in [
        ({"optimizer": [first, torch.optim.Adam(model.parameters())]}, "`0.weight`, `0.bias`, which would be stepped"),
        ({"optimizer": [first, first]}, "stepped twice"),
        ({"optimizer": [first, "adam"]}, "not 'adam'"),
        ({"optimizer": [first], "scheduler": [scheduler]}, "belongs to another optimizer"),
        ({"optimizer": [first, second], "scheduler": [scheduler, scheduler]}, "step it twice"),
    ]:
        with pytest.raises(turret.TurretError, match=message):
            trainer(model, **options)
