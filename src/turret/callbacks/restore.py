"""Start a run from weights that were trained elsewhere."""

import json
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import nn

from turret import quantised
from turret.callbacks import library_names, matching
from turret.callbacks.arguments import source
from turret.callbacks.base import Callback, PartOfExperiment
from turret.callbacks.view import TrainerView
from turret.checkpoint import checkpoints, frozen, weight_files, weights
from turret.checkpoint.places import Url
from turret.checkpoint.tensors import read_part
from turret.checksums import checksum, sampled_checksum
from turret.errors import CheckpointError, TurretError, listed, logger, one_of
from turret.integrations.object_storage.downloads import RemoteRun
from turret.tensors import plain_name

Rename = Mapping[str, str | None] | Callable[[str], str | None]
_PROPOSALS = 6  # prefixes that a message may show


class Restore(Callback, PartOfExperiment):
    """Before the first step, load each tensor at `path` whose name and shape match the model's.

    `path`, or a URL, is a run, a checkpoint, a folder from `save_pretrained`, or a file of weights; `best` picks a
    run's best checkpoint. `rename` maps the file's names to the model's: `{"old.prefix": "new.prefix"}`, or a
    function. None in place of a new name leaves the tensor out. A run that has made a step is left as it is.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        rename: Rename | None = None,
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
        self._source: dict[str, int] = {}  # checksums of the path that the run has started from, and of its weights

    def state_dict(self) -> dict[str, Any]:
        return dict(self._source)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._source = dict(state)

    def edits_since(self, state: dict[str, Any], step: int, *, is_finished: bool) -> list[str]:
        if state["path"] != checksum(str(self._path)):
            with suppress(TurretError):  # the weights may have stayed behind on another machine
                if state["weights"] != _checksum(_read(self._path, self._best)[0]):
                    return [f"it began with other weights than those at {self._path}"]
        return []

    def on_train_start(self, trainer: TrainerView) -> None:
        if trainer.history.last_step:
            logger.info("The run is past its first step, so %s is not loaded.", self._path)
            return
        state = quantised.entries(trainer.model)
        own = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
        found, left_out = _read(self._path, self._best)
        self._source = {"path": checksum(str(self._path)), "weights": _checksum(found)}
        if not self._rename:
            found = self._in_models_terms(trainer.model, found, own)
        rename = self._rename or _for_base_model(trainer.model, found, own)
        origins = _origins(rename, found)
        offered = self._frozen_ones(rename, left_out, own)
        for name, old in origins.items():
            self._check_kind(old, found[old], own.get(name))
            if isinstance(found[old], torch.Tensor) and type(state.get(name)) is dict and "class" in state[name]:
                raise CheckpointError(
                    f"`{name}` is quantised in the model, but not in {self._path}. Load that file before you quantise."
                )
            if isinstance(found[old], torch.Tensor):
                offered[name] = found[old]
        loaded = self._loaded(offered, own)
        names = {name for name in own if id(own[name]) in loaded}
        self._check_rest(trainer.model, own, offered, origins, names, rename)
        for name, value in state.items():
            state[name] = offered[loaded[id(value)]] if id(value) in loaded else value
        try:
            weights.assign(trainer.model, state)
        except RuntimeError as error:
            raise CheckpointError(f"The model cannot load what {self._path} has: {error}") from error
        rest = _left_out(offered, own, set(loaded))
        report = logger.warning if rest else logger.info
        report("Restored %d tensor(s) from %s. %s", len(loaded), self._path, rest or "None was left out.")

    def _in_models_terms(self, model: nn.Module, found: Mapping[str, Any], own: matching.Tensors) -> Mapping[str, Any]:
        """Undo what a library's `save_pretrained` has done to the names and forms of the weights."""
        found = library_names.of_adapter(model, found, own)
        names = set(_origins(_for_base_model(model, found, own), found))
        if isinstance(self._path, Path) and names - own.keys() and own.keys() - names:
            return library_names.converted(model, self._path) or found
        return found

    def _frozen_ones(self, rename: Rename, left_out: dict[str, str], own: matching.Tensors) -> dict[str, torch.Tensor]:
        """Return the model's own tensors for the frozen ones that a checkpoint has left out."""
        marks = {new: left_out[old] for new, old in _origins(rename, left_out).items()}
        same = frozen.matching(marks, own)
        if others := [name for name in marks if name in own and name not in same]:
            logger.warning("%s was trained on other frozen weights than this model's %s.", self._path, listed(others))
        return same

    def _check_kind(self, name: str, value: Any, target: torch.Tensor | None) -> None:
        """Refuse a value for a parameter that a cast would turn into other numbers than it stands for."""
        if isinstance(target, nn.Parameter) and _kind(value) != _kind(target):
            raise CheckpointError(
                f"`{name}` is {getattr(value, 'dtype', 'no plain tensor')} in {self._path}, but {target.dtype} in the "
                "model. Quantised codes mean nothing without their scales: pass a file of floating-point weights, or "
                "load this one with the library that saved it."
            )

    def _loaded(self, offered: matching.Tensors, own: matching.Tensors) -> dict[int, str]:
        """Return the name to load each of the model's tensors from, by its `id`. Tied weights may be saved once."""
        loaded: dict[int, str] = {}
        for name, tensor in offered.items():
            if name in own and tensor.shape == own[name].shape:
                first = loaded.setdefault(id(own[name]), name)
                if offered[first] is not tensor and not torch.equal(offered[first], tensor):
                    raise CheckpointError(
                        f"`{first}` and `{name}` are tied in the model, but differ in {self._path}. Untie them, or "
                        "leave one out with None in `rename`."
                    )
        return loaded

    def _check_rest(
        self,
        model: nn.Module,
        own: matching.Tensors,
        offered: matching.Tensors,
        origins: dict[str, str],
        loaded: set[str],
        rename: Rename,
    ) -> None:
        """Refuse to leave a parameter as it is if the file was meant to give it. A new head is no such parameter."""
        parameters = {plain_name(name): each for name, each in model.named_parameters() if plain_name(name) in own}
        absent = {name: each for name, each in parameters.items() if name not in loaded and name not in offered}
        unused = {name: tensor for name, tensor in offered.items() if name not in own}
        head = matching.head_of(parameters, loaded)
        rest = _left_out(offered, own, {id(own[name]) for name in loaded})
        if misnamed := matching.misnamed(absent, unused, loaded, head) if loaded else list(own):
            by_old_name = {origins[name]: tensor for name, tensor in unused.items() if name in origins}
            problem = f"{self._path} seems to have {listed(misnamed)} under other names."
            raise CheckpointError(
                f"{problem if loaded else f'Nothing in {self._path} fits this model.'} {rest} "
                f"{_advice(rename, matching.prefixes(absent, by_old_name))}"
                + " If those weights are meant to be new, map the file's unused ones to None."
                * bool(loaded)
            )
        tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
        for name, each in parameters.items():
            if name in offered and name not in loaded and name not in head:
                has_other_outputs = offered[name].shape[1:] == each.shape[1:] and id(each) not in tables
                if not has_other_outputs:  # as a head has, wherever the model lists it
                    raise CheckpointError(
                        f"`{name}` has another shape in {self._path}, and would stay as it is. {rest} Build the model "
                        f"with the file's sizes, or to start it anew, map `{origins[name]}` to None in `rename`."
                    )


def _checksum(found: Mapping[str, Any]) -> int:
    return sampled_checksum([found[name] for name in sorted(found) if isinstance(found[name], torch.Tensor)])


def _advice(rename: Rename, proposed: dict[str, str]) -> str:
    if callable(rename) or not 0 < len(proposed) <= _PROPOSALS:
        return "Map the names with `rename`, or load the file with the library that saved it."
    return f"Pass rename={json.dumps({**rename, **proposed}).replace(': null', ': None')}."


def _renamed(rename: Rename, name: str) -> str | None:
    if callable(rename):
        return rename(name)
    for old in sorted(rename, key=len, reverse=True):
        new, prefix = rename[old], old.rstrip(".")
        if not prefix or f"{name}.".startswith(f"{prefix}."):
            return None if new is None else f"{new.rstrip('.')}.{name[len(prefix) :].lstrip('.')}".strip(".")
    return name


def _origins(rename: Rename, names: Iterable[str]) -> dict[str, str]:
    """Return the file's names by the model's."""
    origins: dict[str, str] = {}
    for old in names:
        if (new := _renamed(rename, plain_name(old))) is not None and origins.setdefault(new, old) != old:
            raise TurretError(f"`rename` turns both `{origins[new]}` and `{old}` into `{new}`. Leave one out.")
    return origins


def _for_base_model(model: nn.Module, names: Collection[str], own: matching.Tensors) -> Rename:
    """Return the `rename` between a base model of transformers and the same with a head, if nothing fits without."""
    prefix = getattr(model, "base_model_prefix", None)
    choices: list[Rename] = [{}, {"": prefix}, {prefix: ""}] if isinstance(prefix, str) else []
    return next((each for each in choices if any(_renamed(each, plain_name(name)) in own for name in names)), {})


def _kind(value: Any) -> object:
    """Return something that is equal for two tensors if one can be cast to the other's dtype."""
    if isinstance(value, torch.Tensor) and value.is_floating_point() and value.element_size() > 1:
        return "real"
    return "complex" if isinstance(value, torch.Tensor) and value.is_complex() else getattr(value, "dtype", None)


def _left_out(offered: matching.Tensors, own: matching.Tensors, loaded: set[int]) -> str:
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


def _read(path: Path | Url, best: bool) -> tuple[Mapping[str, Any], dict[str, str]]:
    """Return the values at `path`, and the fingerprints of any frozen ones that its checkpoint left out."""
    if isinstance(path, Url):
        with RemoteRun(path) as remote:
            if (name := _file_within(path, best, remote.store.is_file, remote.steps)) is not None:

                def fetch(source: str, local: str) -> Path:
                    remote.store.get(source, remote.path / local)
                    return remote.path / local

                file = fetch(name, name or PurePosixPath(path.partition("?")[0]).name[-100:])
                shown_as, folder = (f"{path}/{name}", "") if name else (path, "../")
                return weight_files.read(file, shown_as, lambda shard: fetch(folder + shard, shard)), {}
    elif not path.exists():
        raise CheckpointError(f"Restore cannot find {path}. Pass a run, a checkpoint or a file of weights.")
    else:
        name = _file_within(path, best, lambda name: (path / name).is_file(), lambda: checkpoints.listing(path))
        if name is not None:
            return weight_files.read(path / name, str(path / name), (path / name).with_name), {}
        if not checkpoints.listing(path) and not checkpoints.is_checkpoint(path):
            has = listed(sorted(os.listdir(path)), 12) if path.is_dir() else ""
            raise CheckpointError(
                f"There is no checkpoint in {path}, and no model.safetensors or pytorch_model.bin. It has "
                f"{has or 'nothing'}. Pass the file of weights itself."
            )
    saved = weights.find(path, best=best)
    return read_part(saved, "model", lambda _: True), weights.left_out(saved)


def _file_within(
    path: Path | Url, best: bool, is_file: Callable[[str], bool], steps: Callable[[], Collection[int]]
) -> str | None:
    """Return the name of the weights file in a path: "" if the path is that file, None for a run or a checkpoint."""
    if is_file(""):
        name: str | None = ""
    elif steps() or (is_file(checkpoints.STATE) and (is_file(checkpoints.OPTIMIZER) or is_file(checkpoints.OTHER))):
        name = None
    else:
        name = next(filter(is_file, weight_files.USUAL_NAMES), None)
    if best and name is not None:
        raise TurretError(
            f"`best` picks a checkpoint of a run, but {path} is a file or folder of weights. Leave it out."
        )
    return name
