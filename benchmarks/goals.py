"""The ratios of steps per second that Turret aims for."""

from typing import NamedTuple

from benchmarks.workloads import CPU_WORKLOADS


class Goal(NamedTuple):
    title: str
    contender: str
    rival: str
    least: dict[str, float]  # by workload; where there is none, the ratio is only reported


def _each(*ratios: float) -> dict[str, float]:
    return dict(zip(CPU_WORKLOADS, ratios, strict=True))


GOALS = [
    Goal("Two workers against tuned DDP", "turret", "tuned-ddp", _each(4.0, 1.8, 1.4, 1.2)),
    Goal("Two workers against no exchange", "turret", "no-exchange", _each(0.9, 1.2, 1.0, 0.98)),
    Goal("Two workers against the plain loop", "turret", "plain", {}),
    Goal("One device against the plain loop", "turret-one", "plain", _each(1.0, 1.2, 1.4, 1.0)),
    Goal("`exact=True` against the default", "turret-exact", "turret", _each(0.95, 0.95, 0.95, 0.95)),
    Goal("Replicated against tuned DDP", "turret-replicated", "tuned-ddp", _each(1.0, 1.0, 1.0, 1.0)),
    Goal("`ShardedOptimizer` against ZeRO", "turret-sharded", "zero", _each(1.0, 1.0, 1.0, 1.0)),
    Goal("`FullySharded` against FSDP2", "turret-fully-sharded", "fsdp2", _each(2.5, 1.9, 1.1, 1.2)),
    Goal("The same without shared memory", "turret-fully-sharded-sockets", "fsdp2", _each(1.0, 1.0, 1.0, 1.0)),
    Goal("Two workers against tuned DDP, both with the allocator setting", "turret", "tuned-ddp-malloc", {}),
    Goal("Two workers against tuned DDP, both without it", "turret-no-malloc", "tuned-ddp", {}),
]


def goals_for(device_type: str) -> list[Goal]:
    """The goals are set for two CPU cores. Those for one GPU are in `benchmarks.gpu`."""
    return [goal if device_type == "cpu" else goal._replace(least={}) for goal in GOALS]
