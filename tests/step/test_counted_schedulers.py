"""`per_epoch` and timm's schedulers give the rates of a plain loop, on any workers and through a resume."""

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR, LinearLR, ReduceLROnPlateau, SequentialLR, StepLR

import turret
from tests import oracle
from tests.helpers import assert_close, classify, examples, mlp, on_1_2_3, sgd, trainer
from turret.callbacks import Branch

STEPS, PER_EPOCH = 14, 4


def cosine(optimizer, **options):
    from timm.scheduler import CosineLRScheduler

    return CosineLRScheduler(optimizer, warmup_t=2, warmup_lr_init=0.01, noise_range_t=1, **options)


# Each makes the schedulers that advance with each update, and those that advance with each epoch.
SCHEDULES = {
    "torch": lambda o: ([], [SequentialLR(o, [LinearLR(o, total_iters=2), StepLR(o, 1, 0.5)], [2])]),
    "function": lambda o: ([], [LambdaLR(o, lambda epoch: 1 / (1 + epoch))]),
    "both": lambda o: ([LinearLR(o, total_iters=6)], [ExponentialLR(o, 0.5)]),
    "timm's by epoch": lambda o: ([], [cosine(o, t_initial=5)]),
    "timm's by update": lambda o: ([cosine(o, t_initial=20, t_in_epochs=False)], []),
}

pytestmark = pytest.mark.usefixtures("timms_schedulers")


def in_plain_pytorch(name):
    model, rates = mlp(), []
    optimizer = sgd(model)
    by_update, by_epoch = SCHEDULES[name](optimizer)
    for step, batch in zip(range(1, STEPS + 1), oracle.batches(examples(), 32), strict=False):
        rates.append(optimizer.param_groups[0]["lr"])
        oracle.update(model, classify, optimizer, batch, towers=3, step=step)
        for each in by_update:
            each.step_update(step) if "timm" in name else each.step()
        for each in by_epoch * (step % PER_EPOCH == 0):
            each.step(step // PER_EPOCH) if "timm" in name else each.step()
    return model, rates


def fitted(name, steps, **options):
    model = mlp()
    optimizer = sgd(model)
    by_update, by_epoch = SCHEDULES[name](optimizer)
    schedulers = by_update + [each if "timm" in name else turret.per_epoch(each) for each in by_epoch]
    with trainer(model, optimizer=optimizer, scheduler=schedulers, towers=3, **options) as run:
        run.fit(steps)
    return run


@on_1_2_3
@pytest.mark.parametrize("name", SCHEDULES)
def test_the_rates_are_a_plain_loops_through_resumes(name, devices, tmp_path, warned, recwarn):
    for steps in (4, 6, STEPS):
        run = fitted(name, steps, devices=devices, run_dir=tmp_path)
    assert warned() == [] and not [each for each in recwarn if "optimizer.step()" in str(each.message)]
    model, rates = in_plain_pytorch(name)
    assert run.history["lr"] == pytest.approx(rates, rel=1e-6)
    assert_close(run.model, model)


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_branch_advances_them_from_their_start(name, tmp_path):
    fitted(name, 9, run_dir=tmp_path)
    assert fitted(name, STEPS, callbacks=[Branch(tmp_path)]).history["lr"] == pytest.approx(in_plain_pytorch(name)[1])


def test_async_follows_them_too():
    run = fitted("function", STEPS, devices=2, strategy=turret.Async())
    assert run.history["lr"] == pytest.approx(in_plain_pytorch("function")[1])


def test_a_resume_with_another_schedule_is_refused(tmp_path, monkeypatch):
    fitted("timm's by epoch", 5, run_dir=tmp_path)
    monkeypatch.setitem(SCHEDULES, "timm's by epoch", lambda o: ([], [cosine(o, t_initial=6)]))
    with pytest.raises(turret.CheckpointError, match="t_initial of the scheduler was 5, and is now 6"):
        fitted("timm's by epoch", 6, run_dir=tmp_path)


@pytest.mark.filterwarnings("ignore:PlateauLRScheduler is deprecated")
def test_what_cannot_be_stepped_so_is_refused():
    from timm.scheduler import PlateauLRScheduler

    model = mlp()
    optimizer = sgd(model)
    for make, message in [
        (lambda: turret.per_epoch(ReduceLROnPlateau(optimizer)), "Leave per_epoch out"),
        (lambda: turret.per_epoch(cosine(optimizer, t_initial=5, t_in_epochs=False)), "counts updates"),
        (lambda: turret.per_epoch([StepLR(optimizer, 1)]), "takes one scheduler"),
        (lambda: turret.per_epoch(None), "must be a torch learning-rate scheduler"),
        (lambda: turret.per_epoch(StepLR(torch.optim.SGD(model.parameters()), 1)), "another optimizer"),
        (lambda: PlateauLRScheduler(optimizer), "Use torch's ReduceLROnPlateau"),
    ]:
        with pytest.raises(turret.TurretError, match=message):
            trainer(model, optimizer=optimizer, scheduler=make())
