"""Write histograms of weights and gradients for TensorBoard."""

import os
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np
import torch

from turret.callbacks.arguments import strings
from turret.callbacks.tensorboard import EventWriter
from turret.callbacks.view import TrainerView
from turret.errors import TurretError, listed, one_of
from turret.tensors import plain_name


class Histograms(EventWriter):
    """Every `every` steps, write the weights and gradients of the parameters that match the globs in `names`.

    The gradient is the averaged one, before transforms; with `per_tower`, each tower's own as well. They go
    into `folder`/histograms, by default `run_dir`/tensorboard/histograms.
    """

    wants_gradients = True
    _subfolder = "histograms"

    def __init__(
        self,
        every: int = 100,
        *,
        names: Sequence[str] | str = "*",
        per_tower: bool = False,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(every, folder)
        one_of("per_tower", per_tower, (True, False))
        self.wants_tower_gradients = per_tower
        self._globs = strings("names", names)

    def on_train_start(self, trainer: TrainerView) -> None:
        known = [plain_name(name) for name, _ in trainer.model.named_parameters()]
        if unmatched := [glob for glob in self._globs if not any(fnmatchcase(name, glob) for name in known)]:
            raise TurretError(
                f"No parameter matches {listed(unmatched)} in `names`. The model has {listed(known, 20)}."
            )
        self._file = self._open(trainer, trainer.history.last_step + 1)

    def on_step_end(self, trainer: TrainerView) -> None:
        assert self._file is not None
        kinds: dict[str, Mapping[str, torch.Tensor]] = {
            "weights": dict(trainer.model.named_parameters()),
            "gradients": trainer.gradients,
        }
        if self.wants_tower_gradients:
            kinds |= {f"tower {tower} gradients": named for tower, named in enumerate(trainer.tower_gradients)}
        with trainer.whole_model():
            for kind, tensors in kinds.items():
                for name, tensor in tensors.items():
                    if any(fnmatchcase(plain_name(name), glob) for glob in self._globs):
                        self._file.histogram(trainer.step, f"{kind}/{plain_name(name)}", _numbers(tensor.detach()))
        self._file.flush()


def _numbers(tensor: torch.Tensor) -> np.ndarray:
    """Return a tensor's values as a flat array. A sparse gradient gives only the rows that were used."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse().coalesce().values()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.cpu().double().flatten().numpy()
