"""The built-in callbacks."""

from turret.callbacks.checkpoint import Checkpoint
from turret.callbacks.evaluate import Evaluate

__all__ = ["Checkpoint", "Evaluate"]
