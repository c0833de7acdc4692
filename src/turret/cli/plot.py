"""`turret plot`: the curves of runs, over each other."""

from turret.checkpoint import plotting
from turret.cli.reading import Run
from turret.text import printable


def plot(runs: list[str], output: str, metrics: list[str] | None) -> int:
    found = list(map(Run, runs))
    for damage in filter(None, map(Run.damage, found)):
        print(printable(damage))
    plotting.plot({run.name: run.history() for run in found}, output, metrics)
    print(f"Wrote {printable(output)}")
    return 0
