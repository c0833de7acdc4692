"""The three parts of a checkpoint, each a tree in state.json whose tensors are in a safetensors file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from turret.checkpoint import codec, old_names, state_schema, tensor_files
from turret.checkpoint.checkpoints import MODEL, OPTIMIZER, OTHER, Saved
from turret.disk import scratch
from turret.errors import CheckpointError
from turret.strategies.released import is_released

_FILES = {"model": MODEL, "optimizer": OPTIMIZER, "state": OTHER}

TensorsByFile = dict[str, dict[str, torch.Tensor]]


class Encoded(NamedTuple):
    json: dict[str, Any]
    tensors: TensorsByFile


def encode_parts(parts: dict[str, Any]) -> Encoded:
    tensors: TensorsByFile = {file: {} for file in _FILES.values()}
    return Encoded({part: codec.encode(parts[part], "", tensors[file]) for part, file in _FILES.items()}, tensors)


def copies_of(tensors: TensorsByFile) -> TensorsByFile:
    """Copy the tensors to the host, so that training can go on while they are written."""
    return {file: {name: t.detach().to("cpu", copy=True) for name, t in own.items()} for file, own in tensors.items()}


def write_parts(tensors: TensorsByFile, folder: Path) -> list[tuple[torch.Tensor, str, int]]:
    """Write the files, and empty `tensors`. Return the released ones, with the file and offset that each is to fill."""
    released = []
    for file_name in list(tensors):
        own = tensors.pop(file_name)
        offsets = tensor_files.create(folder / file_name, own, {})
        with (folder / file_name).open("r+b") as file:
            for name, offset in sorted(offsets.items(), key=lambda item: item[1]):
                if is_released(tensor := own.pop(name)):
                    released.append((tensor, file_name, offset))
                else:
                    tensor_files.write(file.fileno(), offset, tensor)
    return released


def read_part(saved: Saved, part: str, stays: Callable[[str], bool] = lambda _: False) -> Any:
    """The part called "model", "optimizer" or "state", as it was saved.

    A large tensor is not copied out of the file if `stays` is true of its name there.
    """
    path = saved.path / _FILES[part]

    def tensor_named(name: str) -> torch.Tensor:
        tensor = tensors[name]
        return tensor if tensor.nbytes >= scratch.SMALLEST and stays(name) else tensor.clone()

    try:
        tensors = tensor_files.mapped(path)
        tree = codec.decode(saved.state[part], tensor_named)
        if old_names.are_in(saved.state[part]):
            old_names.rename(part, tree)
    except OSError as error:
        raise CheckpointError(f"Could not read {path}: {error}. A run that is going may have pruned it.") from error
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RuntimeError) as error:
        raise CheckpointError(f"Could not read `{part}` in {saved.path}: {error!r}. Use another checkpoint.") from error
    if part == "state":
        state_schema.check(tree, saved.path)
    return tree
