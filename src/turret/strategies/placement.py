"""Give each parameter an owner among the workers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral

from torch import nn

from turret.errors import TurretError

Rule = str | Callable[[str, nn.Parameter, int], int]


@dataclass(frozen=True)
class Placement:
    """`owners[name]` is the worker that holds a parameter's optimizer state. Printing gives a table."""

    owners: dict[str, int]
    bytes: dict[str, int]
    workers: int

    def __str__(self) -> str:
        lines = []
        width = max(map(len, self.owners), default=0)
        for worker in range(self.workers):
            names = [name for name, owner in self.owners.items() if owner == worker]
            lines.append(f"worker {worker}: {sum(self.bytes[name] for name in names):,} bytes")
            lines += [f"  {name:<{width}}  {self.bytes[name]:>13,}" for name in names]
        return "\n".join(lines)


def place(parameters: Mapping[str, nn.Parameter], workers: int, rule: Rule) -> Placement:
    """Apply a rule. "greedy" gives the largest parameter left to the worker with the fewest bytes."""
    sizes = {name: parameter.nbytes for name, parameter in parameters.items()}
    owners = {name: index % workers for index, name in enumerate(parameters)}
    if rule == "greedy":
        loads = [0] * workers
        for name in sorted(sizes, key=lambda name: -sizes[name]):
            owners[name] = loads.index(min(loads))
            loads[owners[name]] += sizes[name]
    elif callable(rule):
        for name, parameter in parameters.items():
            owner = rule(name, parameter, workers)
            if not isinstance(owner, Integral) or not 0 <= owner < workers:
                raise TurretError(
                    f"`placement` returned {owner!r} for `{name}`. It must return a worker, 0 to {workers - 1}."
                )
            owners[name] = int(owner)
    return Placement(owners, sizes, workers)
