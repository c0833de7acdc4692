"""Settings for all tests, whose workers are forked and pooled, since a fresh one takes seconds to start."""

import gc
import logging
import os
import sys
import tempfile
from pathlib import Path
from types import ModuleType

import pytest
import torch
from hypothesis import HealthCheck, settings

from benchmarks.pool import PooledProcesses
from tests import rotation
from tests.forking import ForkedPopen
from tests.helpers import ON_STANDIN, TIMM_FOLDER
from turret.chief import connection
from turret.distributed.processes import process

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# The trackers' clients stay on this host: no telemetry, no error reports, no look-up of a cloud's metadata.
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="true",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_META="true",
    WANDB_X_DISABLE_MACHINE_INFO="true",
)
for _name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME", "MLFLOW_RUN_ID", "WANDB_RUN_ID"):
    os.environ.pop(_name, None)


if sys.platform == "linux" and (ON_STANDIN or not torch.cuda.is_available()):  # CUDA does not survive a fork
    process.Popen = ForkedPopen


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    rotation.thin_out(items)


def pytest_collection_finish():
    gc.freeze()  # or each collection would walk all that the tests have imported


@pytest.fixture(autouse=True)
def _workers(request, monkeypatch):
    if not request.node.get_closest_marker("own_workers"):
        monkeypatch.setattr(connection, "WorkerProcesses", PooledProcesses.hire)
    if request.node.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU, or the stand-in: python -m tests.standin -m pytest -m cuda")
    if request.node.get_closest_marker("real_gpu" if ON_STANDIN else "standin"):
        pytest.skip("needs a real GPU" if ON_STANDIN else "reads the stand-in's counters")
    if not request.node.get_closest_marker("cuda"):  # a count of devices then means CPU workers
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # tests run side by side, where idle threads would spin
    torch.manual_seed(0)
    yield
    assert "data" not in vars(torch.Tensor), "A trainer has left torch patched."
    torch.set_num_threads(threads)


@pytest.fixture
def warned(caplog):
    """A function that lists the warnings that Turret has logged."""
    return lambda: [r.getMessage() for r in caplog.records if r.name == "turret" and r.levelno >= logging.WARNING]


@pytest.fixture
def disk():
    """A folder for scratch files. Unlike /tmp, /var/tmp is never in memory."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield Path(folder)


@pytest.fixture
def timms_schedulers(monkeypatch):
    """Lets a test import `timm.scheduler`, without the rest of timm, which needs torchvision."""
    if not TIMM_FOLDER.exists():
        pytest.skip("needs timm, which `make test` installs")
    package = ModuleType("timm")
    package.__path__ = [str(TIMM_FOLDER / "timm")]
    monkeypatch.setitem(sys.modules, "timm", package)
    yield
    for name in [name for name in sys.modules if name.startswith("timm.")]:
        del sys.modules[name]
