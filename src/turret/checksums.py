"""Checksums of tensors and of the trees that hold them.

Use `checksum`, unless the tensor may be sharded: then use `weighted_bits`. Checkpoints store the results of both,
so neither may change.
"""

import ctypes
import zlib
from typing import Any

import numpy as np
import torch
from torch import nn

from turret.objects.trees import branches
from turret.tensors import SAME_SIZE_INTEGERS, is_dense, on_host
from turret.wrapped import is_wrapper, parts


def _sum_of_bits(tensor: torch.Tensor) -> torch.Tensor:
    """Return the sum of a tensor's bits, which `checksum` uses on a GPU since that has no kernel for a CRC."""
    words = tensor.detach().reshape(-1).view(SAME_SIZE_INTEGERS[min(tensor.element_size(), 4)])
    return torch.stack([piece.sum() for piece in words.split(1 << 22)]).sum()


def checksum(value: Any) -> int:
    """The checksum of the tensors, arrays, numbers and strings in a tree. Other objects do not count."""
    if isinstance(value, torch.Tensor):
        if is_wrapper(value):
            return checksum(parts(value))
        if value.layout != torch.strided or value.is_quantized or value.is_meta or not value.numel():
            return checksum(value.coalesce().values()) if value.is_sparse else 0
        if not value.is_cpu:
            return int(_sum_of_bits(value))
        packed = value.detach().resolve_conj().resolve_neg().contiguous()  # `.numpy()` would freeze its storage
        return zlib.crc32((ctypes.c_ubyte * packed.nbytes).from_address(packed.data_ptr()))
    if isinstance(value, np.ndarray | np.generic):
        return 0 if value.dtype.hasobject else zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    if type(value) is tuple and set(map(type, value)) == {int}:  # such as the state of `random`
        return zlib.crc32(repr(value).encode())
    if found := branches(value):
        return zlib.crc32(repr(checksums(found[1])).encode())
    return zlib.crc32(ascii(value).encode()) if isinstance(value, int | float | str | bytes) else 0


def sampled_checksum(tree: Any) -> int:
    """A `checksum` that reads only some thousand elements of each tensor, from all over it."""
    if isinstance(tree, torch.Tensor):
        is_read = is_dense(tree) and tree.is_cpu and not is_wrapper(tree)
        return (
            checksum(tree.reshape(-1)[:: (tree.numel() >> 11) | 1] if tree.numel() > 4096 else tree) if is_read else 0
        )
    found = branches(tree)
    return checksum(tuple(map(sampled_checksum, found[1])) if found else tree)


def weighted_bits(values: torch.Tensor, positions: int | torch.Tensor = 0) -> torch.Tensor:
    """Σ bits · (2 · position + 1) modulo 2⁶⁴: a checksum that is the same on any device, and adds up over pieces.

    `positions` gives each element's place in the whole tensor, or the first one's. Elements have at most 8 bytes.
    """
    words = values.detach().reshape(-1).view(SAME_SIZE_INTEGERS[values.element_size()])
    total, size = words.new_zeros((), dtype=torch.int64), 1 << (16 if words.is_cpu else 20)
    for start in range(0, len(words), size):
        piece = words[start : start + size]
        if isinstance(positions, torch.Tensor):
            odd = 2 * positions[start : start + size].to(words.device) + 1
        else:
            first = 2 * (positions + start) + 1
            odd = torch.arange(first, first + 2 * len(piece), 2, device=words.device)
        total += odd.mul_(piece ^ (piece >> 32) if piece.element_size() == 8 else piece).sum()  # high bits count too
    return total


def queued_checksums(values: list[Any]) -> list[Any]:
    """Return each value's `checksum`. For a tensor on a GPU it is a tensor too, so the host does not wait."""
    on_gpu = [type(v) in (torch.Tensor, nn.Parameter) and v.is_cuda and not v.is_sparse and v.numel() for v in values]
    return [_sum_of_bits(value) if there else checksum(value) for value, there in zip(values, on_gpu, strict=True)]


def checksums(values: list[Any]) -> list[int]:
    """Return each value's `checksum`, waiting only once for all the tensors that are on a GPU."""
    return on_host(queued_checksums(values))
