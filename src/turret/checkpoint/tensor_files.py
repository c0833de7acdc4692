"""safetensors files that may be larger than memory. The library can neither write one in parts, nor map one that large.

A file is the length of a header, that header in JSON, and then each tensor's elements, row by row.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from turret.distributed.transport.memory import map_file
from turret.distributed.transport.shared_pool import bytes_at
from turret.objects.aliases import storage_of

METADATA = "__metadata__"
_CHUNK = 1 << 22  # elements that are copied at once
_LONGEST_HEADER = 100 << 20  # as in the library


class _Kind(NamedTuple):
    name: str
    packed: int  # how many of the format's elements one of torch's holds


def _header_in(content: Any) -> tuple[dict[str, Any], int]:
    start = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8 : min(start, _LONGEST_HEADER)]), start


@cache
def _kinds() -> dict[torch.dtype, _Kind]:
    """Ask the library for its name of each dtype that it can store."""
    kinds = {}
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype) and not value.is_complex}:
        with suppress(KeyError, RuntimeError, SafetensorError, ValueError, TypeError):
            if str(dtype).startswith(("torch.qint", "torch.quint")):
                continue
            load(content := save({"": torch.empty(2, dtype=dtype, device="cpu")}))
            entry = _header_in(content)[0][""]
            kinds[dtype] = _Kind(entry["dtype"], entry["shape"][0] // 2)
    return kinds


def can_hold(dtype: torch.dtype) -> bool:
    """A complex tensor is stored as `torch.view_as_real` gives it."""
    return dtype.is_complex or dtype in _kinds()


def create(path: Path, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> dict[str, int]:
    """Make a file for tensors of these shapes and dtypes, and return the offset at which to `write` each."""
    header: dict[str, Any] = {METADATA: {"format": "pt", **metadata}}
    reals, end = {name: tensor.dtype.to_real() for name, tensor in tensors.items()}, 0
    for name in sorted(tensors, key=lambda name: (-reals[name].itemsize, name)):  # so that each is aligned
        kind, shape = _kinds()[reals[name]], [*tensors[name].shape, *[2] * tensors[name].is_complex()]
        shape[-1:] = [size * kind.packed for size in shape[-1:]]
        header[name] = {"dtype": kind.name, "shape": shape, "data_offsets": [end, end := end + tensors[name].nbytes]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return {name: 8 + len(text) + header[name]["data_offsets"][0] for name in tensors}


def chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield a tensor's elements row by row, on the host, some millions at a time."""
    flat = tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg().contiguous().view(-1)
    for start in range(0, len(flat), _CHUNK):
        yield flat[start : start + _CHUNK].cpu()


def write(descriptor: int, offset: int, tensor: torch.Tensor) -> None:
    for chunk in chunks(tensor):
        rest = bytes_at(chunk.data_ptr(), chunk.nbytes).data
        while rest:
            written = os.pwrite(descriptor, rest, offset)
            rest, offset = rest[written:], offset + written


def metadata_of(path: Path) -> dict[str, str]:
    with map_file(str(path), private=True) as content:
        return dict(_header_in(content)[0].get(METADATA) or {})


def mapped(path: Path) -> dict[str, torch.Tensor]:
    """Return a file's tensors, which take no memory until they are changed. No change reaches the file."""
    content = map_file(str(path), private=True)
    header, start = _header_in(content)
    dtypes = {kind.name: (dtype, kind.packed) for dtype, kind in _kinds().items()}
    tensors = {}
    for name in header.keys() - {METADATA}:
        (dtype, packed), shape = dtypes[header[name]["dtype"]], header[name]["shape"]
        first, end = header[name]["data_offsets"]
        if first == end:
            flat = torch.empty(0, dtype=dtype, device="cpu")
        else:
            flat = torch.frombuffer(content, dtype=dtype, count=(end - first) // dtype.itemsize, offset=start + first)
        vars(flat.untyped_storage())["is_mapped"] = True
        tensors[name] = flat.view([*shape[:-1], *(size // packed for size in shape[-1:])]).detach()
    return tensors


def is_mapped(tensor: torch.Tensor) -> bool:
    """Whether this tensor still lies in a file that `mapped` has opened."""
    return storage_of(tensor) is not None and "is_mapped" in vars(tensor.untyped_storage())
