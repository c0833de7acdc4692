"""Tensors as plain values, for the messages that workers exchange."""

from typing import Any

import numpy as np
import torch

Packed = tuple[Any, ...]


def pack(tensor: torch.Tensor) -> Packed:
    """A dense tensor as (dtype, shape, bytes); a sparse one as (None, shape, indices, rows)."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        return None, tuple(tensor.shape), pack(tensor.indices()), pack(tensor.values())
    host = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    raw = host.as_strided((host.numel(),), (1,)).view(torch.uint8).numpy().tobytes()
    return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), raw


def unpack(packed: Packed, device: torch.device) -> torch.Tensor:
    """A new tensor from what `pack` returned."""
    dtype, shape, *data = packed
    if dtype is None:
        indices, rows = (unpack(part, device) for part in data)
        return torch.sparse_coo_tensor(indices, rows, shape, is_coalesced=True, check_invariants=False)
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    if data[0]:
        tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(data[0], np.uint8)
    return tensor.to(device)
