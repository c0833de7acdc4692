"""`export`: choose the weights and configurations of a checkpoint that make up a folder for `from_pretrained`."""

import json
import os
from typing import Any

import torch

from turret.checkpoint import checkpoints, weights
from turret.checkpoint.checkpoints import Saved
from turret.checkpoint.places import local_folder
from turret.checkpoint.tensors import read_part
from turret.errors import CheckpointError, TurretError, listed, logger, one_of
from turret.exporting import folders
from turret.exporting.folders import WeightFile
from turret.exporting.hub_names import View
from turret.exporting.layout import Layout, Part
from turret.tensors import plain_name

_DTYPES = {str(each)[6:]: each for each in (torch.float32, torch.bfloat16, torch.float16, torch.float64)}
_BY_HAND = "Load it into the model with turret.load_weights, and save that with its own library."


def export(
    run: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    best: bool = False,
    ema: bool = False,
    part: str | None = None,
    dtype: torch.dtype | str | None = None,
) -> int:
    """Write a checkpoint's weights into `folder`, in Hugging Face's layout, and return its step. It needs no model.

    `run`, `best` and `ema` are as for `load_weights`. `part` names a submodule. Of a model of peft, the adapter is
    written. `dtype` is that of all floating-point tensors; by default each keeps its own.
    """
    one_of("best", best, (True, False))
    one_of("ema", ema, (True, False))
    if not (dtype is None or dtype in (*_DTYPES, *_DTYPES.values())):
        raise TurretError(f"`dtype` must be None or one of {', '.join(_DTYPES)}, but it is {dtype!r}.")
    if not isinstance(part, str | None):
        raise TurretError(f'`part` must be the name of a submodule, such as "encoder", but it is a {type(part)}.')
    target, name = local_folder("folder", folder), plain_name(part or "")
    saved = weights.find(run, best=best, files=[checkpoints.MODEL] + [checkpoints.OTHER] * ema)
    if "export" not in saved.state:
        logger.warning("%s is from a Turret that kept no configuration. Add it: model.config.save_pretrained.", run)
    try:
        files, texts = _contents(saved, name, _DTYPES[dtype] if isinstance(dtype, str) else dtype, ema=ema)
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise CheckpointError(f"Could not read `export` in {saved.path}: {error!r}. {_BY_HAND}") from error
    folders.write(target, files, texts)
    return saved.step


def _contents(
    saved: Saved, name: str, dtype: torch.dtype | None, *, ema: bool
) -> tuple[dict[str, WeightFile], dict[str, str]]:
    """Return the files of weights, before any is cut into shards, and the text files."""
    layout: Layout = saved.state.get("export", {"tied": {}, "parts": {}})
    entries, prefix = read_part(saved, "model", lambda _: True), f"{name}." if name else ""
    own = [key.removeprefix(prefix) for key in (*entries, *weights.left_out(saved)) if key.startswith(prefix)]
    part: Part = layout["parts"].get(name, {})
    if not own:
        known = [*filter(None, layout["parts"]), *(key.partition(".")[0] for key in entries if "." in key)]
        raise TurretError(f"{saved.path} has no weights in `{name}`. It has {listed([*dict.fromkeys(known)], 20)}.")
    if "problem" in part:
        raise CheckpointError(f"Cannot export `{name or 'the model'}`, as {part['problem']}. {_BY_HAND}")
    averages = _averages(saved, entries) if ema else {}

    def file_of(names: dict[str, str], aliases: dict[str, str]) -> WeightFile:
        keys = {exported: prefix + key for exported, key in names.items()}
        _check_present(saved, entries, list(keys.values()))
        dtypes = {
            at: dtype if dtype and entries[key].is_floating_point() else entries[key].dtype for at, key in keys.items()
        }
        return WeightFile({at: averages.get(key, entries[key]) for at, key in keys.items()}, dtypes, aliases)

    texts = dict(part.get("texts", {}))
    if "adapters" in part:
        return {file: file_of(names, {}) for file, names in part["adapters"].items()}, texts
    # transformers finds a weight under no other name than its own, unless the model ties it to that one.
    aliases = {} if part else _aliases(own, prefix, layout["tied"])
    once = {*aliases, *part.get("retied", ())}
    file = file_of({key: key for key in own if key not in once}, aliases)
    if inner := [] if part else [each for each in layout["parts"] if each.startswith(prefix)]:
        logger.warning("This export is not for from_pretrained. For that, pass %s as `part`.", listed(inner[:1]))
    file = _as_saved(file, {name: View(*view) for name, view in part.get("views", {}).items()})
    if "config.json" in texts:
        texts["config.json"] = _with_dtype(texts["config.json"], file)
    return {"model.safetensors": file}, texts


def _as_saved(file: WeightFile, views: dict[str, View]) -> WeightFile:
    """Put these views in place of the tensors that they are of."""
    views = {name: view for name, view in views.items() if view.source in file.tensors}  # not unsaved buffers
    sources = {view.source for view in views.values()}
    tensors = {name: tensor for name, tensor in file.tensors.items() if name not in sources}
    tensors |= {name: file.tensors[v.source].as_strided(v.shape, v.strides, v.offset) for name, v in views.items()}
    dtypes = file.dtypes | {name: file.dtypes[view.source] for name, view in views.items()}
    return WeightFile(tensors, {name: dtypes[name] for name in tensors}, file.aliases)


def _check_present(saved: Saved, entries: dict[str, Any], keys: list[str]) -> None:
    if lacking := [key for key in keys if key in weights.left_out(saved)]:
        raise CheckpointError(f"{saved.path} leaves out the frozen weights {listed(lacking)}. {_BY_HAND}")
    if others := [key for key in keys if not isinstance(entries[key], torch.Tensor) or entries[key].is_quantized]:
        raise CheckpointError(f"Cannot export {listed(others)}, which is no plain tensor. {_BY_HAND}")
    if others := [key for key in keys if entries[key].is_complex() or entries[key].layout != torch.strided]:
        raise CheckpointError(f"Cannot export {listed(others)}, which is complex or sparse. {_BY_HAND}")


def _aliases(names: list[str], prefix: str, tied: dict[str, str]) -> dict[str, str]:
    """Return each further name that a weight has among `names`, with its first one there."""
    firsts: dict[str, str] = {}
    found = {name: firsts.setdefault(tied.get(prefix + name, prefix + name), name) for name in names}
    return {name: first for name, first in found.items() if first != name}


def _averages(saved: Saved, entries: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Return the EMA's averages under all names of their weights."""
    averages = weights.averaged(saved, read_part(saved, "state", lambda _: True))
    if "export" in saved.state:
        tied = saved.state["export"]["tied"]
    else:  # only its values show that a weight is another's twin
        others = {name: each for name, each in entries.items() if name not in averages and torch.is_tensor(each)}
        tied = {name: first for name, each in others.items() for first in averages if each.equal(entries[first])}
    return averages | {name: averages[first] for name, first in tied.items() if first in averages}


def _with_dtype(text: str, file: WeightFile) -> str:
    """Give a configuration the dtype of the weights, which is the one that `from_pretrained` loads them in."""
    sizes: dict[torch.dtype, int] = {}
    for name, dtype in file.dtypes.items():
        sizes[dtype] = sizes.get(dtype, 0) + dtype.is_floating_point * file.tensors[name].numel()
    dtype_name = str(max(sizes, key=sizes.__getitem__))[6:]

    def retyped(settings: dict[str, Any]) -> dict[str, Any]:
        return settings | {"dtype": dtype_name} if settings.get("dtype") and "model_type" in settings else settings

    return json.dumps(json.loads(text, object_hook=retyped) | {"dtype": dtype_name}, indent=2, sort_keys=True) + "\n"
