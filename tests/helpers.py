"""Small models, data and comparisons that many tests share."""

import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import turret

# One worker, and every synchronous strategy on two and on three.
LAYOUTS = [(1, "auto")] + [(n, s) for s in ("auto", "replicated", "sharded_optimizer", "fully_sharded") for n in (2, 3)]
GPU_LAYOUTS = [(1, "auto"), (2, "replicated"), (2, "sharded_optimizer"), (2, "fully_sharded")]
TIMM_FOLDER = Path(sys.prefix) / "timm"  # where the Makefile puts it, out of the sight of transformers
ON_STANDIN = "tests.standin.cuda" in sys.modules


def slow(*values):
    """A case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def _on_gpus(*values, marks=()):
    """In a test that is marked `cuda`, a count of devices means GPUs."""
    return pytest.param(*values, marks=[pytest.mark.cuda, *marks], id="-".join(map(str, ("gpu", *values))))


# `make test` runs each strategy on one number of CPU workers.
_SLOW = [(3, "auto"), (3, "replicated"), (2, "sharded_optimizer"), (2, "fully_sharded")]
on_every_layout = pytest.mark.parametrize(
    ("devices", "strategy"),
    [slow(*each) if each in _SLOW else each for each in LAYOUTS]
    + [_on_gpus(*each, marks=[pytest.mark.slow] * (each[1] == "sharded_optimizer")) for each in GPU_LAYOUTS],
)
on_1_2_3 = pytest.mark.parametrize("devices", [1, 2, 3, _on_gpus(1), _on_gpus(2)])


def gpus(count):
    """Workers share GPUs where there are too few."""
    return [f"cuda:{index % torch.cuda.device_count()}" for index in range(count)]


def counters():
    """The stand-in's counts of waits, launches and bytes."""
    return sys.modules["tests.standin.cuda"].counters()


def examples(count=103, dtype=torch.float32):
    generator = torch.Generator().manual_seed(count)
    return torch.randn(count, 6, generator=generator, dtype=dtype), torch.randint(3, (count,), generator=generator)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))


def noisy_mlp():
    """With batch norm and dropout. A bias before the norm would get only rounding noise as its gradient."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.3), nn.Linear(16, 3))


def classify(model, x, y):
    logits = turret.expose("logits", model(x))
    turret.log("accuracy", (logits.argmax(1) == y).float().mean())
    return F.cross_entropy(logits, y)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)


def sgd(model):
    """Unlike Adam, it shows a gradient that is wrong by a constant factor."""
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def trainer(model=None, tower=classify, optimizer=None, data=None, **options):
    """A quiet trainer, on 103 examples in batches of 32 unless `data` is given."""
    model = mlp() if model is None else model
    if data is None:
        data, options = examples(), {"batch_size": 32, **options}
    if (
        torch.cuda.is_available()
        and torch.cuda.device_count()
        and isinstance(devices := options.get("devices", 1), int)
    ):
        options["devices"] = gpus(devices)
    return turret.Trainer(model, tower, optimizer or sgd(model), data, **{"progress": False, **options})


def assert_close(actual, expected, tolerance=2e-5):
    """Compare two models, or two optimizers, by their `state_dict`."""
    actual, expected = (each.state_dict() for each in (actual, expected))
    if "param_groups" in expected:
        actual, expected = actual["state"], expected["state"]
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)


def assert_identical(actual, expected):
    assert_close(actual, expected, tolerance=0)
