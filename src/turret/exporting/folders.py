"""Write an export's files in bounded memory, in place of an earlier export's and of nothing else."""

import fcntl
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch

from turret.checkpoint import files, tensor_files
from turret.checkpoint.weight_files import USUAL_NAMES
from turret.errors import CheckpointError, listed

SHARD_BYTES = 5 * 10**9
_WRITTEN = "turret"  # in the metadata of each file of weights: the names of all files of its export
_NAME = re.compile(r"([^./\0][^/\0]*/)?\w[\w.-]*\.(json|safetensors)")  # at most one folder deep
_ADAPTER = "adapter_model.safetensors"
_ADVICE = "Export to a folder that you can write to"


class WeightFile(NamedTuple):
    tensors: dict[str, torch.Tensor]
    dtypes: dict[str, torch.dtype]  # in which to write each
    aliases: dict[str, str]  # further names of tensors, kept in the metadata as safetensors' `save_model` does

    def bytes_of(self, name: str) -> int:
        return self.tensors[name].numel() * self.dtypes[name].itemsize

    def only(self, names: list[str]) -> "WeightFile":
        tensors = {name: self.tensors[name] for name in names}
        return WeightFile(tensors, self.dtypes, {name: to for name, to in self.aliases.items() if to in tensors})


def _in_shards(whole: WeightFile) -> tuple[dict[str, WeightFile], dict[str, str]]:
    """Return a model's files of weights, and their index if there are several."""
    groups: list[list[str]] = []
    room = 0
    for name in whole.tensors:
        if (room := room - whole.bytes_of(name)) < 0 or not groups:
            groups.append([])
            room = SHARD_BYTES - whole.bytes_of(name)
        groups[-1].append(name)
    if len(groups) == 1:
        return {"model.safetensors": whole}, {}
    shards = {f"model-{at:05d}-of-{len(groups):05d}.safetensors": whole.only(each) for at, each in enumerate(groups, 1)}
    index = {
        "metadata": {"total_size": sum(map(whole.bytes_of, whole.tensors))},
        "weight_map": {name: file for file, shard in shards.items() for name in shard.tensors},
    }
    return shards, {"model.safetensors.index.json": json.dumps(index, indent=2) + "\n"}


def write(folder: Path, weights: dict[str, WeightFile], texts: dict[str, str]) -> None:
    """Write all files under other names first, so that a failure leaves the earlier export whole."""
    if "model.safetensors" in weights:
        weights, index = _in_shards(weights["model.safetensors"])
        texts = texts | index  # last, so that a loader finds the shards only when all are there
    if odd := [name for name in (*weights, *texts) if not _NAME.fullmatch(name)]:
        raise CheckpointError(f"Cannot export {listed(odd)}, which is no plain file name. Rename that adapter.")
    drafts = {name: folder / f"{name}{files.DRAFT}" for name in (*weights, *texts)}
    with files.writing(folder, _ADVICE, then="export again"), _locked(folder):
        earlier = _earlier_files(folder)
        _refuse_others(folder, {*drafts, *USUAL_NAMES} - {*earlier}, texts)
        try:
            for name, draft in drafts.items():
                draft.parent.mkdir(exist_ok=True)
                if name in weights:
                    _write_weights(draft, weights[name], [*drafts])
                else:
                    draft.write_text(texts[name])
                files.sync(draft)
            for name in sorted(earlier, key=lambda name: not name.endswith(".json")):  # the weights list the rest
                (folder / name).unlink(missing_ok=True)
            for name, draft in drafts.items():
                draft.replace(folder / name)
            files.sync(folder)
        finally:
            for draft in (*drafts.values(), *folder.glob(f"model*.safetensors{files.DRAFT}")):  # a killed export's too
                draft.unlink(missing_ok=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Let processes take turns, as when every rank of a job exports. Some mounts cannot lock a folder."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _earlier_files(folder: Path) -> set[str]:
    """Return the names of the files that an earlier export has written here."""
    found = set()
    for path in (*folder.glob("model*.safetensors"), *folder.glob(_ADAPTER), *folder.glob(f"*/{_ADAPTER}")):
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            names = json.loads(tensor_files.metadata_of(path)[_WRITTEN])
            if (own := str(path.relative_to(folder))) in names:
                found |= {own, *(name for name in names if _NAME.fullmatch(name) and name.endswith(".json"))}
    return found


def _refuse_others(folder: Path, names: set[str], texts: dict[str, str]) -> None:
    """Refuse to overwrite someone else's file, or to put weights beside others that a loader might take instead."""
    there = [name for name in sorted(names) if (folder / name).exists()]
    if others := [name for name in there if name not in texts or (folder / name).read_bytes() != texts[name].encode()]:
        raise CheckpointError(
            f"{folder} has {listed(others)}, which no export has written. Export to another folder, or delete that."
        )


def _write_weights(path: Path, file: WeightFile, all_names: list[str]) -> None:
    likes = {name: torch.empty_like(t, dtype=file.dtypes[name], device="meta") for name, t in file.tensors.items()}
    offsets = tensor_files.create(path, likes, file.aliases | {_WRITTEN: json.dumps(all_names)})
    with path.open("r+b") as opened:
        for name, offset in offsets.items():
            for chunk in tensor_files.chunks(file.tensors[name]):
                cast = chunk.to(file.dtypes[name])
                if cast.dtype is torch.float16 and cast.isinf().any() and (cast.isinf() != chunk.isinf()).any():
                    raise CheckpointError(f"`{name}` has values that are too large for float16. Use bfloat16.")
                tensor_files.write(opened.fileno(), offset, cast)
                offset += cast.nbytes
