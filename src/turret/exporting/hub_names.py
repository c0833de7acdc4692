"""The names under which transformers saves weights. It renames some and splits others, as it does fused experts."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from turret.torch_internals import storage_id


class View(NamedTuple):
    """Where a saved tensor lies within one of the model's, which is laid out row by row."""

    source: str
    shape: list[int]
    strides: list[int]
    offset: int


class _KeepingViews(TorchFunctionMode):
    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_copy = function in (torch.Tensor.contiguous, torch.Tensor.clone, torch.clone)
        return args[0] if is_copy else function(*args, **(kwargs or {}))


def views(model: nn.Module, blanks: Mapping[str, torch.Tensor]) -> dict[str, View]:
    """Return what `save_pretrained` would write in place of some of these tensors, which are on `meta`.

    If it would do more than rename, slice and transpose, return nothing: `from_pretrained` reads the model's names too.
    """
    names = {storage_id(blank.untyped_storage()): name for name, blank in blanks.items()}
    try:
        with _KeepingViews():
            saved = sys.modules["transformers.core_model_loading"].revert_weight_conversion(model, dict(blanks))
        return {
            name: View(names[storage_id(t.untyped_storage())], [*t.shape], [*t.stride()], int(t.storage_offset()))
            for name, t in saved.items()
            if t is not blanks.get(name)
        }
    except Exception:  # the function is not public, and its conversions are each model's own
        return {}
