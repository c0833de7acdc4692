"""Tensors as plain values, for the messages that workers exchange."""

import numpy as np
import torch

Packed = tuple[str, tuple[int, ...], bytes]


def pack(tensor: torch.Tensor) -> Packed:
    """A dense tensor as (dtype, shape, bytes)."""
    host = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    raw = host.as_strided((host.numel(),), (1,)).view(torch.uint8).numpy().tobytes()
    return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), raw


def unpack(packed: Packed) -> torch.Tensor:
    """A new tensor on the CPU, from what `pack` returned."""
    dtype, shape, raw = packed
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    if raw:
        tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(raw, np.uint8)
    return tensor
