"""What launched ranks compare when a public method begins: their streams, and their run directories."""

from pathlib import Path

from turret import seeding
from turret.checkpoint.directory import RunDirectory
from turret.data import self_sharding
from turret.data.iterables import IterableSource
from turret.data.source import Source
from turret.distributed.group import WorkerGroup
from turret.errors import CheckpointError
from turret.state import generators
from turret.state.job import Job


def compare_streams(job: Job, group: WorkerGroup, given: Source | None, kept: list[Source]) -> None:
    """Tell rank 0 how the other ranks' streams begin. Collective.

    Without a `given` source to evaluate, the streams are those of training, and those `kept` for callbacks.
    Rank 0 compares when it reads the first item, so that it never reads ahead. Only a kept one is compared at once.
    """
    sources: list[tuple[Source, str | None]]
    sources = [(given, None)] if given else [(each.source, each.name) for each in job.objectives]
    sources += [(each, None) for each in kept if not given and each.can_be_read_again]
    streams = [(each, name) for each, name in sources if isinstance(each, IterableSource) and each.openings is None]
    own = []
    for source, name in streams:
        shard = job.shard(WorkerGroup(group.device), "evaluation" if name is None else name, name is not None)
        with seeding.preserved(group.device), generators.also_seeding(source.given if name is None else None, None):
            looks = group.index or source in kept
            own.append(source.opening(shard) if looks else self_sharding.Opening(self_sharding.makeup(source.given)))
    told = [list(map(self_sharding.Opening._make, theirs)) for theirs in group.exchange(list(map(tuple, own)))]
    for at, (source, _) in enumerate(streams):
        # A script may give its callbacks to rank 0 alone. Kept streams come last, so the others still line up.
        line_up = all(len(theirs) == len(own) if source in kept else at < len(theirs) for theirs in told)
        openings = [theirs[at] for theirs in told] if line_up else []
        if source in kept and openings:
            self_sharding.check(openings, openings[0].first)
        source.openings = [] if group.index or source in kept else openings


def compare_run_dirs(group: WorkerGroup, path: Path | None) -> None:
    """Refuse to train if another rank's host has a later checkpoint than rank 0 can see. Collective."""
    steps = group.exchange((RunDirectory(path).newest_step() or 0) if path else None)
    latest = max(step or 0 for step in steps)
    if steps[0] is not None and latest > steps[0]:
        raise CheckpointError(
            f"Rank {steps.index(latest)} has a checkpoint of step {latest} in its `run_dir`, but rank 0, which alone "
            f"reads it, would start from step {steps[0]}. Put `run_dir` on a disk that all hosts share, or copy it to "
            "rank 0's host. To give up those steps, delete that rank's copy."
        )
