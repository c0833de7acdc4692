"""What the checks that `fit` makes on itself cost, as a share of 1,000 steps on `cnn` with two workers.

A share of 1% is far below the noise of whole runs. So the checks that come once are timed on many short runs, which
hold them all, and the work in every step on a model so small that it shows.
"""

import argparse
import statistics
import tempfile
import time

import torch

import turret
from benchmarks.pool import PooledProcesses
from benchmarks.tables import show, show_machine, verdict
from benchmarks.workloads import WORKLOADS, cross_entropy
from turret.chief import connection

STEPS = 1000
SHORT = 3  # steps: the first replay, and two comparisons of the workers


def seconds(name: str, data: tuple[torch.Tensor, torch.Tensor], steps: int, self_check: bool) -> float:
    workload = WORKLOADS[name]
    model = workload.model()
    options = {"batch_size": workload.batch_size, "devices": ["cpu", "cpu"], "progress": False}
    with (
        tempfile.TemporaryDirectory() as run_dir,
        turret.Trainer(
            model,
            cross_entropy,
            torch.optim.AdamW(model.parameters()),
            data,
            run_dir=run_dir,
            self_check=self_check,
            **options,
        ) as trainer,
    ):
        began = time.perf_counter()
        trainer.fit(steps)
        return time.perf_counter() - began


def extra(name: str, steps: int, rounds: int) -> float:
    """The median of the seconds that the checks add to a run, over interleaved pairs."""
    data = WORKLOADS[name].data()
    seconds(name, data, SHORT, True)
    pairs = [{on: seconds(name, data, steps, on) for on in (at % 2 == 0, at % 2 == 1)} for at in range(rounds)]
    return statistics.median(pair[True] - pair[False] for pair in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    connection.WorkerProcesses = PooledProcesses.hire
    show_machine()
    once, throughout = extra("cnn", SHORT, args.rounds), extra("tiny", STEPS, args.rounds)
    whole = seconds("cnn", WORKLOADS["cnn"].data(), STEPS, False)
    share = (once + max(throughout, 0)) / whole
    rows = [
        (f"Added to {SHORT} steps of `cnn`", f"{1000 * once:.0f} ms"),
        (f"Added to {STEPS:,} steps of `tiny`", f"{1000 * throughout:.0f} ms"),
        (f"{STEPS:,} steps of `cnn` without the checks", f"{whole:.1f} s"),
        ("Both, as a share of that", f"{share:.2%} (under 1%: {verdict(share < 0.01)})"),
    ]
    show("The cost of the checks", ["What", "Measured"], rows)


if __name__ == "__main__":
    main()
