"""Tell whether a resumed run has the data with which it began."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from turret import seeding
from turret.checksums import checksum
from turret.data import fingerprints, handles
from turret.data.fingerprints import Fingerprint
from turret.data.pass_start import rewinding
from turret.data.source import DataShard, Source
from turret.data.stream import has_state
from turret.distributed.group import WorkerGroup
from turret.objects.fields import is_a
from turret.objects.record import Record, undo
from turret.objects.walking import is_writer, walk
from turret.state.job import CheckedObjective, Job
from turret.state.train_state import TrainState

_REPEATS = 3  # further loads of data that differs, to see whether it is simply random


@contextmanager
def _without_trace(source: Source) -> Iterator[None]:
    """Undo what loading writes. Generators get seeds that do not depend on how the script has made them."""
    generators = seeding.own_generators
    unopened, record = handles.watch(source.dataset), Record({("data",): source.given}, is_writer)
    with seeding.preserved():
        seeding.own_generators = {key: (generator, 0) for key, (generator, _) in generators.items()}
        try:
            yield
        finally:
            seeding.own_generators = generators
            if all(each.can_be_undone for each in record.differences()):  # a cache stays whole, or goes altogether
                undo(record.differences())
            handles.remember_opened(unopened)


def _holds_model_or_iterator(state: TrainState, *data: Any) -> bool:
    modules = set(map(id, state.model.modules()))
    parts = (node.value for node in walk(dict(enumerate(data)), is_writer))
    return any(id(part) in modules or (is_a(part, Iterator) and part is not data[0]) for part in parts)


def _fingerprint(job: Job, state: TrainState, objective: CheckedObjective) -> Fingerprint:
    source, shard = objective.source, job.shard(WorkerGroup(seeding.CPU), objective.name)
    if type(source.given) is list and source.dataset is None:  # ready-made batches
        return fingerprints.of({"batches": [tuple(b) if type(b) is list else b for b in source.given]})
    if source.dataset is None:
        return fingerprints.of(source.some_examples(shard)) | _of_lengths(source, shard)
    if _holds_model_or_iterator(state, source.dataset, getattr(source.given, "batch_sampler", None)):
        return _of_lengths(source, None)  # its examples depend on the weights, or loading them would use them up
    with _without_trace(source):
        return fingerprints.of(source.some_examples(shard)) | _of_lengths(source, shard)


def _of_lengths(source: Source, shard: DataShard | None) -> Fingerprint:
    """Summarise a list of `lengths`. Given a `shard`, also those of some examples, which a function has too."""
    if source.lengths is None:
        return {}
    found = {"all lengths": source.lengths.checksum()}
    with suppress(Exception):  # training reports any fault
        some = shard and source.some_lengths(shard)
        found["some lengths"] = None if some is None else checksum(some)
    return {name: {"size": 1, "checksum": value} for name, value in found.items() if value is not None}


def fingerprints_of(job: Job, state: TrainState) -> dict[str, Fingerprint]:
    """Return a fingerprint of each objective's data. That of a stream is empty."""
    return {objective.name: _steady_fields(job, state, objective) for objective in job.objectives}


def _steady_fields(job: Job, state: TrainState, objective: CheckedObjective) -> Fingerprint:
    """Load the examples several times, and leave out the fields that are simply random."""
    found = _fingerprint(job, state, objective)
    for _ in range(_REPEATS - 1 if found and objective.source.dataset is not None else 0):
        again = _fingerprint(job, state, objective)
        found = {path: summary for path, summary in found.items() if again.get(path) == summary}
    return found


def _is_another_stream(source: Source, shard: DataShard, position: dict[str, Any]) -> bool:
    """Whether a stream's first pass begins with another item than it did, and that is no chance."""
    if not position.get("origin") or position.get("from start"):  # it keeps an iterator, which must not be moved
        return False
    keeps_state = has_state(source.given) or any("state" in each for each in position["streams"].values())
    if keeps_state and not type(source.given).__module__.startswith("datasets."):
        return False  # it may read from the outside world, where an item is gone once it has been read
    with suppress(Exception):  # training reports any fault
        with rewinding(source.drawer(shard)):
            if source.is_same_stream(shard, {0: {"first": position["origin"]}}):
                return False
        firsts = []
        for _ in range(_REPEATS):
            with rewinding(source.drawer(shard)):
                firsts.append(fingerprints.of([each.data for each in source.sample(shard)]))
        return all(each == firsts[0] for each in firsts)
    return False


def edits(job: Job, state: TrainState, now: dict[str, Fingerprint], rest: dict[str, Any]) -> list[str]:
    """Describe each objective's data that is not that of a checkpoint's state."""
    found, saved = [], rest.get("experiment", {})
    for objective in job.objectives:
        name, shard = objective.name, job.shard(WorkerGroup(seeding.CPU), objective.name)
        first = saved.get("data", {}).get(name, {})
        latest = saved.get("latest data", {}).get(name, first)
        fields = fingerprints.differing(first, now[name]) and fingerprints.differing(latest, now[name])
        for _ in range(_REPEATS if fields else 0):
            again = _fingerprint(job, state, objective)
            fields = {path for path in fields if again.get(path) == now[name][path]}
        # A stream's own generators are seeded as before only once the checkpoint has been loaded.
        draws = any(path[0].kind in ("stream", "data") for path in state.generators)
        is_checked = saved and not (now[name] or draws or "stream" in job.allow or state.step)
        is_checked = is_checked and not _holds_model_or_iterator(state, objective.source.given)
        if fields or (is_checked and _is_another_stream(objective.source, shard, rest["positions"].get(name, {}))):
            what = "examples or `lengths`" if objective.source.lengths else "examples"
            found.append(
                f"the data{f' of `{name}`' if name else ''} has other {what} (if it is made or split at random, "
                "seed that; if you have mended it, allow the edit)"
            )
    return found
