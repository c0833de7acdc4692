"""The picture of a chaos run: its loss curve on top of the calm run's, with the kills and resizes below."""

from pathlib import Path

from matplotlib.figure import Figure

CALM, CHAOS, KILL = "#f6c667", "#14406b", "#c8372d"


def draw(path: Path, calm: list[float], chaos: list[float], kills: list[tuple[int, int]]) -> None:
    """`kills` holds the step at which each run was killed, and how many workers it had."""
    figure = Figure(figsize=(9, 4.2), dpi=150, layout="constrained")
    curves, sizes = figure.subplots(2, sharex=True, height_ratios=[4, 1])
    steps, workers = [step for step, _ in kills], [count for _, count in kills]

    curves.plot(range(1, len(calm) + 1), calm, color=CALM, linewidth=3.5, label="uninterrupted, one worker")
    curves.plot(range(1, len(chaos) + 1), chaos, color=CHAOS, linewidth=0.6, label="killed, resized and resumed")
    curves.plot(steps, [0.02] * len(steps), "|", color=KILL, transform=curves.get_xaxis_transform(), label="kill -9")
    difference = max(abs(a - b) for a, b in zip(calm, chaos, strict=False))
    curves.set_title(f"{len(kills)} kills; the largest difference between the two losses is {difference:g}", loc="left")
    curves.set(ylabel="training loss", yscale="log")
    curves.legend(frameon=False, loc="upper right")

    sizes.stairs(workers, [0, *steps], baseline=None, color=CHAOS, linewidth=0.8)
    sizes.plot(steps, workers, "x", color=KILL, markersize=3.5)
    sizes.set(xlabel="step", ylabel="workers", yticks=[1, 2, 3, 4], ylim=(0.5, 4.5), xlim=(0, len(calm)))
    for axes in (curves, sizes):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
