"""Tell a dataset whose examples depend on what it has loaded before from one that only keeps a cache."""

from typing import Any, NamedTuple

from turret import seeding
from turret.checksums import sampled_checksum
from turret.data.source import DataShard, MicroBatch, Source, set_epoch
from turret.errors import listed
from turret.objects.contents import fingerprint
from turret.objects.record import Record
from turret.objects.walking import is_writer

_REPEATS = 4


class Loaded(NamedTuple):
    micro_batch: MicroBatch  # to run
    cause: str = ""  # why it is not the micro-batch that was loaded before
    is_random: bool = False  # whether the dataset draws unseeded random numbers


def _second_look(
    source: Source, shard: DataShard, example_ids: Any, tower: int, epoch: int | None
) -> tuple[list[str], bool]:
    """Reload the same examples. Return what that writes (a full cache writes nothing), and whether they vary."""
    written, marks = list[str](), set()
    for _ in range(_REPEATS):
        record = Record({("data",): source.given}, is_writer)
        if epoch is not None:
            set_epoch(epoch, source.dataset)
        micro_batch = source.load_again(shard, example_ids, tower)
        marks.add(micro_batch and fingerprint(micro_batch.data))
        written += map(str, record.undo())
    return list(dict.fromkeys(written)), len(marks) > 1


def _remembers(written: list[str]) -> str:
    return (
        f"The dataset changes {listed(written)} as it loads or in `set_epoch`, and its examples depend on that. Each "
        "process has its own copy, which no checkpoint holds. Work the value out from the epoch's number, or change "
        "the dataset in a callback."
    )


def load_again(source: Source, shard: DataShard, example_ids: Any, theirs: MicroBatch) -> Loaded:
    """Load another worker's micro-batch on this worker. Use `theirs` itself if a difference would prove nothing."""
    with seeding.preserved(shard.group.device):
        own = source.load_again(shard, example_ids, theirs.tower) if example_ids else None
        if own is None or fingerprint(own.data) == fingerprint(theirs.data):
            return Loaded(theirs)
        written, is_random = _second_look(source, shard, example_ids, theirs.tower, None)
    if is_random:
        return Loaded(theirs, "It draws fresh entropy.", is_random=True)
    if written:
        return Loaded(own, _remembers(written))
    if source.loads_ahead:  # the data may depend on which loader process loads it
        return Loaded(theirs)
    return Loaded(
        own,
        "Their datasets give different examples. A callback that changes one must not be `readonly`.",
    )


def lost_in_resume(source: Source, shard: DataShard, example_ids: Any, saved: int) -> str | None:
    """Reload the last batch before the checkpoint. Return why the dataset cannot resume, or None if it can."""
    with seeding.preserved(shard.group.device):
        set_epoch(example_ids[0], source.dataset)
        micro_batch = source.load_again(shard, example_ids, 0)
        if micro_batch is None or sampled_checksum(micro_batch.data) == saved:
            return None
        written, is_random = _second_look(source, shard, example_ids, 0, example_ids[0])
    return _remembers(written) if written and not is_random else None
