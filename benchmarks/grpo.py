"""Race `examples/grpo.py` against TRL's GRPO trainer, in completions a second.

A step generates, scores and trains on one round. The rate is so small that the policy, and with it the length of the
completions, hardly moves. The contenders draw different samples, so the check of equal work is on that length.
"""

import statistics
from typing import NamedTuple

from benchmarks.contenders import Contender
from benchmarks.job import Job
from benchmarks.tables import progress, show, verdict
from benchmarks.turns import take_turns

WARM_UP = 2  # steps
GOAL = 1.0


class Settings(NamedTuple):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompts: int = 4  # in a round
    group: int = 8  # completions of each
    longest: int = 8  # tokens
    rate: float = 1e-6


CONTENDERS = {
    "trl": Contender("TRL", "grpo_trl", variants=({"micro_batches": 2}, {"micro_batches": 4})),
    "trl-malloc": Contender("TRL, Turret's allocator", "grpo_trl", variants=({"micro_batches": 2, "malloc": True},)),
    "turret-plain": Contender(
        "Turret, reading a prompt for each completion", "grpo_turret", variants=({"micro_batches": 2, "shares": False},)
    ),
    "turret": Contender("Turret", "grpo_turret", variants=({"micro_batches": 2},)),
}


def run(rounds: int, settings: Settings = Settings()) -> bool:  # noqa: B008
    """Print the race's table, and return whether all did the same work."""
    progress(f"grpo: {rounds} rounds of 1 step")
    results, outside_load = take_turns(CONTENDERS, Job(settings, "cpu", list(range(WARM_UP, WARM_UP + rounds + 1))))
    completions = settings.prompts * settings.group
    speeds = [completions * statistics.harmonic_mean(result.rates) for result in results]
    lengths = [statistics.mean(result.evidence.tokens[1:]) / completions for result in results]
    rows = [
        [CONTENDERS[result.name].title, result.options["micro_batches"], f"{speed:.2f}", f"{length:.1f}"]
        for result, speed, length in zip(results, speeds, lengths, strict=True)
    ]
    plain, ratio = (speed / max(speeds[:-2]) for speed in speeds[-2:])
    note = (
        f"Turret against the fastest TRL: {ratio:.2f}x (goal {GOAL}x: {verdict(ratio >= GOAL)}), and {plain:.2f}x if "
        f"it generates as TRL does. Other programs kept {outside_load:.2f} cores busy meanwhile."
    )
    show("`grpo`", ["Contender", "Micro-batches", "Completions/s", "Tokens a completion"], rows, note)
    return max(lengths) < 1.1 * min(lengths)
