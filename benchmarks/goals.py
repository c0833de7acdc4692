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


ONE_DEVICE = Goal(
    "One device against the plain loop",
    "turret-one",
    "plain",
    {**_each(0.85, 0.97, 0.97, 0.97), "gpt2": 0.97, "gpt2-compiled": 0.97},
)
GOALS = [
    Goal("Two workers against tuned DDP", "turret", "tuned-ddp", _each(3.5, 1.8, 1.2, 1.2)),
    Goal("Two workers against the plain loop", "turret", "plain", _each(1.0, 1.15, 1.1, 1.2)),
    ONE_DEVICE,
    Goal("`exact=True` against the default", "turret-exact", "turret", _each(0.9, 0.9, 0.95, 0.95)),
    Goal("Replicated against tuned DDP", "turret-replicated", "tuned-ddp", _each(0.95, 0.95, 0.95, 0.95)),
    Goal("`ShardedOptimizer` against ZeRO", "turret-sharded", "zero", _each(1.0, 1.0, 1.0, 1.0)),
    Goal("`FullySharded` against FSDP2", "turret-fully-sharded", "fsdp2", _each(1.5, 1.3, 1.1, 1.1)),
    Goal("Two workers against tuned DDP, both with the allocator setting", "turret", "tuned-ddp-malloc", {}),
    Goal("Two workers against tuned DDP, both without it", "turret-no-malloc", "tuned-ddp", {}),
]


def goals_for(device_type: str) -> list[Goal]:
    """All goals but the one for a single device are set for two CPU cores."""
    return [goal if device_type == "cpu" or goal is ONE_DEVICE else goal._replace(least={}) for goal in GOALS]
