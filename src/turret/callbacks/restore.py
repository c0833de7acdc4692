"""Start a run from weights that were trained elsewhere."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from turret.callbacks.arguments import source
from turret.callbacks.base import Callback
from turret.callbacks.view import TrainerView
from turret.checkpoint import checkpoints, frozen, weights
from turret.checkpoint.places import Url
from turret.checkpoint.tensors import read_part
from turret.errors import CheckpointError, TurretError, listed, logger, one_of
from turret.integrations.object_storage.downloads import RemoteRun
from turret.tensors import plain_name


class Restore(Callback):
    """Before the first step, load each tensor at `path` whose name and shape match the model's.

    `path`, or a URL, is a run, a checkpoint, or a .safetensors, .npz or weights-only .pt file; `best` picks a run's
    best checkpoint. `rename` maps the file's names to the model's: `{"old.prefix": "new.prefix"}`, or a function.
    None in place of a new name leaves the tensor out. A run that has made a step is left as it is.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        rename: Mapping[str, str | None] | Callable[[str], str | None] | None = None,
        best: bool = False,
    ) -> None:
        self._path = source("path", path)  # it may be gone by the time of a resume, so it is not read yet
        prefixes = isinstance(rename, Mapping) and all(
            isinstance(old, str) and isinstance(new, str | None) for old, new in rename.items()
        )
        if not (rename is None or prefixes or callable(rename)):
            raise TurretError(f'`rename` must be a function or a dict such as {{"old": "new"}}, but it is {rename!r}.')
        one_of("best", best, (True, False))
        self._rename = rename or {}
        self._best = best

    def _renamed(self, name: str) -> str | None:
        if callable(self._rename):
            return self._rename(name)
        for old in sorted(self._rename, key=len, reverse=True):
            new, prefix = self._rename[old], old.rstrip(".")
            if not prefix or f"{name}.".startswith(f"{prefix}."):
                return None if new is None else f"{new.rstrip('.')}.{name[len(prefix) :].lstrip('.')}".strip(".")
        return name

    def _offered(self, own: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return the file's tensors by their model names, plus the frozen ones in `own` that a checkpoint left out."""
        found, left_out = _read(self._path, self._best)
        frozen_names = {new: mark for old, mark in left_out.items() if (new := self._renamed(old)) is not None}
        offered, origins = frozen.matching(frozen_names, own), dict[str, str]()
        if others := [name for name in frozen_names if name in own and name not in offered]:
            logger.warning("%s was trained on other frozen weights than this model's %s.", self._path, listed(others))
        for old, tensor in found.items():
            if isinstance(tensor, torch.Tensor) and (new := self._renamed(plain_name(str(old)))) is not None:
                if new in origins:
                    raise TurretError(f"`rename` turns both `{origins[new]}` and `{old}` into `{new}`. Leave one out.")
                offered[new], origins[new] = tensor, old
        return offered

    def on_train_start(self, trainer: TrainerView) -> None:
        if trainer.history.last_step:
            logger.info("The run is past its first step, so %s is not loaded.", self._path)
            return
        state = trainer.model.state_dict(keep_vars=True)
        own = {plain_name(name): value for name, value in state.items() if isinstance(value, torch.Tensor)}
        offered = self._offered(own)
        matched = {name: t for name, t in offered.items() if name in own and t.shape == own[name].shape}
        loaded = {id(own[name]): tensor for name, tensor in matched.items()}  # tied weights may be saved once
        left_out = _left_out(offered, own, set(loaded))
        if not matched:
            raise CheckpointError(f"Nothing in {self._path} fits this model. {left_out} Map the names with `rename`.")
        for name, value in state.items():
            state[name] = loaded.get(id(value), value)
        trainer.model.load_state_dict(state)
        report = logger.warning if left_out else logger.info
        report("Restored %d tensor(s) from %s. %s", len(matched), self._path, left_out or "None was left out.")


def _left_out(offered: dict[str, torch.Tensor], own: dict[str, torch.Tensor], loaded: set[int]) -> str:
    reasons = {
        "Not in the file": [name for name, value in own.items() if name not in offered and id(value) not in loaded],
        "Not in the model": [name for name in offered if name not in own],
        "Of another shape": [
            f"{name}: {tuple(tensor.shape)} in the file, {tuple(own[name].shape)} in the model"
            for name, tensor in offered.items()
            if name in own and tensor.shape != own[name].shape
        ],
    }
    return " ".join(f"{reason}: {listed(names, 12)}." for reason, names in reasons.items() if names)


def _read(path: Path | Url, best: bool) -> tuple[Mapping[Any, Any], dict[str, str]]:
    """Return the tensors at `path`, and the fingerprints of any frozen ones that its checkpoint left out."""
    if isinstance(path, Url):
        with RemoteRun(path) as remote:
            if (name := _file_within(remote.store.is_file)) is not None:
                download = remote.path / (name or f"weights{PurePosixPath(path.partition('?')[0]).suffix}")
                _refuse_best(path, best)
                remote.store.get(name, download)
                return _read_file(download, path), {}
    elif not path.exists():
        raise CheckpointError(f"Restore cannot find {path}. Pass a run, a checkpoint or a file of weights.")
    elif (name := _file_within(lambda name: (path / name).exists() and not (path / name).is_dir())) is not None:
        _refuse_best(path / name, best)
        return _read_file(path / name, path / name), {}
    saved = weights.find(path, best=best)
    return read_part(saved, "model"), weights.left_out(saved)


def _file_within(is_file: Callable[[str], bool]) -> str | None:
    """Return the name of the weights file in a path: "" if the path is that file, None for a run or a checkpoint."""
    if is_file(""):
        return ""
    is_pretrained = is_file(checkpoints.MODEL) and not is_file(checkpoints.OPTIMIZER)  # as `save_pretrained` writes it
    return checkpoints.MODEL if is_pretrained else None


def _refuse_best(file: Path | Url, best: bool) -> None:
    if best:
        raise TurretError(f"`best` picks a checkpoint of a run, but {file} is a file. Leave it out.")


def _read_file(path: Path, shown_as: Path | Url) -> Mapping[Any, Any]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        if path.suffix == ".npz":
            with np.load(path, allow_pickle=False) as arrays:
                numeric = {name: array for name, array in arrays.items() if array.dtype.kind in "biufc"}
            return {name: torch.from_numpy(a.astype(a.dtype.newbyteorder("="))) for name, a in numeric.items()}
        found = dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # each reader has errors of its own
        raise CheckpointError(
            f"Restore could not read {shown_as} ({type(error).__name__}). It reads whole .safetensors and .npz files, "
            "and what torch.save(model.state_dict(), path) writes; it never unpickles other objects."
        ) from error
    inner = (found.get(key) for key in ("state_dict", "model_state_dict", "model"))
    return next((each for each in inner if isinstance(each, Mapping)), found)
