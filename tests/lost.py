"""A small problem for the tests of what a run must neither lose nor ignore, and its result in a plain loop."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import turret

_generator = torch.Generator().manual_seed(1)
X, Y = torch.randn(32, 4, generator=_generator), torch.randn(32, 1, generator=_generator)
BATCHES = list(zip(X.split(8), Y.split(8), strict=True))


def net(activation=nn.Tanh):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), activation(), nn.Linear(8, 1))


def mse(model, x, y):
    return F.mse_loss(model(x), y)


def trainer_of(run_dir=None, *, model=None, tower=mse, data=BATCHES, lr=0.1, schedule=None, optimizer=None, **options):
    """Four batches an epoch, in a fixed order unless `data` says otherwise."""
    model = net() if model is None else model
    optimizer = optimizer(model) if optimizer else torch.optim.SGD(model.parameters(), lr=lr)
    if type(data) is tuple or (isinstance(data, torch.utils.data.Dataset) and not isinstance(data, DataLoader)):
        options.setdefault("batch_size", 8)
    options = {"devices": ["cpu"], "progress": False, "scheduler": schedule and schedule(optimizer)} | options
    return turret.Trainer(model, tower, optimizer, data, run_dir=run_dir, **options)


def train(run_dir, steps, **options):
    with trainer_of(run_dir, **options) as trainer:
        trainer.fit(steps)
    return trainer.model.state_dict()


def plain(rates, after=lambda step, model: None, model=None):
    """One step of SGD at each of the rates."""
    model = net() if model is None else model
    for step, rate in enumerate(rates, 1):
        model.zero_grad()
        mse(model, *BATCHES[(step - 1) % 4]).backward()
        torch.optim.SGD(model.parameters(), lr=rate).step()
        after(step, model)
    return model.state_dict()


def saved_steps(run_dir):
    return sorted(int(path.name[5:]) for path in (run_dir / "checkpoints").glob("step-?????????"))
