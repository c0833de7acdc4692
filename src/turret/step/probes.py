"""Try the user's data and transforms twice on the same input, where they look as if they had a memory."""

import random
from contextlib import suppress
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from turret import reachable, seeding
from turret.cluster.transport import shipping
from turret.errors import listed, warn_once
from turret.gradients.transforms import Transform
from turret.reachable import Record
from turret.state.optimizers import export
from turret.step.objective import ActiveObjective
from turret.strategies.plan import Plan
from turret.strategies.wrappers import is_torchs
from turret.tensors import checksum

_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_MAKE_GENERATORS = {"default_rng", "Generator", "Random", "RandomState", "SystemRandom", "urandom"}


def _suspects(record: Record) -> list[str]:
    """What has changed since the record, and what may draw numbers that Turret does not seed."""
    found = [reachable.spelled(each.path, each.key) for each in record.differences()]
    for path, value, *_ in record.nodes:
        makes_one = type(value) is FunctionType and _MAKE_GENERATORS.intersection(reachable.names_in(value.__code__))
        if makes_one or issubclass(type(value), _GENERATORS):
            found.append(reachable.spelled(path))
    return found


def _record_of(optimizer: Optimizer, plan: Plan) -> Record:
    named = zip(plan.names, plan.parameters, plan.optimizer_of, strict=True)
    on_parameters = {(f"model.{name}",): vars(p) for name, p, its in named if its is optimizer and not is_torchs(its)}
    return Record({("optimizer",): optimizer, **on_parameters}, code=False)


def _unsaved_changes(optimizer: Optimizer, record: Record) -> list[reachable.Difference]:
    attributes = [name for each in export(optimizer) for name in each["attributes"]]
    saved = {name if isinstance(name, str) else name[1] for name in attributes}
    return [each for each in record.differences() if saved.isdisjoint((*each.path, each.key))]


class Probes:
    """On the chief: made before an objective's first update, and `run` a step or so later."""

    def __init__(self, objective: ActiveObjective) -> None:
        job, checked, self._objective = objective.job, objective.checked, objective
        self._data = Record({("data",): None if checked.source.on_chief else checked.source.given})
        unsaved = [
            each for each in checked.grad_transforms if job.keeps_checkpoints and not hasattr(each, "state_dict")
        ]
        self._optimizers = [
            (optimizer, _record_of(optimizer, objective.plan))
            for optimizer in objective.plan.optimizers
            if job.keeps_checkpoints and type(optimizer).state_dict is Optimizer.state_dict
        ]
        self._transforms = [
            (each, Record({("transform",): each})) for each in (*checked.tower_grad_transforms, *unsaved)
        ]

    def run(self) -> None:
        objective, warned = self._objective, self._objective.state.warned
        with seeding.preserved(objective.group.device):
            if (names := _suspects(self._data)) and not self._data_loads_alike():
                warn_once(
                    warned,
                    "data",
                    "The dataset gave other values when an example was loaded again with the same seed, so the result "
                    f"depends on the devices. Look at {listed(names)}. Draw from torch's, NumPy's or Python's global "
                    "generator, which Turret seeds for each example, and take the epoch from `set_epoch`.",
                )
            if changes := [change for each in self._optimizers for change in _unsaved_changes(*each)]:
                warn_once(
                    warned,
                    "optimizer",
                    f"The optimizer changes {listed([reachable.spelled(each.path, each.key) for each in changes])}, "
                    "which no checkpoint holds, so a resume would lose it. Give it a `state_dict` and a "
                    "`load_state_dict` that include it.",
                )
            for transform, record in self._transforms:
                if _suspects(record) and self._remembers(transform):
                    name = getattr(transform, "__name__", type(transform).__name__)
                    warn_once(
                        warned,
                        "transform",
                        f"The gradient transform `{name}` gave another result for the same gradient, so it has state "
                        "or a generator of its own, which neither follows a tower nor survives a resume. Put it in "
                        "`grad_transforms`, with a `state_dict` and a `load_state_dict`.",
                    )

    def _data_loads_alike(self) -> bool:
        objective = self._objective
        source = objective.checked.source
        record, shard = Record({("data",): source.given}), objective.job.shard(objective.group, objective.name)
        try:
            return source.fingerprint(shard) == source.fingerprint(shard)
        finally:
            reachable.undo(record.differences())

    def _remembers(self, transform: Transform) -> bool:
        plan, device = self._objective.plan, self._objective.group.device
        known: list[Any] = [*self._objective.state.model.modules(), *plan.parameters]

        def result(scale: float) -> int:
            seeding.seed_all(0, device)
            noise = (torch.randn_like(like, device="cpu" if like.is_meta else None) for like in plan.like)
            gradients = {name: scale * each for name, each in zip(plan.names, noise, strict=True)}
            with torch.no_grad():
                return checksum(twin(gradients) or gradients)

        record = Record({("transform",): transform})  # a function of a module is not copied
        try:
            with suppress(Exception):
                twin = shipping.unpack(shipping.pack(transform, None, known), known)
                first, _, again = result(1), result(10), result(1)
                return first != again
            return False
        finally:
            reachable.undo(record.differences())
