"""Put a checkpoint's weights into a model."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from turret.checkpoint import checkpoints, frozen
from turret.checkpoint.checkpoints import Saved
from turret.checkpoint.places import Url, place
from turret.checkpoint.tensors import read_part
from turret.errors import CheckpointError, listed
from turret.integrations.object_storage.downloads import RemoteRun
from turret.tensors import buffers_of, plain_name, with_attributes_of
from turret.torch_internals import buffer_slots, load_state_dict

WAY_ON = "To start a new run from these weights, use callbacks.Restore with another `run_dir`."
BRANCH = "To go on from there with the change, use callbacks.Branch with another `run_dir`."


def find(where: str | os.PathLike[str], *, best: bool = False) -> Saved:
    """Return the checkpoint at `where`. For a run, return its newest intact checkpoint, or with `best` its best.

    From a URL, the optimizers' state is left out.
    """
    path = place("run_dir_or_checkpoint", where)
    if isinstance(path, Url):
        with RemoteRun(path, (checkpoints.MODEL, checkpoints.OTHER)) as run:
            saved = found_in(path, run.newest(), needs_best=best)
            return run.best_of(saved) if best else saved
    newest = checkpoints.verify(path) if checkpoints.is_checkpoint(path) else checkpoints.newest_intact(path)
    saved = found_in(path, newest, needs_best=best)
    return checkpoints.verify(checkpoints.path_of(saved.path.parent.parent, saved.state["best"])) if best else saved


def found_in(path: Path | Url, saved: Saved | None, *, needs_best: bool = False) -> Saved:
    """Return `saved`, the result of searching `path`, or raise an error that says what is missing."""
    if saved is None:
        raise CheckpointError(
            f"There is no checkpoint in {path}. Pass a `run_dir`, or one of its checkpoints/step-* folders."
        )
    if needs_best and saved.state["best"] is None:
        raise CheckpointError(f'{path} has no best checkpoint. Train with callbacks.Checkpoint(best="val/loss").')
    return saved


def left_out(saved: Saved) -> dict[str, str]:
    """The fingerprints of the frozen parameters that the checkpoint lacks."""
    return saved.state.get("frozen", {})


def read(saved: Saved, model: nn.Module, spares: Mapping[str, torch.Tensor] | None = None) -> dict[str, Any]:
    """The checkpoint's weights, with the model's own for those that it has left out."""
    return read_part(saved, "model") | frozen.from_script(left_out(saved), model, saved.path, spares or {})


def check_fit(
    model: nn.Module, weights: dict[str, Any], origin: Path, optional: Collection[str] = (), advice: str = ""
) -> None:
    """Refuse weights whose names, or whose parameters' shapes, are not the model's. They may lack the `optional`."""
    own = {plain_name(name): value for name, value in model.state_dict(keep_vars=True).items()}
    empty = {plain_name(name) for name, buffer in buffers_of(model).items() if buffer is None}
    problems = []
    if lacking := [name for name in own if name not in weights and name not in optional]:
        problems.append(f"the model has {listed(lacking)}, which the checkpoint lacks")
    if surplus := [name for name in weights if name not in own and name not in empty]:
        problems.append(f"the checkpoint has {listed(surplus)}, which the model lacks")
    for name, value in own.items():
        known = isinstance(value, nn.Parameter) and name in weights and not nn.parameter.is_lazy(value)
        if known and not isinstance(weights[name], torch.Tensor):
            problems.append(f"`{name}` is no tensor in the checkpoint")
        elif known and value.shape != weights[name].shape:
            problems.append(
                f"`{name}` is {tuple(weights[name].shape)} in the checkpoint, but {tuple(value.shape)} in the model"
            )
    if problems:
        raise CheckpointError(f"{origin} does not fit this model: {'; '.join(problems[:4])}. {advice}{WAY_ON}")


def assign(model: nn.Module, weights: dict[str, Any]) -> None:
    """Load weights that fit. A buffer takes the saved shape, since training may have changed it."""
    for prefix, module in model.named_modules():
        for name, old in buffer_slots(module).items():
            new = weights.get(plain_name(f"{prefix}.{name}".lstrip(".")))
            if isinstance(new, torch.Tensor) and (
                old is None or (not nn.parameter.is_lazy(old) and old.shape != new.shape)
            ):
                copy = new.to(next(model.parameters(), new).device, copy=True)
                buffer_slots(module)[name] = with_attributes_of(old, copy)
    own = model.state_dict(keep_vars=True)
    for name in own:
        own[name] = weights[plain_name(name)]
    load_state_dict(model, own)


def load_weights(
    run_dir_or_checkpoint: str | os.PathLike[str], model: nn.Module, *, best: bool = False, ema: bool = False
) -> int:
    """Load a checkpoint's weights into `model`, and return its step.

    From a run directory, that is the newest intact checkpoint, or with `best` the best one. With `ema`, parameters
    are those that the run's first EMA callback had averaged.
    """
    saved = find(run_dir_or_checkpoint, best=best)
    weights = read(saved, model)
    check_fit(model, weights, saved.path)
    rest = read_part(saved, "state") if ema else None
    by_name = rest.get("objects") if isinstance(rest, dict) else None
    objects = by_name.values() if isinstance(by_name, dict) else ()  # a subclass has another name
    averagers = (each for each in objects if isinstance(each, dict) and {"steps", "averages"} <= each.keys())
    averages = next(averagers, {}).get("averages") if ema else {}
    if averages is None:
        raise CheckpointError(f"{saved.path} has no averaged weights. Train with callbacks.EMA, or leave out `ema`.")
    assign(model, weights)
    for name, parameter in model.named_parameters():
        if plain_name(name) in averages:
            parameter.detach().copy_(averages[plain_name(name)])
    return saved.step
