"""The tables that `benchmarks.compare` prints."""

import statistics
from typing import NamedTuple

from benchmarks.contenders import CONTENDERS
from benchmarks.goals import Goal, goals_for
from benchmarks.launch import MEMORY_STEPS, Memory, TrainingMemory
from benchmarks.same_work import Finding
from benchmarks.tables import megabytes, show, verdict
from benchmarks.turns import Result

NOTICEABLE_LOAD = 0.1  # cores


class Race(NamedTuple):
    workload: str
    steps: int  # in a turn
    results: list[Result]
    findings: list[Finding]
    outside_load: float  # cores

    def best(self, name: str) -> Result | None:
        return max((r for r in self.results if r.name == name), key=lambda r: r.rate, default=None)


class Launch(NamedTuple):
    seconds: list[float]
    memory: Memory


def _title(result: Result) -> str:
    return CONTENDERS[result.name].describe(result.options)


def show_race(race: Race) -> None:
    rivals = {"plain loop": race.best("plain"), "tuned DDP": race.best("tuned-ddp")}
    rivals = {title: rival for title, rival in rivals.items() if rival}
    rows = [
        [
            _title(result),
            f"{result.rate:,.1f}",
            f"{min(result.rates):,.1f} to {max(result.rates):,.1f}",
            *(f"{result.rate / rival.rate:.2f}x" for rival in rivals.values()),
            f"{finding.weight_error:.0e}",
            f"{finding.final_loss:.4f}",
            f"**no: {', '.join(finding.faults)}**" if finding.faults else "yes",
        ]
        for result, finding in zip(race.results, race.findings, strict=True)
        if result is race.best(result.name) or finding.faults
    ]
    header = ["Contender", "Steps/s", "Spread", *(f"Against {title}" for title in rivals)]
    note = f"Median and range of {len(race.results[0].rates)} turns of {race.steps} steps."
    if race.outside_load > NOTICEABLE_LOAD:
        note += f" **Other programs kept {race.outside_load:.2f} cores busy meanwhile.**"
    for result in race.results:
        if result.idle_load > NOTICEABLE_LOAD:
            note += f" **{_title(result)} kept {result.idle_load:.2f} cores busy between its turns.**"
    show(f"`{race.workload}`", [*header, "Weight error", "Final loss", "Same work"], rows, note)


def _ratio(goal: Goal, race: Race) -> str:
    contender, rival = race.best(goal.contender), race.best(goal.rival)
    if not (contender and rival):
        return ""
    ratio, least = contender.rate / rival.rate, goal.least.get(race.workload)
    return f"{ratio:.2f}x" + (f" (goal {least}x: {verdict(ratio >= least)})" if least else "")


def show_ratios(races: list[Race], device_type: str) -> None:
    rows = [[goal.title, *(_ratio(goal, race) for race in races)] for goal in goals_for(device_type)]
    show("Goals", ["Ratio", *(f"`{race.workload}`" for race in races)], [row for row in rows if any(row[1:])])


def show_memory(workload: str, memories: dict[str, list[TrainingMemory]]) -> None:
    """`memories` has an entry for each variant of each contender."""
    rows = [
        [CONTENDERS[name].describe(options), *map(megabytes, memory)]
        for name, variants in memories.items()
        for options, memory in zip(CONTENDERS[name].variants, variants, strict=True)
    ]
    show(
        f"Peak PSS, `{workload}`",
        ["Contender", "Training, all workers", "Training, largest worker", "Launch to exit, all workers"],
        rows,
        f"Training is steps 2 to {MEMORY_STEPS} of a fresh launch. Python and torch count; torchrun does not.",
    )


def show_launches(launches: dict[str, Launch]) -> None:
    rows = [
        [
            CONTENDERS[name].title,
            f"{statistics.median(seconds):.1f} s"
            + (f" ({min(seconds):.1f} to {max(seconds):.1f})" if len(seconds) > 1 else ""),
            megabytes(memory.workers),
            megabytes(memory.with_launcher) if CONTENDERS[name].processes > 1 else "",
        ]
        for name, (seconds, memory) in launches.items()
    ]
    note = ""
    if (ours := launches.get("turret")) and (theirs := launches.get("tuned-ddp")):
        sooner = statistics.median(ours.seconds) <= statistics.median(theirs.seconds)
        smaller = ours.memory.workers < theirs.memory.workers
        note = (
            f"A first step no later than tuned DDP's under torchrun: {verdict(sooner)}. "
            f"Less memory than its workers, torchrun not counted: {verdict(smaller)}."
        )
    show(
        "Fresh launches",
        ["Contender", "First step, `tiny`", "Peak PSS, `wide`", "With torchrun's own"],
        rows,
        note,
    )
