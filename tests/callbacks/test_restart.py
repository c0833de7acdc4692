"""The built-in callbacks together, through the death of a worker."""

import copy
import os
import signal

import torch
from torch import nn

import turret
from tests.callbacks.events import read, steps
from tests.helpers import assert_identical, classify, examples, mlp, sgd, trainer
from turret import callbacks


def fit(folder, killed_at, **options):
    marker = folder / "killed"

    def tower(model, x, y):
        context = turret.context()
        if (context.step, context.tower) == (killed_at, 1) and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return classify(model.online, x, y) + (model.online(x) - model.target(x)).square().mean()

    folder.mkdir()
    model = nn.ModuleDict({"online": mlp(), "target": mlp().requires_grad_(False)})
    optimizer, ema, profile = sgd(model.online), callbacks.EMA(), callbacks.Profile(4, skip=3)
    torch.save({"online.0.bias": torch.ones(16)}, folder / "start.pt")
    everything = [
        callbacks.Restore(folder / "start.pt"),
        callbacks.Checkpoint(every=3),
        callbacks.Schedule(optimizer, "lr", {1: 0.1, 5: 0.02}),
        callbacks.CopyWeights(model.online, model.target, tau=0.5),
        ema,
        callbacks.Evaluate(examples(8), every=2, ema=ema),
        callbacks.EarlyStopping("val/loss", patience=4, min_delta=100),
        callbacks.TensorBoard(2),
        callbacks.Histograms(2),
        callbacks.ModelSummary(),
        profile,
    ]
    with trainer(model, tower, optimizer, towers=2, exact=True, callbacks=everything, run_dir=folder, **options) as run:
        history = run.fit(steps=20)
    assert marker.exists() == (killed_at is not None)
    assert 1 <= len(profile.seconds) <= options["devices"]  # the replacement may not have joined yet
    assert profile.seconds[0]["forward"] > 0
    with ema.swapped():
        return dict(history), copy.deepcopy(model)


def test_a_restarted_run_equals_a_calm_one(tmp_path):
    calm_history, calm_average = fit(tmp_path / "calm", None, devices=1)
    history, average = fit(tmp_path / "rough", 6, devices=2, restarts=1)
    assert history == calm_history
    assert_identical(average, calm_average)
    assert steps(read(tmp_path / "rough/tensorboard").Scalars("loss")) == list(range(1, 11))
    histograms = read(tmp_path / "rough/tensorboard/histograms")
    assert steps(histograms.Histograms("gradients/online.0.bias")) == [2, 4, 6, 8, 10]
