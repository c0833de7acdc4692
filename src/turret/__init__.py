"""Turret trains a PyTorch model on any number of devices, with the same result on each number."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from turret import callbacks
    from turret.callbacks.base import Callback, at, every, on
    from turret.checkpoint.history import History
    from turret.checkpoint.weights import load_weights
    from turret.checks.verify.diagnosis import Report
    from turret.chief.objective import Objective
    from turret.data.per_tower import PerTower
    from turret.distributed.parallel import parallel_map
    from turret.errors import CheckpointError, NonFiniteError, TowerError, TurretError, WorkerError
    from turret.gradients.average import average_gradients
    from turret.gradients.transforms import clip_norm, clip_value, scale_gradients
    from turret.step.exponential_decay import exponential_decay
    from turret.strategies.asynchronous.strategy import Async
    from turret.strategies.fully_sharded.strategy import FullySharded
    from turret.strategies.replicated import Replicated
    from turret.strategies.sharded import ShardedOptimizer
    from turret.tower.batch_norm import sync_batch_norm
    from turret.tower.context import Loss, context, count_tokens, expose, gather, log
    from turret.trainer import Trainer

__all__ = [
    "Async",
    "Callback",
    "CheckpointError",
    "FullySharded",
    "History",
    "Loss",
    "NonFiniteError",
    "Objective",
    "PerTower",
    "Replicated",
    "Report",
    "ShardedOptimizer",
    "TowerError",
    "Trainer",
    "TurretError",
    "WorkerError",
    "at",
    "average_gradients",
    "callbacks",
    "clip_norm",
    "clip_value",
    "context",
    "count_tokens",
    "every",
    "exponential_decay",
    "expose",
    "gather",
    "load_weights",
    "log",
    "on",
    "parallel_map",
    "scale_gradients",
    "sync_batch_norm",
]

# Each name is imported at its first use, so that the command line and a new worker start without torch.
_HOMES = {
    "callbacks.base": ["Callback", "at", "every", "on"],
    "chief.objective": ["Objective"],
    "distributed.parallel": ["parallel_map"],
    "data.per_tower": ["PerTower"],
    "checks.verify.diagnosis": ["Report"],
    "errors": ["CheckpointError", "NonFiniteError", "TowerError", "TurretError", "WorkerError"],
    "gradients.average": ["average_gradients"],
    "gradients.transforms": ["clip_norm", "clip_value", "scale_gradients"],
    "checkpoint.history": ["History"],
    "checkpoint.weights": ["load_weights"],
    "step.exponential_decay": ["exponential_decay"],
    "strategies.asynchronous.strategy": ["Async"],
    "strategies.fully_sharded.strategy": ["FullySharded"],
    "strategies.replicated": ["Replicated"],
    "strategies.sharded": ["ShardedOptimizer"],
    "tower.batch_norm": ["sync_batch_norm"],
    "tower.context": ["Loss", "context", "count_tokens", "expose", "gather", "log"],
    "trainer": ["Trainer"],
}


def __getattr__(name: str) -> Any:
    if name == "callbacks":
        return importlib.import_module("turret.callbacks")
    for home, names in _HOMES.items():
        if name in names:
            module = importlib.import_module(f"turret.{home}")
            globals().update({each: getattr(module, each) for each in names})
            return globals()[name]
    raise AttributeError(f"module 'turret' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
