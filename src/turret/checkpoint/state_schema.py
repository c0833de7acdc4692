"""Check the values in a checkpoint's state that are used only once training has begun, where no error would name it."""

from pathlib import Path
from typing import Any

from turret.errors import CheckpointError

_COUNT = object()
_POSITION = {"passes": _COUNT, "batches": _COUNT, "skipped": _COUNT, "streams": {int: dict}}
_ROUND = {"number": _COUNT, "step": _COUNT, "metrics": {str: float}, "position": _POSITION}
# A dict with a type for its only key stands for any number of such items, and a list for any number of its item.
_SCHEMA = {
    "epochs": _COUNT,
    "examples": _COUNT,
    "started": [str],
    "finished_updates": [{str: float}],
    "positions": {str: _POSITION | {"round": _ROUND}},
    "carried": {"tree": {str: {int: dict}}},
    "scalings": {str: {"scale": float, "unit": float, "calm": _COUNT}},
    "given": {str: {int: dict}},
    "given settings": dict,
    "scripted": {str: object},
    "stages": {str: {str: [object]}},
    "buffers": {str: object},
    "objects": {str: object},
}
_REQUIRED = {"epochs", "examples", "positions", "passes", "batches", "streams", "scalings", "buffers", "objects"}


def _fits(value: Any, schema: Any) -> bool:
    if schema is _COUNT:
        return type(value) is int and 0 <= value < 1 << 62
    if isinstance(schema, list):
        return isinstance(value, list) and all(_fits(item, schema[0]) for item in value)
    if not isinstance(schema, dict):
        return isinstance(value, schema)
    if not isinstance(value, dict):
        return False
    first, item = next(iter(schema.items()))
    if isinstance(first, type):
        return all(isinstance(key, first) and _fits(each, item) for key, each in value.items())
    return all(_fits(value[key], own) if key in value else key not in _REQUIRED for key, own in schema.items())


def check(state: Any, path: Path) -> None:
    if wrong := [key for key, schema in _SCHEMA.items() if not _fits(state, {key: schema})]:
        raise CheckpointError(f"{path} is damaged: `{wrong[0]}` is not as Turret writes it. Use another checkpoint.")
