"""After an error, a failed save or a stop at any point of a step, nothing is done twice and nothing is skipped."""

import resource
import time
from contextlib import contextmanager, suppress

import pytest
import torch.nn.functional as F
from torch import nn

import turret
from tests.callbacks.events import read
from tests.helpers import assert_close, on_1_2_3
from tests.promise.plain import BATCHES, Stream, X, Y, fit, mse, net, on_1_and_2, trainer
from turret.callbacks import EMA, Checkpoint, Histograms, Profile, TensorBoard

EVENTS = ("step_start", "step_end", "epoch_end")


def noting(seen):
    return [turret.on(event, lambda run, event=event: seen.append((event, run.step))) for event in EVENTS]


def undisturbed(steps):
    return [(event, step) for step in range(1, steps + 1) for event in EVENTS if event != "epoch_end" or step % 3 == 0]


@on_1_2_3
@pytest.mark.parametrize("trouble", ["raise", "stop"])
@pytest.mark.parametrize("where", ["tower", *EVENTS])
@pytest.mark.parametrize("stream", [False, True])
def test_each_hook_is_called_once(devices, trouble, where, stream):
    data = {"data": Stream(BATCHES[:3])} if stream else {"data": (X, Y), "batch_size": 16}

    def disturb(run):
        if run.step == 3 and armed:
            run.stop() if trouble == "stop" else 1 / 0

    def tower(model, x, y):
        assert not (where == "tower" and turret.context().step == 4 and armed)
        return mse(model, x, y)

    before, after, armed = [], [], [True]
    callbacks = [*noting(before), *([] if where == "tower" else [turret.on(where, disturb)]), *noting(after)]
    with trainer(net(), tower, towers=3, devices=devices, callbacks=callbacks, **data) as run:
        with suppress(ZeroDivisionError, turret.TowerError):
            run.fit(steps=7)
        assert run.step < 4
        armed.clear()
        run.fit(steps=7)
    assert before == after == undisturbed(7)


def test_hooks_that_an_error_left_at_the_last_step_are_called_by_the_next_fit(tmp_path):
    seen = []
    run = trainer(net(), data=BATCHES[:3], run_dir=tmp_path, callbacks=[turret.at(3, lambda _: 1 / 0), *noting(seen)])
    with pytest.raises(ZeroDivisionError):
        run.fit(steps=3)
    run.fit(steps=3)
    assert seen == undisturbed(3)


@on_1_and_2
@pytest.mark.parametrize("step", [1, 3])
def test_a_resume_after_a_stop_at_the_start_of_a_step_does_not_repeat_its_hooks(devices, step, tmp_path):
    def halve(run):
        run.optimizer.param_groups[0]["lr"] /= 2

    halving, stop = turret.every(1, halve, event="step_start"), turret.at(step, lambda r: r.stop(), event="step_start")
    seen, averages = [], [EMA(0.5) for _ in range(3)]
    fit(net(), run_dir=tmp_path, devices=devices, callbacks=[stop, halving, averages[0]])
    new = turret.on("step_start", lambda run: seen.append(run.step))
    resumed = fit(net(), run_dir=tmp_path, callbacks=[halving, averages[1], new])
    whole = fit(net(), callbacks=[halving, averages[2]])
    assert_close(resumed, whole)
    with averages[1].swapped(), averages[2].swapped():
        assert_close(resumed, whole)
    assert seen == list(range(step, 7))


@contextmanager
def disk():
    """Gives a function that lets no file grow beyond a size."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_failed_save_skips_no_callback(tmp_path):
    def slow(model, x, y):
        time.sleep(0.02)
        return model(x).square().mean()

    seen = []
    with disk() as limit:
        callbacks = [Checkpoint(4), *noting(seen), turret.at(7, lambda _: limit(1_000_000))]
        run = trainer(nn.Linear(4, 100_000), slow, BATCHES[:3], run_dir=tmp_path, callbacks=callbacks)
        with pytest.raises(turret.CheckpointError):
            run.fit(steps=14)
    run.fit(steps=14)
    assert seen == undisturbed(14)


@pytest.mark.parametrize(
    "writer",
    [
        lambda folder: TensorBoard(2, folder=folder),
        lambda folder: Histograms(2, folder=folder),
        lambda folder: Profile(2, skip=2, trace=folder),
    ],
)
def test_a_full_disk_is_a_checkpoint_error_from_every_writer(writer, tmp_path, capsys):
    with disk() as limit:
        run = trainer(net(), callbacks=[turret.at(3, lambda _: limit(10)), writer(tmp_path)])
        with pytest.raises(turret.CheckpointError, match="Could not write"):
            run.fit(steps=8)
    run.fit(steps=8)
    if isinstance(run.callbacks[1], TensorBoard):
        assert [event.step for event in read(tmp_path).Scalars("loss")] == list(range(1, 9))


@on_1_and_2
def test_exposed_tensors_at_the_end_of_an_epoch_at_which_a_run_stops(devices, tmp_path):
    def tower(model, x, y):
        return F.mse_loss(turret.expose("out", model(x)), y)

    seen = []
    look = turret.every(1, lambda run: seen.append(len(run.exposed["out"])), event="epoch_end", wants=["out"])
    for steps in 4, 6, 13:
        model = fit(net(), tower, Stream(BATCHES), steps=steps, devices=devices, run_dir=tmp_path, callbacks=[look])
    assert seen == [2, 2]
    assert_close(model, fit(net(), steps=13))


def test_an_evaluation_that_failed_is_made_by_the_next_fit():
    def tower(model, x, y):
        assert turret.context().training or turret.context().settings
        return mse(model, x, y)

    run = trainer(net(), tower, callbacks=[turret.callbacks.Evaluate(BATCHES, every=2)])
    with pytest.raises(turret.TowerError):
        run.fit(steps=6)
    run.settings["mended"] = True
    assert run.fit(steps=6).steps("val/loss") == [2, 4, 6]
