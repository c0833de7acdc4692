"""A run's options, sizes, hyper-parameters and settings as plain values, for run.json and the trackers."""

import json
import math
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from turret.chief.checkpointing.parent_run import ParentRun
from turret.chief.checkpointing.saving import identity
from turret.chief.workers import Workers
from turret.credentials import masked

# run.json is read up to a limit, and a setting may be a whole vocabulary.
_CHARACTERS = 500  # of a value
_SETTINGS, _ENTRIES = 1000, 100  # of `trainer.settings`, and of a dict in it


def describe(workers: Workers, parent_run: ParentRun | None) -> dict[str, Any]:
    job, state = workers.job, workers.state
    groups, settings = state.given.groups(state.optimizers), state.given.settings(state.settings)
    chosen: dict[str, Any] = {}
    for objective in job.objectives:
        for number, key in enumerate(objective.optimizer_keys, 1):
            title = f"{objective.name}/" * bool(objective.name) + ("optimizer" if number == 1 else f"optimizer{number}")
            chosen.update(_of_groups(title, groups.get(key, {})))
    chosen.update(_flattened("settings", settings, _SETTINGS) if settings else ())
    chosen = masked(chosen)
    return {
        "model": type(state.model).__name__,
        "parameters": sum(parameter.numel() for parameter in state.model.parameters()),
        "tower": job.primary.binding.name,
        **identity(job, state),
        "batches per pass": job.primary.examples.batches or None,
        "devices": f"{workers.size} x {workers.devices[0].type}",
        "launcher": workers.launch.launcher if workers.launch else None,
        "strategy": repr(job.strategy),
        **{name: getattr(job, name) for name in ("exact", "precision", "compile", "cuda_graphs", "nonfinite")},
        **({"branch of": str(parent_run)} if parent_run else {}),
        "torch": str(torch.__version__),
    } | {name: _short(_as_json(value)) for name, value in chosen.items()}


def _of_groups(title: str, groups: dict[int, dict[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Yield each hyper-parameter once if all groups agree on it, and otherwise under each group's index."""
    for name in dict.fromkeys(name for group in groups.values() for name in group):
        values = {at: group[name] for at, group in groups.items() if name in group}
        first = next(iter(values.values()))
        if len(values) == len(groups) and all(value == first for value in values.values()):
            yield f"{title}/{name}", first
        else:
            yield from ((f"{title}/{at}/{name}", value) for at, value in values.items())


def _flattened(name: str, value: Any, most: int = _ENTRIES) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and 0 < len(value) <= most:
        for key, inner in value.items():
            yield from _flattened(f"{name}/{key}", inner)
    else:
        yield name, value


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _as_json(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _short(value: Any) -> Any:
    text = json.dumps(value)
    if len(text) <= _CHARACTERS or not isinstance(value, str | list | dict):
        return value
    return f"{type(value).__name__} of length {len(value)}, CRC {zlib.crc32(text.encode()):08x}"
