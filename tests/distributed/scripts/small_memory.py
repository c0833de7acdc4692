"""Trains 80 MB of weights and gradients on two workers, then again with a limit on the size of files."""

import resource
import shutil

import torch
from torch import nn

import turret
from tests import oracle
from tests.helpers import assert_close, classify, examples, sgd, trainer


def wide():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 2000), nn.Tanh(), nn.Linear(2000, 5000))


expected = wide()
oracle.train(expected, classify, sgd(expected), examples(), batch_size=32, towers=2, steps=3)
print("/dev/shm has", shutil.disk_usage("/dev/shm").total >> 20, "MB")
for limit in (resource.RLIM_INFINITY, 100_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    shared = set()

    def look(trainer, shared=shared):
        shared.add(not trainer._workers.worker.executor.weights.steps_everywhere)

    with trainer(wide(), devices=2, callbacks=[turret.every(1, look)]) as run:
        run.fit(2)
        run.fit(3)
    assert_close(run.model, expected)
    print("weights shared:", shared, flush=True)
