"""Pack a value with any number of parts into two tensors, since a checkpoint's JSON and headers are limited in size."""

import json
from typing import Any

import numpy as np
import torch

from turret.checkpoint import codec

Packed = dict[str, torch.Tensor]


def pack(value: Any, name: str) -> Packed:
    """Raise, as `codec.encode` does, if a checkpoint cannot hold the value."""
    tensors: dict[str, torch.Tensor] = {}
    tree = codec.encode(value, name, tensors)
    plain = [each.detach().cpu().resolve_conj().resolve_neg() for each in tensors.values()]
    plain = [torch.view_as_real(each) if each.is_complex() else each for each in plain]
    forms = [
        (key, str(each.dtype).removeprefix("torch."), each.shape) for key, each in zip(tensors, plain, strict=True)
    ]
    raw = [each.new_empty(each.numel()).copy_(each.reshape(-1)).view(torch.uint8) for each in plain]
    text = bytearray(json.dumps([tree, forms], separators=(",", ":")).encode())
    data = torch.cat(raw) if raw else torch.empty(0, dtype=torch.uint8, device="cpu")
    return {"json": torch.from_numpy(np.frombuffer(text, np.uint8)), "bytes": data}


def unpack(packed: Packed) -> Any:
    tree, forms = json.loads(packed["json"].numpy().tobytes())
    tensors, at = {}, 0
    for key, dtype, shape in forms:
        tensors[key] = tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        tensor.view(-1).view(torch.uint8).copy_(packed["bytes"][at : (at := at + tensor.nbytes)])
    return codec.decode(tree, tensors.__getitem__)
