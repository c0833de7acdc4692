"""What a checkpoint records for an export, which has no model to ask: tied weights, configurations and adapters.

The record is JSON. Its "parts" has an entry for each model of transformers or peft, by its name within the whole.
"""

import json
import sys
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, TypedDict

import torch
from torch import nn

from turret.credentials import masked
from turret.exporting import hub_names
from turret.tensors import plain_name
from turret.torch_internals import as_plain_tensors

Tensors = Mapping[str, torch.Tensor]


class Part(TypedDict, total=False):
    texts: dict[str, str]  # by file name, such as config.json
    retied: list[str]  # the weights that `from_pretrained` ties to others, and so does not look for
    views: dict[str, hub_names.View]  # by its name in the file: each tensor that is saved in place of the model's own
    adapters: dict[str, dict[str, str]]  # by file name: each weight's name in the part, by its name in the file
    problem: str  # why it cannot be exported


class Layout(TypedDict):
    tied: dict[str, str]  # each further name of a weight, with its first
    parts: dict[str, Part]


def _tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    return {plain_name(name): tensor for name, tensor in named}


def record(model: nn.Module, trained: Collection[int]) -> Layout:
    """Describe a model, whose weights may be sharded. `trained` has the `id` of each one that may have changed."""
    firsts: dict[int, str] = {}
    tied = {name: first for name, t in _tensors_of(model).items() if (first := firsts.setdefault(id(t), name)) != name}
    parts: dict[str, Part] = {}
    adapted: list[str] = []
    pretrained = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    for path, module in model.named_modules(remove_duplicate=False):
        name = plain_name(path)
        is_inner = any(not owner or f"{name}.".startswith(f"{owner}.") for owner in adapted)
        try:
            with as_plain_tensors(), warnings.catch_warnings(action="ignore"):
                if not is_inner and has_adapters(module):
                    adapted.append(name)
                    parts[name] = _adapters(module, trained)
                elif isinstance(module, pretrained) and name not in adapted:
                    parts[name] = _pretrained(module)
        except Exception as error:  # which must not cost the checkpoint
            parts[name] = {"problem": masked(f"describing it raised {type(error).__name__}: {error}")}
    return {"tied": tied, "parts": parts}


def _text(settings: Any) -> str:
    plain = json.loads(settings if isinstance(settings, str) else json.dumps(settings, default=sorted))
    return json.dumps(masked(plain), indent=2, sort_keys=True) + "\n"


def _pretrained(model: Any) -> Part:
    if _has_adapter_layers(model):
        return {"problem": "it has an adapter's layers within it, which from_pretrained would not load"}
    if getattr(model.config, "quantization_config", None):
        return {"problem": "it is quantised"}
    config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
    texts = {"config.json": _text(config)}
    if model.can_generate() and model.generation_config:
        texts["generation_config.json"] = _text(model.generation_config.to_json_string())
    own, ties = _tensors_of(model), getattr(model, "all_tied_weights_keys", {})
    retied = [name for name, to in ties.items() if name in own and own[name] is own.get(to)]
    blanks = _blanks({name: tensor for name, tensor in own.items() if name not in retied})
    return {"texts": texts, "retied": retied, "views": hub_names.views(model, blanks)}


def _blanks(tensors: Tensors) -> dict[str, torch.Tensor]:
    return {name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for name, tensor in tensors.items()}


def _has_adapter_layers(model: nn.Module) -> bool:
    kind = getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTunerLayer", None)
    return kind is not None and any(isinstance(module, kind) for module in model.modules())


def has_adapters(module: nn.Module) -> bool:
    """Whether this is a `PeftModel`, or a model into which adapters have been injected."""
    kind = getattr(sys.modules.get("peft"), "PeftModel", ())
    return isinstance(module, kind) or ("peft_config" in vars(module) and _has_adapter_layers(module))


def _adapters(model: Any, trained: Collection[int]) -> Part:
    """peft picks and names an adapter's weights. Whatever else the run has changed is added, or it would be lost."""
    peft, own = sys.modules["peft"], _tensors_of(model)
    prefix = "" if isinstance(model, peft.PeftModel) else "base_model.model."
    blanks, base = _blanks(own), type(model if prefix else model.get_base_model())
    names = {id(blank): name for name, blank in blanks.items()}
    part: Part = {"texts": {}, "adapters": {}}
    for adapter, config in model.peft_config.items():
        options = {"adapter_name": adapter, "save_embedding_layers": _has_new_words(model, config)}
        picked = {} if config.is_prompt_learning else peft.get_peft_model_state_dict(model, dict(blanks), **options)
        if not picked or not all(id(each) in names for each in picked.values()):
            return {"problem": f"peft computes the weights that it saves for the adapter `{adapter}`"}
        folder = "" if adapter == "default" or len(model.peft_config) == 1 else f"{adapter}/"
        by_class = None if config.task_type else {"base_model_class": base.__name__, "parent_library": base.__module__}
        settings = config.to_dict() | {"inference_mode": True, "auto_mapping": by_class}
        part["texts"][f"{folder}adapter_config.json"] = _text(settings)
        part["adapters"][f"{folder}adapter_model.safetensors"] = {prefix + k: names[id(v)] for k, v in picked.items()}
    taken = {id(own[name]) for each in part["adapters"].values() for name in each.values()}
    norms = (module for module in model.modules() if getattr(module, "track_running_stats", False))
    changed = {*trained, *(id(buffer) for norm in norms for buffer in norm.buffers())} - taken
    for each in part["adapters"].values():
        each.update({prefix + name: name for name, tensor in own.items() if id(tensor) in changed})
    return part


def _has_new_words(model: Any, adapter_config: Any) -> bool:
    """Whether the embeddings have been resized. peft's own test would ask the Hub, at every save."""
    with suppress(Exception):  # the base is no model of transformers, or has no files
        base = type(model.config).from_pretrained(adapter_config.base_model_name_or_path or "-", local_files_only=True)
        return bool(base.get_text_config().vocab_size != model.config.get_text_config().vocab_size)
    return False
