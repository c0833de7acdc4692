"""A run whose weights are large enough for files."""

import functools
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import turret
from tests.helpers import adamw, classify, examples, trainer

WIDTH = 512  # so a square weight has 1 MB


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, WIDTH)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(3)))
        self.filter = nn.Conv2d(128, 128, 2).to(memory_format=torch.channels_last)
        self.head = nn.Linear(128, 3)

    def forward(self, x):
        hidden = F.dropout(self.blocks(self.first(x)), 0.1, self.training)
        return self.head(self.filter(hidden.view(-1, 128, 2, 2)).flatten(1))


def net():
    torch.manual_seed(0)
    return Net()


def exact(model=None, optimize=adamw, tower=classify, **options):
    model = net() if model is None else model
    options = {"devices": 1, "towers": 4, "exact": True, "grad_transforms": [turret.clip_norm(0.5)], **options}
    return trainer(model, tower, optimize(model), examples(), batch_size=16, **options)


def outcome(run):
    own = {"weights": run.model.state_dict(), "state": run.optimizer.state_dict()["state"]}
    return own | {"losses": run.history["loss"]}


@functools.cache
def in_memory(steps, optimize=adamw, on_gpu=False):
    run = exact(optimize=optimize)
    run.fit(steps)
    return outcome(run)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def is_in_a_file(tensor, folder):
    """As the kernel tells it."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        first, last = (int(number, 16) for number in line.split()[0].split("-"))
        if first <= tensor.data_ptr() < last:
            return str(folder) in line
    return False


def mapped_files(folder):
    return Path("/proc/self/maps").read_text().count(str(folder))
