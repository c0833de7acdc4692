"""Go on from a checkpoint of another run, with other settings."""

import os

from turret.callbacks.arguments import source
from turret.callbacks.base import Callback
from turret.callbacks.view import TrainerView
from turret.errors import whole_number


class Branch(Callback):
    """Start from the weights, optimizer state, step and history of a checkpoint of the run at `path`.

    It takes the checkpoint of `step`, or else the newest. This script's towers, batch size, seed, data,
    hyper-parameters and scheduler apply from there on. A run with its own checkpoint does not read `path`.
    """

    readonly = True

    def __init__(self, path: str | os.PathLike[str], step: int | None = None) -> None:
        self._path = source("path", path)
        self._step = None if step is None else whole_number("step", step, least=0)

    def on_attach(self, trainer: TrainerView) -> None:
        trainer.branch_from(self._path, self._step)
