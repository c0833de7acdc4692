"""Turret on one GPU, with and without CUDA graphs, beside a hand-written loop, that loop as one graph, and Lightning.

Contenders take turns in one process. Each turn trains a fresh model, and is timed after a warm-up. The exit status is 1
if a contender did other work than the loop; a missed goal is only reported.
"""

import argparse
import copy
import gc
import statistics
import sys
import time
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.gpu.contenders import CONTENDERS, WARM_UP, Turn
from benchmarks.gpu.workloads import WORKLOADS, Workload
from benchmarks.same_work import BF16_WEIGHT_TOLERANCE, WEIGHT_TOLERANCE
from benchmarks.tables import megabytes, progress, show, show_machine, verdict
from benchmarks.workloads import SEED


class Result(NamedTuple):
    rate: float  # steps per second
    peak: int  # bytes of tensors, during the timed steps
    weights: Tensor  # after the warm-up. Later, training has amplified the rounding.


def weights_of(model: nn.Module) -> Tensor:
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])


class Race:
    def __init__(self, workload: Workload, compile: bool) -> None:
        torch.manual_seed(SEED)
        self.workload, self.compile = workload, compile
        self.model, self.data = workload.architecture(), workload.data()

    def turn(self, contender: str, steps: int) -> Result:
        def mark() -> None:
            torch.cuda.synchronize()
            if not times:
                weights.append(weights_of(model))
                torch.cuda.reset_peak_memory_stats()
            times.append(time.perf_counter())
            peaks.append(torch.cuda.max_memory_allocated() - others)

        gc.collect()
        torch.cuda.empty_cache()
        others, times, peaks, weights = torch.cuda.memory_allocated(), list[float](), list[int](), list[Tensor]()
        model = copy.deepcopy(self.model).cuda()
        CONTENDERS[contender](Turn(self.workload, model, self.data, WARM_UP + steps, self.compile, mark))
        return Result(steps / (times[1] - times[0]), peaks[1], weights[0])

    def run(self, contenders: list[str], rounds: int, seconds: float) -> tuple[list[list[object]], bool]:
        """A row for each contender, and whether all did the same work."""
        first = self.turn("loop", 2)
        steps = max(2, round(seconds * first.rate))
        progress(f"{rounds} rounds of {steps} steps")
        moved = (first.weights - weights_of(self.model)).norm()
        rates, peaks, errors = {name: list[float]() for name in contenders}, dict[str, int](), dict[str, float]()
        for number in range(rounds):
            for name in contenders[:: -1 if number % 2 else 1]:  # back and forth, so that a drift favours nobody
                rate, peaks[name], weights = self.turn(name, steps)
                rates[name].append(rate)
                errors[name] = float((weights - first.weights).norm() / moved)
        medians = {name: statistics.median(own) for name, own in rates.items()}
        tolerance = BF16_WEIGHT_TOLERANCE if self.workload.bf16 else WEIGHT_TOLERANCE
        rows: list[list[object]] = [
            [
                name,
                f"{medians[name]:,.1f} ({min(own):,.1f} to {max(own):,.1f})",
                f"{medians[name] / medians['loop']:.2f}x",
                "" if "graph" in name else megabytes(peaks[name]),  # torch does not count what a graph holds
                self._goals(name, medians, peaks),
                f"{errors[name]:.0e}",
                "yes" if errors[name] <= tolerance else "**no**",
            ]
            for name, own in rates.items()
        ]
        return rows, all(error <= tolerance for error in errors.values())

    def _goals(self, name: str, rates: dict[str, float], peaks: dict[str, int]) -> str:
        eager, graphed = self.workload.goals
        goals = {}
        if name == "turret":
            goals[f"{eager}x the loop"] = rates[name] >= eager * rates["loop"]
            goals["1.05x its memory"] = peaks[name] <= 1.05 * peaks["loop"]
        if name == "turret-graphs":
            goals[f"{graphed}x the loop"] = rates[name] >= graphed * rates["loop"]
            if "one-graph" in rates:
                goals["0.9x one graph"] = rates[name] >= 0.9 * rates["one-graph"]
        return "; ".join(f"{goal}: {verdict(met)}" for goal, met in goals.items())


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, prog="python -m benchmarks.gpu")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender (3)")
    parser.add_argument("--seconds", type=float, default=2.0, help="a turn is what the loop does in this time (2)")
    parser.add_argument("--compile", action="store_true", help="give every contender torch.compile")
    parser.add_argument("--batch-size", type=int, help="in place of each workload's own: a power of two, from 4")
    args = parser.parse_args(arguments)
    if args.rounds < 1 or args.seconds <= 0:
        parser.error("--rounds and --seconds must be positive")
    if not torch.cuda.is_available():
        parser.error("it needs a GPU, and a build of torch for CUDA")
    torch.backends.cudnn.benchmark = True
    show_machine("cuda")
    contenders, is_fair = list(dict.fromkeys(["loop", *args.contenders])), True
    for name in args.workloads:
        workload = replace(WORKLOADS[name], batch_size=args.batch_size or WORKLOADS[name].batch_size)
        own = [each for each in contenders if not (workload.is_ragged and "graph" in each)]  # a graph has one shape
        rows, is_same = Race(workload, args.compile).run(own, args.rounds, args.seconds)
        header = ["Contender", "Steps/s", "Against the loop", "Peak memory", "Goals", "Weight error", "Same work"]
        show(f"`{name}`", header, rows)
        is_fair &= is_same
    return 0 if is_fair else 1


if __name__ == "__main__":
    sys.exit(main())
