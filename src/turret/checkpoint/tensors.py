"""The three parts of a checkpoint, each a tree in state.json whose tensors are in a safetensors file."""

import errno
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from turret.checkpoint import codec, old_names, state_schema
from turret.checkpoint.checkpoints import MODEL, OPTIMIZER, OTHER, Saved
from turret.errors import CheckpointError

_FILES = {"model": MODEL, "optimizer": OPTIMIZER, "state": OTHER}


def copy_parts(parts: dict[str, Any]) -> tuple[dict[str, Any], Callable[[Path], None]]:
    """The parts' JSON, and a function that writes copies of their tensors, taken now, into a folder."""
    tensors: dict[str, dict[str, torch.Tensor]] = {part: {} for part in _FILES}
    trees = {part: codec.encode(parts[part], "", tensors[part]) for part in _FILES}

    def write(folder: Path) -> None:
        for part, name in _FILES.items():
            try:
                save_file(tensors.pop(part), folder / name, {"format": "pt"})
            except SafetensorError as error:
                found = re.search(r"os error (\d+)", str(error))
                number = int(found[1]) if found else errno.EIO
                raise OSError(number, os.strerror(number) if found else str(error)) from error
            with suppress(OSError):  # some mounts have no modes
                (folder / name).chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask

    return trees, write


def read_part(saved: Saved, part: str) -> Any:
    """The part called "model", "optimizer" or "state", as it was saved."""
    path = saved.path / _FILES[part]
    try:
        tensors = load_file(path)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Could not read {path}: {error}. A run that is going may have pruned it.") from error
    try:
        tree = codec.decode(saved.state[part], tensors)
        if old_names.are_in(saved.state[part]):
            old_names.rename(part, tree)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RuntimeError) as error:
        raise CheckpointError(f"Could not read `{part}` in {saved.path}: {error!r}. Use another checkpoint.") from error
    if part == "state":
        state_schema.check(tree, saved.path)
    return tree
