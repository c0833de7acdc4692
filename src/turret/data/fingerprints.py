"""Summarise some examples in a few numbers, which tell other data from the same data but do not give it away.

Whole numbers, such as labels and tokens, have to be equal. Floats and pixels only have to be close, since decoders
differ. Of a string that looks like a path, only the last part counts, since the rest depends on the machine.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np
import torch

from turret.checksums import checksum
from turret.objects.trees import branches
from turret.tensors import is_dense

Summary = dict[str, Any]  # of one field
Fingerprint = dict[str, Summary]  # by the field's path

_ELEMENTS, _ROWS = 1 << 17, 4096  # a larger field is sampled, by at most so many rows
_TOLERANCE = 0.03  # of the values' standard deviation. Two JPEG decoders differ by about half as much.
_PROJECTIONS = 4


def spread(length: int, count: int) -> list[int]:
    """Return up to `count` indices, evenly spaced from the first to the last."""
    return sorted({at * (length - 1) // (count - 1) for at in range(count)}) if length > count else list(range(length))


def _leaves(tree: Any, path: str, is_top: bool) -> Iterator[tuple[str, Any]]:
    """Yield each array, number and string with its path. The items of an inner list all count as one field."""
    if isinstance(tree, torch.Tensor | np.ndarray | np.generic | Real | str):
        yield path, tree
    elif isinstance(tree, list) and not is_top:
        for at in spread(len(tree), _ROWS if tree and isinstance(tree[0], Real | str) else 64):
            yield from _leaves(tree[at], path, False)
    elif found := branches(tree):
        for key, child in zip(found[0], found[1], strict=True):
            yield from _leaves(child, f"{path}[{key!r}]", False)


def _values(leaf: Any) -> np.ndarray[Any, Any]:
    """Return a flat array of a leaf's values, or of those in some of its rows."""
    if isinstance(leaf, torch.Tensor) and (type(leaf) is not torch.Tensor or not is_dense(leaf) or leaf.is_quantized):
        return np.zeros(0)
    if (size := math.prod(getattr(leaf, "shape", ()))) > _ELEMENTS:
        leaf = leaf[spread(len(leaf), min(max(_ELEMENTS * len(leaf) // size, 8), _ROWS))]
        leaf = leaf.reshape(-1)[:: (math.prod(leaf.shape) // (2 * _ELEMENTS)) | 1]
    if isinstance(leaf, torch.Tensor):
        leaf = leaf.detach().to("cpu", torch.float64 if leaf.is_floating_point() else None, copy=True).numpy(force=True)
    return np.asarray(leaf).reshape(-1)


def _portable(text: str) -> str:
    is_path = "/" in text and "\n" not in text and (text.startswith("/") or " " not in text)
    return text.partition("?")[0].rpartition("/")[2] if is_path else text


def _summary(values: np.ndarray[Any, Any], columns: int) -> Summary:
    """In a table with several `columns`, what counts is how the values vary within each."""
    numbers = np.nan_to_num(values.real.astype(np.float64), nan=0, posinf=0, neginf=0).clip(-1e100, 1e100)
    bits = np.arange(1, len(numbers) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    signs = [1.0 - 2.0 * ((bits >> np.uint64(63 - at)) & np.uint64(1)) for at in range(_PROJECTIONS)]
    table = numbers.reshape(-1, columns if len(numbers) % columns == 0 and len(numbers) >= 8 * columns else 1)
    # A projection changes by about the norm of the change in the values.
    slack = math.sqrt(len(numbers)) * (_TOLERANCE * math.sqrt(table.var(0).mean()) + 1e-6 * np.abs(numbers).mean())
    summary = {
        "size": len(numbers),
        "projections": [float((each * numbers).sum()) for each in signs],
        "slack": float(slack),
    }
    is_whole = values.dtype.kind in "biu" and values.dtype != np.uint8
    return summary | ({"checksum": checksum(values.astype("<i8"))} if is_whole else {})


def of(examples: Any) -> Fingerprint:
    """Return the fingerprint of a batch, or of a tuple or dict of entire fields."""
    numbers, texts = defaultdict[str, list[Any]](list), defaultdict[str, list[str]](list)
    columns: dict[str, int] = {}
    for path, leaf in _leaves(examples, "", True):
        values = _values(leaf)
        if values.dtype.kind in "biufc" and len(values):
            numbers[path].append(values)
            columns[path] = leaf.shape[1] if getattr(leaf, "ndim", 0) == 2 else 1
        elif values.dtype.kind in "UO":
            texts[path] += [_portable(each) for each in values.tolist() if isinstance(each, str)]
    found: Fingerprint = {path: {"size": len(own), "checksum": checksum(own)} for path, own in texts.items()}
    return found | {path: _summary(np.concatenate(own), columns[path]) for path, own in numbers.items()}


def _is_close(one: Summary, other: Summary) -> bool:
    if one["size"] != other["size"]:
        return False
    if "checksum" in one and "checksum" in other:
        return bool(one["checksum"] == other["checksum"])
    if "projections" not in one or "projections" not in other:
        return False
    return bool(math.dist(one["projections"], other["projections"]) <= math.sqrt(_PROJECTIONS) * one["slack"])


def differing(one: Fingerprint, other: Fingerprint) -> set[str]:
    """Return the paths of the fields that both have, with different values."""
    return {path for path in one.keys() & other.keys() if not _is_close(one[path], other[path])}
