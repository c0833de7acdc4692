"""Parameters that a checkpoint leaves out, because the script has them: each is known by its fingerprint."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from turret import quantised
from turret.checksums import weighted_bits
from turret.errors import CheckpointError, listed
from turret.tensors import on_host, plain_name
from turret.wrapped import is_wrapper


def fingerprint(like: torch.Tensor, bits: int) -> str:
    """Format a tensor's fingerprint from its dtype, its shape and `bits`, its `weighted_bits`."""
    return f"{str(like.dtype).removeprefix('torch.')}{list(like.shape)} {bits % 2**64:016x}"


def has_fingerprint(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) or (
        quantised.is_quantised(tensor) and not is_wrapper(tensor)
    )
    return is_plain and not tensor.is_meta and tensor.element_size() <= 8


def fingerprints(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    bits = on_host([weighted_bits(tensor) for tensor in tensors.values()])
    return dict(zip(tensors, map(fingerprint, tensors.values(), bits), strict=True))


def matching(left_out: Mapping[str, str], tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the `tensors` whose fingerprint matches the one that a checkpoint left out under the same name."""
    found = fingerprints({name: t for name, t in tensors.items() if name in left_out and has_fingerprint(t)})
    return {name: tensors[name].detach() for name in found if found[name] == left_out[name]}


def from_script(
    left_out: Mapping[str, str], model: nn.Module, origin: Path, spares: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Return the tensors that the checkpoint at `origin` left out, taken from the model or else from `spares`."""
    own: dict[str, torch.Tensor] = {plain_name(name): p for name, p in model.named_parameters(remove_duplicate=False)}
    own |= quantised.tensors(model) if left_out else {}
    found = matching(left_out, own)
    found |= matching(left_out, {name: tensor for name, tensor in spares.items() if name not in found})
    if wrong := [name for name in left_out if name not in found]:
        first = wrong[0]
        has = (
            fingerprints({first: own[first]})[first]
            if first in own and has_fingerprint(own[first])
            else "absent or on the meta device"
        )
        raise CheckpointError(
            f"{origin} leaves out the frozen weights, and this model's differ in {listed(wrong)}: the first was "
            f"{left_out[first]}, and here it is {has}. Build the model anew as that run did, with the same pretrained "
            "weights, dtype and seed. If that cannot be done, callbacks.Restore takes the trained weights into a new "
            "run. Nothing has been changed."
        )
    return found
