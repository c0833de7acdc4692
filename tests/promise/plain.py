"""A small regression problem, and the plain PyTorch loop on whole batches that gives its right values."""

import subprocess
import sys
import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import IterableDataset

from tests import helpers

X, Y = torch.randn(48, 5, generator=torch.Generator().manual_seed(1)).split([4, 1], dim=1)
BATCHES = list(zip(X.split(8), Y.split(8), strict=True))
LAYOUTS = [(1, "auto"), (2, "auto"), (2, "replicated"), (2, "sharded_optimizer"), (2, "fully_sharded")]
on_cpu_layouts = pytest.mark.parametrize(("devices", "strategy"), LAYOUTS)
on_1_and_2 = pytest.mark.parametrize("devices", [1, 2])


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def mse(model, x, y):
    return F.mse_loss(model(x), y)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.05, eps=1e-4)


def by_hand(model, loss=mse, data=BATCHES, make=sgd, after=None):
    optimizer = make(model)
    for step, batch in enumerate(data, 1):
        model.zero_grad()
        loss(model, *batch).backward()
        optimizer.step()
        if after:
            after(step, model, optimizer)
    return model


def trainer(model, tower=mse, data=BATCHES, make=sgd, **options):
    return helpers.trainer(model, tower, make(model), data, **{"towers": 2, "devices": 1} | options)


def fit(model, *arguments, steps=6, **options):
    with trainer(model, *arguments, **options) as run:
        run.fit(steps=steps)
    return model


def script(folder, text, **options):
    """The exit status and the output of a script that has imported torch and turret."""
    (folder / "train.py").write_text("import torch, turret\n" + textwrap.dedent(text))
    done = subprocess.run(
        [sys.executable, "train.py"], cwd=folder, capture_output=True, text=True, timeout=120, **options
    )
    return done.returncode, done.stdout + done.stderr


def one_warning(warned, *words):
    assert len(warned()) == 1, warned()
    assert [word for word in words if word not in warned()[0]] == [], warned()[0]


class Stream(IterableDataset):
    def __init__(self, items):
        self.items, self.passes = items, 0

    def __iter__(self):
        self.passes += 1
        assert self.passes < 50
        return iter(self.items)
