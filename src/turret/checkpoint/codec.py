"""Python values as JSON and named tensors. Types that JSON would lose are tagged; nothing is pickled."""

import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch

from turret import torch_internals, wrapped
from turret.checkpoint import tensor_files
from turret.errors import CheckpointError
from turret.objects import opaque

_TAG = "$"
_DEPTH = 60
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, set, dict)}  # of a defaultdict


def check(value: Any, name: str) -> None:
    """Refuse a value that a checkpoint cannot hold."""
    encode(value, name, {})


def encode(value: Any, name: str, tensors: dict[str, torch.Tensor], depth: int = 0) -> Any:
    """The JSON form of `value`. Its tensors, not copied, go into `tensors`, under names that begin with `name`."""
    kind = type(value)
    if depth > _DEPTH:
        raise CheckpointError(f"`{name[:80]}` is nested more than {_DEPTH} deep, or holds itself. Keep it flatter.")
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {_TAG: "float", "value": str(value)}
    if isinstance(value, torch.Tensor):
        return _encode_tensor(value, name, tensors)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        form = {"dtype": value.dtype.str, "shape": list(value.shape), "scalar": isinstance(value, np.generic)}
        raw = torch.from_numpy(np.frombuffer(bytearray(value.tobytes()), np.uint8))
        return {_TAG: "numpy", **form, "bytes": _encode_tensor(raw, name, tensors)}
    if isinstance(value, torch.dtype | torch.device | bytes):
        text = value.hex() if isinstance(value, bytes) else str(value).removeprefix("torch.")
        return {_TAG: kind.__name__, "value": text}
    if kind in (date, datetime):
        return {_TAG: kind.__name__, "value": value.isoformat()}
    if kind is timedelta:
        return {_TAG: "timedelta", "value": value // timedelta(microseconds=1)}
    if isinstance(value, Path):
        return {_TAG: "path", "value": str(value)}
    if kind in opaque.GENERATORS:
        form = {"kind": opaque.GENERATORS.index(kind), "device": str(getattr(value, "device", "cpu"))}
        return {_TAG: "generator", **form, "state": encode(opaque.state(value), name, tensors, depth + 1)}
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        items = encode(dict(value), name, tensors, depth)
        return {_TAG: "defaultdict", "factory": value.default_factory.__name__, "items": items}
    if kind is dict and all(type(key) is str and key != _TAG for key in value):
        return {key: encode(item, f"{name}/{key}".removeprefix("/"), tensors, depth + 1) for key, item in value.items()}
    if isinstance(value, dict):
        pairs = [
            [encode(key, name, tensors), encode(item, f"{name}/{key}", tensors, depth + 1)]
            for key, item in value.items()
        ]
        return {_TAG: next(tag for tag, base in _MAPPINGS.items() if isinstance(value, base)), "items": pairs}
    if kind is list or kind is deque or kind in _SEQUENCES.values():
        items = [encode(item, f"{name}/{at}", tensors, depth + 1) for at, item in enumerate(value)]
        if kind is deque:
            return {_TAG: "deque", "items": items, "maxlen": value.maxlen}
        return (
            items if kind is list else {_TAG: next(t for t, base in _SEQUENCES.items() if base is kind), "items": items}
        )
    raise CheckpointError(
        f"`{name}` is a {kind.__name__}, which a checkpoint cannot hold, since it holds no pickles. It takes "
        "numbers, strings, tensors, arrays, and lists, tuples and dicts of those. Convert it to such values."
    )


def _encode_tensor(tensor: torch.Tensor, name: str, tensors: dict[str, torch.Tensor]) -> Any:
    if wrapped.is_wrapper(tensor):
        form: dict[str, Any] = {
            "class": wrapped.class_name(type(tensor)),
            "shape": list(tensor.shape),
            "strides": list(tensor.stride()),
        }
        own = encode({"dtype": tensor.dtype, "attributes": wrapped.attributes(tensor)}, name, tensors)
        return {_TAG: "wrapper", **form, **own}
    if tensor.is_meta or tensor.is_nested or not (tensor.is_quantized or tensor_files.can_hold(tensor.dtype)):
        kind = "on the meta device" if tensor.is_meta else "nested" if tensor.is_nested else f"of {tensor.dtype}"
        raise CheckpointError(
            f"The tensor `{name}` is {kind}, which a checkpoint cannot hold. Have that `state_dict()` return an "
            "ordinary tensor, such as its bytes."
        )
    if tensor.layout != torch.strided:
        sparse = tensor.detach().to_sparse()
        indices, values = torch_internals.sparse_parts(sparse)  # uncoalesced, to keep the rounding
        parts = {"indices": indices, "values": values}
        form = {"shape": list(tensor.shape), "coalesced": sparse.is_coalesced(), "layout": str(tensor.layout)[6:]}
        return {_TAG: "sparse", **form, **encode(parts, name, tensors)}
    if tensor.is_quantized:
        by_channel = tensor.qscheme() not in (torch.per_tensor_affine, torch.per_tensor_symmetric)
        scale = (
            [tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points(), tensor.q_per_channel_axis()]
            if by_channel
            else [tensor.q_scale(), tensor.q_zero_point()]
        )
        return {_TAG: "quantized", **encode({"integers": tensor.int_repr(), "scale": scale}, name, tensors)}
    while name in tensors:
        name += "'"
    tensors[name] = tensor
    return {_TAG: "complex" if tensor.is_complex() else "tensor", "name": name}


def decode(value: Any, tensor_named: Callable[[str], torch.Tensor]) -> Any:
    """The inverse of `encode`."""
    if isinstance(value, list):
        return [decode(item, tensor_named) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {key: decode(item, tensor_named) for key, item in value.items()}
    match tag := fields.get(_TAG):
        case None:
            return fields
        case "tensor" | "complex":
            tensor = tensor_named(fields["name"])
            return torch.view_as_complex(tensor) if tag == "complex" else tensor
        case "wrapper":
            if not (kind := wrapped.loaded_class(fields["class"])):
                raise CheckpointError(
                    f"The checkpoint holds a {fields['class']}, and loading imports nothing. Import that class first."
                )
            return wrapped.build(kind, fields["shape"], fields["strides"], fields["dtype"], fields["attributes"])
        case "sparse":
            tensor = torch.sparse_coo_tensor(
                fields["indices"],
                fields["values"],
                fields["shape"],
                is_coalesced=fields["coalesced"],
                check_invariants=True,
            )
            return tensor.to_sparse_csr() if fields["layout"] == "sparse_csr" else tensor
        case "quantized" if len(fields["scale"]) == 3:
            return torch_internals.make_per_channel_quantized(fields["integers"], *fields["scale"])
        case "quantized":
            return torch_internals.make_per_tensor_quantized(fields["integers"], *fields["scale"])
        case "numpy":
            array = np.frombuffer(bytearray(fields["bytes"].numpy()), fields["dtype"]).reshape(fields["shape"])
            return array[()] if fields["scalar"] else array
        case "float":
            return float(fields["value"])
        case "bytes":
            return bytes.fromhex(fields["value"])
        case "date" | "datetime":
            return (date if tag == "date" else datetime).fromisoformat(fields["value"])
        case "timedelta":
            return timedelta(microseconds=fields["value"])
        case "path":
            return Path(fields["value"])
        case "defaultdict":
            return defaultdict(_FACTORIES[fields["factory"]], fields["items"])
        case "generator":
            return opaque.new_generator(fields["kind"], fields["device"], fields["state"])
        case "device":
            return torch.device(fields["value"])
        case "dtype":
            return {str(d): d for d in vars(torch).values() if isinstance(d, torch.dtype)}["torch." + fields["value"]]
        case "deque":
            return deque(fields["items"], fields["maxlen"])
        case _ if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(fields["items"]))
    return _SEQUENCES[tag](fields["items"])
