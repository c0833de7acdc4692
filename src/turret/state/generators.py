"""Find the random generators that towers and data own, and seed them whenever the global ones are seeded.

Generators in optimizers, `grad_transforms` and callbacks draw once per step, whatever the devices. They run on as they
would in a plain loop, and checkpoints hold their state.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset

from turret import seeding
from turret.checksums import checksum
from turret.data.stream import has_state
from turret.objects import opaque
from turret.objects.fields import SCALARS, WHOLE, Path, find, is_a
from turret.objects.record import Difference
from turret.objects.walking import walk
from turret.state.job import Job
from turret.state.places import roots
from turret.state.train_state import TrainState


def _in(where: dict[Any, Any]) -> dict[Path, Any]:
    """Return the generators in `where`, by path. A stream with a `state_dict` manages its own, and is skipped."""
    nodes = walk(where, lambda value: is_a(value, IterableDataset) and has_state(value))
    return {node.path: node.value for node in nodes if opaque.is_generator(node.value)}


def _salt(generator: Any) -> int:
    """Return a seed offset. Generators that start equal keep drawing alike, as for images and their masks."""
    return checksum(opaque.state(generator))


def note(job: Job, state: TrainState, *, by_callback: bool = False, is_resumed: bool = False) -> None:
    """On the chief: bring `state.generators` up to date, and `install` them. A known place keeps its salt.

    A generator made by a stream, or by a tower outside the model, has been unseeded so far, and stays unseeded.
    """
    own_state = {id(o.source.given) for o in job.objectives if o.source.keeps_own_generators}
    where = {
        root: each
        for root, each in roots(job, state).items()
        if root.title not in ("optimizer", "grad_transforms") and id(each) not in own_state
    }

    def salt(path: Path, generator: Any) -> int | None:
        if path in state.generators:
            return state.generators[path]
        if id(generator) in seeding.own_generators:
            return seeding.own_generators[id(generator)][1]
        if by_callback or not (is_resumed or state.step):
            return _salt(generator)
        return seeding.adopt(generator, path[1:]) if path[0].kind in ("data", "kept") else None

    state.generators = {path: salt(path, each) for path, each in _in(where).items()}
    install(job, state)


def note_adopted(job: Job, state: TrainState) -> None:
    """Record generators made by data loading. Called as a public method ends, so the next one uses the same salts."""
    if not {salt for _, salt in seeding.own_generators.values()} <= set(state.generators.values()):
        note(job, state)


def note_writes(state: TrainState, writes: list[Difference]) -> None:
    """On every worker, after its towers: register the generators that they have made in the model."""
    for each in writes:
        is_new = each.path[0].kind == "module" and each.key != WHOLE and not is_a(each.new, (*SCALARS, torch.Tensor))
        is_new &= not (type(each.new) is MethodType and is_a(each.new.__self__, nn.Module))  # as peft sets in each call
        for (_, *keys), generator in _in({0: each.new}).items() if is_new else ():
            if id(generator) not in seeding.own_generators:
                path = (*each.path, each.key, *keys)
                state.generators[path] = seeding.adopt(generator, (path[0].owner, *path[1:]))


def install(job: Job, state: TrainState) -> None:
    where = roots(job, state) if state.generators else {}
    found = [(find(where, path), salt) for path, salt in state.generators.items() if salt is not None]
    seeding.own_generators = {id(each): (each, salt) for each, salt in found if opaque.is_generator(each)}


@contextmanager
def also_seeding(*objects: Any) -> Iterator[None]:
    """Within this context, the generators in `objects` are seeded too. Their state is restored on exit."""
    before = seeding.own_generators
    found = _in({at: each for at, each in enumerate(objects) if not has_state(each)}).values()
    seeding.own_generators = {id(each): (each, _salt(each)) for each in found} | before
    try:
        with seeding.preserved():
            yield
    finally:
        seeding.own_generators = before
