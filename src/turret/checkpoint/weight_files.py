"""Read weights as other programs save them, or say what is wrong with the file."""

import json
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open

from turret.errors import CheckpointError, listed

_INDEX = ".index.json"  # lists the shards of a large model
# What transformers, timm, diffusers and peft call the weights in a folder, in the order of preference.
USUAL_NAMES = [
    name + ending
    for name in (
        *("model.safetensors", "pytorch_model.bin"),
        *("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
        *("adapter_model.safetensors", "adapter_model.bin"),
    )
    for ending in ("", _INDEX)
]


def read(path: Path, shown_as: str, beside: Callable[[str], Path]) -> dict[str, Any]:
    """Return a file's values by name. For an index, `beside` gives the local path of each of its shards."""
    if re.search(r"-\d+-of-0*(?!1\.)[1-9]\d*\.\w+$", path.name):
        raise CheckpointError(f"{shown_as} is one shard of a model. Pass the folder that has them all.")
    if not path.name.endswith(_INDEX):
        return _read_file(path, shown_as)
    try:
        places = dict(json.loads(path.read_bytes())["weight_map"])
        shards = sorted(set(places.values()))
        if any(Path(shard).name != shard for shard in shards):
            raise ValueError("a shard is outside the folder")
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise _unreadable(path, shown_as, error) from error
    found: dict[str, Any] = {}
    for shard in shards:
        if not (file := beside(shard)).is_file():
            raise CheckpointError(f"{shown_as} lists {shard}, which is not beside it. Copy the whole folder.")
        found |= _read_file(file, f"{shown_as.rpartition('/')[0]}/{shard}")
    if lacking := [name for name in places if name not in found]:
        raise CheckpointError(f"{shown_as} lists {listed(lacking)}, which no shard has. Copy the whole folder again.")
    return found


def _read_file(path: Path, shown_as: str) -> dict[str, Any]:
    try:
        if _start(path)[8:9] == b"{":  # a length, and then a header in JSON
            found = _read_safetensors(path)
        elif path.suffix == ".npz":
            with np.load(path, allow_pickle=False) as arrays:
                numeric = {name: array for name, array in arrays.items() if array.dtype.kind in "biufc"}
            found = {name: torch.from_numpy(a.astype(a.dtype.newbyteorder("="))) for name, a in numeric.items()}
        else:
            found = dict(_flattened(_state_dict_in(_unpickled(path))))
    except Exception as error:  # each reader has errors of its own
        raise _unreadable(path, shown_as, error) from error
    if not any(isinstance(value, torch.Tensor) for value in found.values()):
        raise CheckpointError(
            f"{shown_as} has no tensors by name. If it holds a whole model, which Restore never unpickles, save it "
            "again with torch.save(model.state_dict(), path)."
        )
    return found


def _read_safetensors(path: Path) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        found = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
        # safetensors' `save_model` stores tied weights once, and their other names as metadata.
        return {name: found[kept] for name, kept in (file.metadata() or {}).items() if kept in found} | found


class _Skipped:
    """Stands in for each class or function of a pickle that torch does not trust, so that none of them is run."""

    def __new__(cls, *_arguments: object) -> Any:
        empty = Counter[Any]()  # of the types whose items torch lets a pickle set, this one can also take any state
        vars(empty)["__setstate__"] = lambda _: None
        return empty


def _unpickled(path: Path) -> Any:
    """Load the tensors of a `torch.save`, beside which Lightning and timm keep objects such as their arguments."""
    others = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    with torch.serialization.safe_globals([(_Skipped, name) for name in others]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _has_weights(value: object) -> bool:
    return isinstance(value, Mapping) and any(isinstance(each, torch.Tensor) and each.ndim for each in value.values())


def _state_dict_in(found: Any) -> Mapping[Any, Any]:
    """Return the model's part of a training checkpoint: that under a usual key, or else the only one with weights."""
    if not isinstance(found, Mapping):
        return {}
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(found.get(key), Mapping):
            return _state_dict_in(found[key])
    inner = list(filter(_has_weights, found.values()))
    return inner[0] if len(inner) == 1 and not _has_weights(found) else found


def _flattened(found: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield nested values under dotted names. An optimizer's state, whose keys are numbers, is left out."""
    for key, value in found.items():
        if isinstance(key, str) and isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        elif isinstance(key, str):
            yield prefix + key, value


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def _unreadable(path: Path, shown_as: str, error: Exception) -> CheckpointError:
    try:
        start = _start(path)
    except OSError as failure:
        return CheckpointError(f"Restore could not read {shown_as}: {failure.strerror}.")
    is_cut_zip = start.startswith(b"PK") and not zipfile.is_zipfile(path)
    if start.startswith(b"version https://git-lfs"):
        cause = "it is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository"
    elif start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        cause = "it is a web page, not the weights. Download the file itself"
    elif len(start) < 9 or is_cut_zip or start[8:9] == b"{" or path.name.endswith(_INDEX) or "EOF" in repr(error):
        cause = f"it is cut off or damaged, at {path.stat().st_size:,} bytes. Download or save it again"
    else:
        cause = (
            f"{type(error).__name__}. It reads .safetensors and .npz files, and what "
            "torch.save(model.state_dict(), path) writes; it never unpickles other objects"
        )
    return CheckpointError(f"Restore could not read {shown_as}: {cause}.")
