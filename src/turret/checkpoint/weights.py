"""Put a checkpoint's weights into a model."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from turret import quantised
from turret.checkpoint import checkpoints, frozen
from turret.checkpoint.checkpoints import DamagedError, Saved
from turret.checkpoint.places import Url, place
from turret.checkpoint.tensors import read_part
from turret.checksums import checksum
from turret.errors import CheckpointError, listed
from turret.integrations.object_storage.downloads import RemoteRun
from turret.objects.trees import map_tensors
from turret.tensors import buffers_of, form, plain_name, same_bits, set_tensors, with_attributes_of
from turret.torch_internals import buffer_slots, load_state_dict, make_subclass
from turret.wrapped import is_wrapper, parts

WAY_ON = "To start a new run from these weights, use callbacks.Restore with another `run_dir`."
BRANCH = "To go on from there with the change, use callbacks.Branch with another `run_dir`."


def find(where: str | os.PathLike[str], *, best: bool = False, files: Collection[str] = (checkpoints.MODEL,)) -> Saved:
    """Return the checkpoint at `where`. For a run, return its newest checkpoint, or with `best` its best.

    Only the `files` that will be read have to be intact. If one is not, no older checkpoint stands in.
    """
    path = place("run_dir_or_checkpoint", where)
    with naming_older_ones():
        if isinstance(path, Url):
            with RemoteRun(path, files) as run:
                saved = found_in(path, run.newest(or_older=False), needs_best=best)
                return run.best_of(saved) if best else saved
        saved = found_in(path, _newest(path, () if best else files), needs_best=best)
        if not best or saved.step == saved.state["best"]:
            return checkpoints.verify(saved.path, files) if best else saved
        return checkpoints.verify(checkpoints.path_of(saved.path.parent.parent, saved.state["best"]), files)


def _newest(path: Path, files: Collection[str]) -> Saved | None:
    if checkpoints.is_checkpoint(path):
        return checkpoints.verify(path, files)
    while kept := list(checkpoints.listing(path).values()):
        try:
            return checkpoints.verify(kept[-1], files)
        except DamagedError:
            if kept[-1:] == list(checkpoints.listing(path).values())[-1:]:  # otherwise a running trainer has pruned it
                raise
    return None


@contextmanager
def naming_older_ones() -> Iterator[None]:
    """Add the repair to the error about a damaged checkpoint."""
    try:
        yield
    except DamagedError as error:
        raise CheckpointError(
            f"{error} Restore it from a backup. To use an older one, pass its folder, checkpoints/step-*, instead."
        ) from None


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
    parameters = {plain_name(name) for name, _ in model.named_parameters(remove_duplicate=False)}
    return read_part(saved, "model", parameters.__contains__) | frozen.from_script(
        left_out(saved), model, saved.path, spares or {}
    )


def _wrappers(model: nn.Module) -> dict[str, torch.Tensor]:
    return {plain_name(name): value for name, value in model.state_dict(keep_vars=True).items() if is_wrapper(value)}


def check_fit(
    model: nn.Module, weights: dict[str, Any], origin: Path, optional: Collection[str] = (), advice: str = ""
) -> None:
    """Refuse weights whose names, or whose parameters' shapes, are not the model's. They may lack the `optional`."""
    own = quantised.entries(model)
    empty = {plain_name(name) for name, buffer in buffers_of(model).items() if buffer is None}
    problems = []
    if lacking := [name for name in own if name not in weights and name not in optional]:
        problems.append(f"the model has {listed(lacking)}, which the checkpoint lacks")
    if surplus := [name for name in weights if name not in own and name not in empty]:
        problems.append(f"the checkpoint has {listed(surplus)}, which the model lacks")
    wrappers = _wrappers(model)
    packed = {path for name, wrapper in wrappers.items() for path in parts(wrapper, name)}
    for name in filter(weights.__contains__, own):
        now, saved = own[name], weights[name]
        if name in wrappers and type(saved) is dict:  # another release of its library may have other settings
            now, saved = (
                {key: each[key] for key in now if key in saved and now[key] != saved[key]} for each in (now, saved)
            )
        elif isinstance(now, torch.Tensor) and not isinstance(saved, torch.Tensor | dict):
            now, saved = "a tensor", "no tensor"
        elif name in packed:
            now, saved = form(now)[:2], form(saved)[:2]
        elif name in wrappers or (type(saved) is dict and isinstance(now, torch.Tensor)):
            now, saved = (each.get("class") if type(each) is dict else "a plain tensor" for each in (now, saved))
        elif isinstance(now, nn.Parameter) and not nn.parameter.is_lazy(now):
            now, saved = tuple(now.shape), tuple(saved.shape)
        else:
            continue
        if now != saved:
            problems.append(f"`{name}` is {saved} in the checkpoint, but {now} in the model")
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
    own, done = model.state_dict(keep_vars=True), quantised.load_scales(model, weights)
    packed = {plain_name(name) for name, p in model.named_parameters(remove_duplicate=False) if is_wrapper(p)}
    for path, value in list(own.items()):
        name = plain_name(path)
        if is_wrapper(value):
            _write(parts(value, name), weights)
        # A hook may have saved a wrapper's dequantised values, and loading those would round them anew.
        if is_wrapper(value) or (name in packed and same_bits(value, weights[name])):
            done.add(name)
        if name in done:
            del own[path]
        else:
            own[path] = weights[name]
    result = load_state_dict(model, own)
    rejected, problems = list(map(plain_name, result.unexpected_keys)), []
    if rejected:  # entries that the model gives but does not take, such as a quantised layer's scales
        now = quantised.entries(model)
        _write({n: now[n] for n in rejected if torch.is_tensor(now[n]) and form(now[n]) == form(weights[n])}, weights)
        now = quantised.entries(model)
        problems = [name for name in rejected if checksum(_on_host(now[name])) != checksum(_on_host(weights[name]))]
    if problems := problems + [name for name in result.missing_keys if plain_name(name) not in done]:
        raise CheckpointError(
            f"The model's `load_state_dict` and `state_dict` disagree about {listed(problems)}, so that cannot be "
            "loaded. Have each take what the other gives, or build the model with the same weights as before."
        )


def _on_host(value: Any) -> Any:
    return map_tensors(torch.Tensor.cpu, value)


def _write(targets: Mapping[str, torch.Tensor], weights: Mapping[str, Any]) -> None:
    for name, target in targets.items():
        target.detach().copy_(weights[name])


def _leave_meta(model: nn.Module, saved: Saved, buffers: Mapping[str, Any]) -> None:
    """Give memory to the model's tensors that are on `meta`. `buffers` are those that `state_dict` leaves out."""
    named = [*model.named_parameters(), *model.named_buffers()]
    home = next((tensor.device for _, tensor in named if not tensor.is_meta), torch.device("cpu"))
    known = {plain_name(name) for name in model.state_dict(keep_vars=True)} | buffers.keys()
    unknown = [name for name, t in named if t.is_meta and (plain_name(name) not in known or quantised.is_quantised(t))]
    for prefix, module in model.named_modules():
        # A norm or a mask makes the weight anew in each forward pass.
        own = (n for n, value in vars(module).items() if isinstance(value, torch.Tensor) and value.is_meta)
        unknown += [
            f"{prefix}.{n}".lstrip(".") for n in own if not hasattr(module, f"{n}_orig") | hasattr(module, f"{n}_v")
        ]
    if unknown:
        raise CheckpointError(
            f"{listed(unknown)} is on the meta device, and {saved.path} cannot make it. Build the model on the CPU."
        )
    for _, tensor in named:
        if tensor.is_meta and not nn.parameter.is_lazy(tensor):
            real = make_subclass(type(tensor), torch.empty_like(tensor, device=home), tensor.requires_grad)
            vars(real).update(vars(tensor))
            torch.utils.swap_tensors(tensor, real)  # so that ties and the optimizer's references hold
    own_buffers = [name for name, tensor in buffers_of(model).items() if plain_name(name) in buffers]
    set_tensors(model, {name: buffers[plain_name(name)] for name in own_buffers}, home)


def is_like_a_weight(name: str) -> bool:
    """Whether a tensor of the part "state" is an EMA's average, or a weight for training. Loading copies both."""
    return re.match(r"objects/callback \w+ \d+/averages/|training weights/", name) is not None


def averaged(saved: Saved, rest: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Return the averages of the run's first EMA, from the checkpoint's part "state"."""
    for each in rest["objects"].values():  # a subclass has another name
        if isinstance(each, dict) and {"steps", "averages"} <= each.keys():
            return {plain_name(name): average for name, average in each["averages"].items()}
    raise CheckpointError(f"{saved.path} has no averaged weights. Train with callbacks.EMA, or leave out `ema`.")


def load_weights(
    run_dir_or_checkpoint: str | os.PathLike[str], model: nn.Module, *, best: bool = False, ema: bool = False
) -> int:
    """Load a checkpoint's weights into `model`, and return its step.

    From a run directory, that is the newest checkpoint, or with `best` the best one. With `ema`, parameters
    are those that the run's first EMA callback had averaged. A model on `meta` ends up on the CPU.
    """
    on_meta = any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    needs_rest = ema or (
        on_meta and not {plain_name(n) for n, _ in model.named_buffers()} <= quantised.entries(model).keys()
    )
    saved = find(run_dir_or_checkpoint, best=best, files=[checkpoints.MODEL] + [checkpoints.OTHER] * needs_rest)
    weights = read(saved, model)
    check_fit(model, weights, saved.path)
    rest = read_part(saved, "state", is_like_a_weight) if needs_rest else {"buffers": {}}
    averages = averaged(saved, rest) if ema else {}
    if on_meta:
        _leave_meta(model, saved, rest["buffers"])
    assign(model, weights)
    for name, parameter in model.named_parameters():
        if plain_name(name) in averages:
            parameter.detach().copy_(averages[plain_name(name)])
    return saved.step
