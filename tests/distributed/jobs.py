"""One run that every launcher and every fault must bring to the same bits."""

import os
import signal

import torch

import turret
from tests import oracle
from tests.helpers import adamw, assert_close, classify, examples, noisy_mlp, trainer

STEPS = 9
SYNCHRONOUS = ["auto", "replicated", "sharded_optimizer", "fully_sharded"]


def _parts(model=None):
    model = model or noisy_mlp()
    optimizer = adamw(model)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)


def exact(tower=classify, model=None, **options):
    """With dropout, batch norm, a schedule and a short last batch."""
    model, optimizer, scheduler = _parts(model)
    options = {"towers": 4, "batch_size": 32, "exact": True, "scheduler": scheduler, **options}
    return trainer(model, tower, optimizer, examples(104), **options)


def outcome(run):
    """All that a run has come to."""
    return {
        "weights": run.model.state_dict(),
        "state": run.optimizer.state_dict()["state"],
        "lr": run.optimizer.param_groups[0]["lr"],
        "losses": run.history["loss"],
        "counts": (run.step, run.epoch),
    }


def undisturbed(steps=STEPS, towers=4):
    """The run on one worker, checked against plain PyTorch."""
    run = exact(devices=1, towers=towers)
    run.fit(steps)
    model, optimizer, scheduler = _parts()
    oracle.train(
        model, classify, optimizer, examples(104), batch_size=32, towers=towers, steps=steps, scheduler=scheduler
    )
    assert_close(run.model, model, 1e-4)
    return run


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def signalling(number, step, spare, once=None):
    """A tower whose process sends itself a signal at `step`, unless it is `spare` or the file `once` exists."""

    def tower(model, x, y):
        if turret.context().step >= step and os.getpid() != spare and not (once and once.exists()):
            if once:
                once.touch()
            os.kill(os.getpid(), number)
        return classify(model, x, y)

    return tower


def killing(step, once=None):
    """A tower that kills any worker but the calling process."""
    return signalling(signal.SIGKILL, step, os.getpid(), once)
