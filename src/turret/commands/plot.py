"""`turret plot`: the curves of runs, over each other."""

from turret.commands.reading import Run
from turret.runs import plotting
from turret.text import printable


def plot(runs: list[str], output: str, metrics: list[str] | None) -> int:
    plotting.plot({name: Run(name).history() for name in runs}, output, metrics)
    print(f"Wrote {printable(output)}")
    return 0
