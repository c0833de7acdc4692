"""Turret trains a PyTorch model on any number of devices, with the same result on each number."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from turret import callbacks as callbacks
    from turret.callbacks.base import Callback as Callback
    from turret.callbacks.base import at as at
    from turret.callbacks.base import every as every
    from turret.callbacks.base import on as on
    from turret.checkpoint.history import History as History
    from turret.checkpoint.weights import load_weights as load_weights
    from turret.checks.verify.diagnosis import Report as Report
    from turret.chief.objective import Objective as Objective
    from turret.data.per_tower import PerTower as PerTower
    from turret.data.rollouts import Rollouts as Rollouts
    from turret.disk.building import on_disk as on_disk
    from turret.distributed.parallel import parallel_map as parallel_map
    from turret.errors import CheckpointError as CheckpointError
    from turret.errors import NonFiniteError as NonFiniteError
    from turret.errors import TowerError as TowerError
    from turret.errors import TurretError as TurretError
    from turret.errors import WorkerError as WorkerError
    from turret.exporting.export import export as export
    from turret.gradients.average import average_gradients as average_gradients
    from turret.gradients.transforms import clip_norm as clip_norm
    from turret.gradients.transforms import clip_value as clip_value
    from turret.gradients.transforms import scale_gradients as scale_gradients
    from turret.state.counting import per_epoch as per_epoch
    from turret.step.exponential_decay import exponential_decay as exponential_decay
    from turret.strategies.asynchronous.strategy import Async as Async
    from turret.strategies.fully_sharded.strategy import FullySharded as FullySharded
    from turret.strategies.replicated import Replicated as Replicated
    from turret.strategies.sharded import ShardedOptimizer as ShardedOptimizer
    from turret.tower.batch_norm import sync_batch_norm as sync_batch_norm
    from turret.tower.context import Loss as Loss
    from turret.tower.context import context as context
    from turret.tower.context import count_tokens as count_tokens
    from turret.tower.context import expose as expose
    from turret.tower.context import gather as gather
    from turret.tower.context import log as log
    from turret.trainer import Trainer as Trainer

# Each name is imported at its first use, so that the command line and a new worker start without torch. The imports
# above say the same to editors and type checkers.
_HOMES = {
    "callbacks.base": ["Callback", "at", "every", "on"],
    "chief.objective": ["Objective"],
    "disk.building": ["on_disk"],
    "exporting.export": ["export"],
    "distributed.parallel": ["parallel_map"],
    "data.per_tower": ["PerTower"],
    "data.rollouts": ["Rollouts"],
    "state.counting": ["per_epoch"],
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
__all__ = sorted(["callbacks", *(name for names in _HOMES.values() for name in names)])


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
