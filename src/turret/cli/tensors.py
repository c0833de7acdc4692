"""Compare two safetensors files without torch. The library's NumPy reader lacks bfloat16."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from turret.checkpoint.checkpoints import DamagedError

_TYPES = {"BOOL": "u1", "F16": "<f2", "F32": "<f4", "F64": "<f8"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)
}


class _Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    bytes: np.ndarray

    def values(self) -> np.ndarray | None:
        if self.dtype == "BF16":  # the upper half of a float32
            return (self.bytes.view("<u2").astype(np.uint32) << 16).view(np.float32)
        return self.bytes.view(_TYPES[self.dtype]) if self.dtype in _TYPES else None


def _read(path: Path) -> dict[str, _Tensor]:
    try:
        safe_open(path, "numpy")  # the library checks each dtype, shape and offset
    except SafetensorError as error:
        raise DamagedError(f"{path} is damaged: {error}.") from error
    content = np.memmap(path, np.uint8, "r")
    start = 8 + int.from_bytes(bytes(content[:8]), "little")
    header: dict[str, Any] = json.loads(bytes(content[8:start]))
    header.pop("__metadata__", None)
    return {
        name: _Tensor(entry["dtype"], tuple(entry["shape"]), content[start:][slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }


def differences(one: Path, other: Path) -> Iterator[tuple[str, str]]:
    """Yield the name of each tensor whose bits differ, with a description of the difference."""
    firsts, seconds = _read(one), _read(other)
    for name in firsts | seconds:
        first, second = firsts.get(name), seconds.get(name)
        if first is None or second is None:
            yield name, f"only in the {'second' if first is None else 'first'} run"
        elif first[:2] != second[:2]:
            yield name, f"{first.dtype} {first.shape} against {second.dtype} {second.shape}"
        elif not np.array_equal(first.bytes, second.bytes):
            yield name, _distance(first, second)


def _distance(first: _Tensor, second: _Tensor) -> str:
    one, other = first.values(), second.values()
    if one is None or other is None:
        return "differs"
    unequal = one.view(f"u{one.itemsize}") != other.view(f"u{one.itemsize}")
    with np.errstate(invalid="ignore"):
        largest = np.abs(one[unequal].astype(np.float64) - other[unequal]).max()
    return f"{np.count_nonzero(unequal):,} of {one.size:,} values differ, by up to {largest:.3g}"
