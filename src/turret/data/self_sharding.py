"""Under a launcher, rank 0 reads a stream for all. One that shards itself by rank would give it only a part."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from turret.distributed import launchers
from turret.distributed.environment import variables_set
from turret.errors import TurretError, logger
from turret.objects.walking import walk

_SIZES = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "NNODES", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE")
_SIZE_NAME = re.compile(r"_*(world(_?size)?|num_(replicas|ranks|processes))", re.IGNORECASE)


def ranks() -> int:
    launch = launchers.detect()
    return launch.size if launch else 1


@contextmanager
def as_only_rank() -> Iterator[None]:
    """Within this context, `dist.get_world_size` and the environment report a world size of 1."""
    get_world_size, dist.get_world_size = dist.get_world_size, lambda group=None: 1
    try:
        with variables_set({name: "1" for name in _SIZES if name in os.environ}):
            yield
    finally:
        dist.get_world_size = get_world_size


def check(stream: Any) -> None:
    """Refuse a stream that was built to yield only this rank's shard. If unsure, warn."""
    if type(stream) is list or (size := ranks()) == 1:
        return
    frame = getattr(stream, "gi_frame", None)
    roots = {"data": stream}
    if frame:
        roots["data"] = {name: frame.f_globals.get(name) for name in frame.f_code.co_names} | dict(frame.f_locals)
    suspects = []
    for node in walk(roots):
        for name, value in node.fields.items() if isinstance(node.fields, dict) else ():
            if type(value) is int and value == size and isinstance(name, str) and _SIZE_NAME.fullmatch(name):
                owner = type(node.value)
                is_reader = hasattr(owner, "__iter__") and not hasattr(owner, "keys")
                suspects.append((is_reader or bool(re.search("Distributed|World", owner.__name__)), name, owner))
    if not suspects:
        return
    is_sure, name, owner = max(suspects, key=lambda suspect: suspect[0])
    message = (
        f"`data` has `{name}` = {size} in a {owner.__name__}. Rank 0 alone reads a stream, for all ranks, so one that "
        f"shards itself gives the run only 1/{size} of its data. Build it for a world of one rank, if need be with "
        "WORLD_SIZE=1 in os.environ meanwhile; or give each tower its own shard with turret.PerTower."
    )
    if is_sure:
        raise TurretError(message)
    logger.warning("%s", message)
