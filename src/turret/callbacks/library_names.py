"""transformers and peft save some weights under other names, or in other forms, than their models have."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from turret.errors import CheckpointError


def of_adapter(model: nn.Module, found: Mapping[str, Any], own: Mapping[str, Any]) -> Mapping[str, Any]:
    """Put the name of peft's active adapter back into the names from which `save_pretrained` has taken it."""
    adapter = getattr(model, "active_adapter", None)
    if not isinstance(adapter, str):
        return found
    names = {
        f"{name}.".replace(f".modules_to_save.{adapter}.", ".").replace(f".{adapter}.", ".")[:-1]: name for name in own
    }
    return {name if name in own else names.get(name, name): value for name, value in found.items()}


def converted(model: nn.Module, folder: Path) -> Mapping[str, Any] | None:
    """Return the weights as transformers loads them, if `folder` has an unquantised model of this one's type."""
    try:
        config = dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    is_known = type(model).__module__.startswith("transformers.") and "quantization_config" not in config
    if not is_known or config.get("model_type") != getattr(model.config, "model_type", ""):
        return None
    kind: Any = type(model)
    try:
        twin, report = kind.from_pretrained(folder, output_loading_info=True, local_files_only=True)
    except Exception as error:
        raise CheckpointError(f"{kind.__name__}.from_pretrained cannot load {folder}: {error}") from error
    return {name: tensor for name, tensor in twin.state_dict().items() if name not in report["missing_keys"]}
