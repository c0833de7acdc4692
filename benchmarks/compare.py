"""Turret beside a plain loop, DDP, ZeRO, FSDP2, Lightning and Accelerate: speed, memory and time to the first step.

Contenders take turns, each doing the same steps on the same batches. The exit status is 1 if one of them did
other work; a missed goal is only reported.

The workloads `ragged` and `text` have examples of uneven length, and contenders of their own. `text` downloads a model.
So does `grpo`, which races `Rollouts` against TRL.

For the speed and peak memory of sharding:

    python -m benchmarks.compare --contenders turret-sharded zero turret-fully-sharded fsdp2 --memory wide deep
"""

import argparse
import os
import sys
import time
from itertools import pairwise

import torch

from benchmarks import grpo, launch, processes, report, same_work
from benchmarks.contenders import CONTENDERS
from benchmarks.job import CORES, Job
from benchmarks.tables import progress, show_machine
from benchmarks.turns import take_turns
from benchmarks.uneven import race as uneven
from benchmarks.uneven.workloads import UNEVEN
from benchmarks.workloads import CPU_WORKLOADS, GPU_WORKLOADS, WORKLOADS
from turret.data.order import permutation

LAUNCHED = ["plain", "tuned-ddp", "lightning", "accelerate", "turret"]  # unless contenders are named


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for option, choices in (("--workloads", [*WORKLOADS, *UNEVEN, "grpo"]), ("--contenders", CONTENDERS)):
        parser.add_argument(option, nargs="+", choices=choices, metavar="NAME", help=", ".join(choices))
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender (5); 0 times nothing")
    parser.add_argument(
        "--seconds",
        type=float,
        default=0.5,
        help="a turn is the steps that the plain loop does in this time (0.5)",
    )
    parser.add_argument(
        "--launches",
        type=int,
        help="fresh launches to time; one more measures memory (1; 0 if workloads or contenders are named)",
    )
    parser.add_argument(
        "--memory",
        nargs="+",
        choices=WORKLOADS,
        default=[],
        metavar="WORKLOAD",
        help="measure the host's peak memory on these, in a fresh launch of each variant of each contender",
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()

    if args.launches is None:
        args.launches = 0 if args.workloads or args.contenders else 1
    if args.rounds < 0 or args.launches < 0 or args.seconds <= 0:
        parser.error("--rounds and --launches must not be negative, and --seconds must be positive")
    devices = torch.cuda.device_count() if args.device == "cuda" else CORES
    possible = [name for name, contender in CONTENDERS.items() if contender.workers <= devices]
    if impossible := [name for name in args.contenders or ["plain"] if name not in possible]:
        parser.error(f"found {devices} GPUs, too few for {', '.join(impossible)}")
    if args.device == "cuda" and UNEVEN.keys() & set(args.workloads or ()):
        parser.error("uneven examples are raced on a GPU by `python -m benchmarks.gpu`")
    if args.device == "cuda" and "grpo" in (args.workloads or ()):
        parser.error("`grpo` is raced on two CPU cores")
    on_cpu = [*CPU_WORKLOADS] if args.contenders else [*CPU_WORKLOADS, "ragged"]
    args.workloads = args.workloads or list(GPU_WORKLOADS if args.device == "cuda" else on_cpu)
    launched = args.contenders or (LAUNCHED if devices > 1 else possible)
    args.launched = [name for name in possible if name in launched]
    args.contenders = [name for name in possible if name in (args.contenders or possible)]
    return args


def plain_step_seconds(workload: str, device_type: str) -> float:
    """What a step of the plain loop takes when nothing disturbs it."""
    job, times = Job(WORKLOADS[workload], device_type, list(range(1, 2 * WORKLOADS[workload].warm_up))), []

    def pause(model: torch.nn.Module) -> None:
        job.wait_for_device()
        times.append(time.perf_counter())

    CONTENDERS["plain"].train(job, pause, {})
    return min(b - a for a, b in pairwise(times))


def measure_speed(workload: str, args: argparse.Namespace) -> report.Race:
    steps = max(2, round(args.seconds / processes.call(plain_step_seconds, workload, args.device)))
    progress(f"{workload}: {args.rounds} rounds of {steps} steps")
    stops = [WORKLOADS[workload].warm_up + turn * steps for turn in range(args.rounds + 1)]
    job = Job(WORKLOADS[workload], args.device, stops, permutation)
    results, outside_load = take_turns({name: CONTENDERS[name] for name in args.contenders}, job)
    runs = [(CONTENDERS[result.name], result.evidence) for result in results]
    return report.Race(workload, steps, results, processes.call(same_work.check, job, runs), outside_load)


def measure_launches(name: str, args: argparse.Namespace) -> report.Launch:
    progress(f"{name}: fresh launches")
    return report.Launch(
        [launch.seconds_to_first_step(name, "tiny", args.device) for _ in range(args.launches)],
        launch.peak_memory(name, "wide", args.device),
    )


def measure_memory(name: str, workload: str, args: argparse.Namespace) -> list[launch.TrainingMemory]:
    progress(f"{name}: memory on {workload}")
    variants = range(len(CONTENDERS[name].variants))
    return [launch.training_memory(name, workload, args.device, variant) for variant in variants]


def main() -> int:
    args = parse_arguments()
    if args.device == "cpu" and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    show_machine(args.device)
    # Launches come first, while no fork server exists to take a share of their pages.
    launches = {name: measure_launches(name, args) for name in args.launched if args.launches}
    for workload in args.memory:
        report.show_memory(workload, {name: measure_memory(name, workload, args) for name in args.contenders})
    races, is_fair = [], True
    for workload in args.workloads if args.rounds else []:
        if workload not in WORKLOADS:
            is_fair &= grpo.run(args.rounds) if workload == "grpo" else uneven.run(workload, args.rounds)
            continue
        races.append(measure_speed(workload, args))
        report.show_race(races[-1])
    report.show_ratios(races, args.device)
    report.show_launches(launches)
    if not is_fair or any(finding.faults for race in races for finding in race.findings):
        progress("The contenders did not all do the same work, so these speeds cannot be compared.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
