"""Whether a long run ages: its time per step, its memory, and the cost of resuming it at the end."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import turret
from benchmarks.processes import call, family
from benchmarks.tables import show, show_machine, verdict

PARTS, LAPS = 10, 10  # rows of the table, and timed laps in each
RESUME_MARGIN = 2.0  # seconds
FLAT = 1.1  # the last part's time per step over the first's, at most
BYTES_PER_NUMBER = 16  # a logged value and its step, at 8 bytes each


class Lap(NamedTuple):
    step: int
    seconds: float  # per step
    memory: int  # bytes
    reference: float  # seconds per step of plain PyTorch just afterwards, since the machine's speed drifts


def reference_seconds() -> float:
    layer, inputs, steps = nn.Linear(16, 32), torch.ones(32, 16), 500
    started = time.perf_counter()
    for _ in range(steps):
        layer(inputs).tanh().mean().backward()
    return (time.perf_counter() - started) / steps


def make_trainer(run_dir: Path, workers: int, steps: list[int], fn: Callable[..., None]) -> turret.Trainer:
    """A model so small that the trainer's own costs show. Noisy targets keep its gradients from fading."""

    def tower(model: nn.Module, inputs: Tensor, target: Tensor) -> Tensor:
        prediction = model(inputs)
        turret.log("error", (prediction - target).abs().mean())
        return F.mse_loss(prediction, target)

    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))
    return turret.Trainer(
        model,
        tower,
        torch.optim.AdamW(model.parameters()),
        (torch.randn(8192, 16), torch.randn(8192, 1)),
        batch_size=32,
        devices=["cpu"] * workers,
        callbacks=[turret.at(steps, fn, readonly=True), turret.callbacks.Checkpoint(every=5000)],
        run_dir=run_dir,
        progress=False,
    )


def long_run(run_dir: Path, workers: int, steps: int) -> tuple[list[Lap], int]:
    """The laps, and how many numbers a step logs."""
    length, laps, started = steps // (PARTS * LAPS), [], time.perf_counter()

    def lap(trainer: turret.Trainer) -> None:
        nonlocal started
        seconds = (time.perf_counter() - started) / length
        # RSS, because PSS moves whenever another program maps the same libraries.
        memory = sum(p.memory_info().rss for p in family(psutil.Process()))
        laps.append(Lap(trainer.step, seconds, memory, reference_seconds()))
        started = time.perf_counter()

    with make_trainer(run_dir, workers, list(range(length, steps + 1, length)), lap) as trainer:
        trainer.fit(steps=steps)
        return laps, len(trainer.metrics)


def seconds_to_update(run_dir: Path, workers: int, step: int) -> float:
    """From the trainer's construction to the end of `step`, which must be the next one."""
    started, times = time.perf_counter(), []
    with make_trainer(run_dir, workers, [step], lambda _: times.append(time.perf_counter())) as trainer:
        trainer.fit(steps=step)
    return times[0] - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--starts", type=int, default=3, help="fresh starts and resumes to time (3)")
    args = parser.parse_args()
    if args.steps <= 0 or args.steps % (PARTS * LAPS):
        parser.error(f"--steps must be a positive multiple of {PARTS * LAPS}")
    show_machine()

    with tempfile.TemporaryDirectory() as scratch:
        run_dir, fresh, resumed = Path(scratch, "long"), [], []
        laps, numbers = call(long_run, run_dir, args.workers, args.steps)
        for start in range(1, args.starts + 1):
            fresh.append(call(seconds_to_update, Path(scratch, str(start)), args.workers, 1))
            resumed.append(call(seconds_to_update, run_dir, args.workers, args.steps + start))

    parts = [laps[a:b] for a, b in pairwise(range(0, len(laps) + 1, LAPS))]
    seconds = [statistics.median(lap.seconds for lap in part) for part in parts]
    memory = [statistics.median(lap.memory for lap in part) for part in parts]
    relative = [statistics.median(lap.seconds / lap.reference for lap in part) for part in parts]
    rows = [
        [f"{part[-1].step:,}", f"{1e6 * each:.0f} µs", f"{ratio:.2f}x", f"{size / 1e6:.2f} MB"]
        for part, each, ratio, size in zip(parts, seconds, relative, memory, strict=True)
    ]
    show("The run", ["Up to step", "Time per step", "Against the reference", "RSS"], rows, f"Medians of {LAPS} laps.")

    slowdown = relative[-1] / relative[0]
    # From the second part on, since the first holds what is allocated once, such as the first save's buffers.
    growth = (memory[-1] - memory[1]) / (parts[-1][0].step - parts[1][0].step)
    allowed = numbers * BYTES_PER_NUMBER
    first, again = statistics.median(fresh), statistics.median(resumed)
    rows = [
        [
            "Time against the reference, last tenth over first",
            f"{slowdown:.2f}x",
            f"{FLAT}x",
            verdict(slowdown <= FLAT),
        ],
        [
            "Memory growth per step",
            f"{growth:.0f} bytes",
            f"{allowed} bytes: {numbers} logged numbers and their steps",
            verdict(growth <= allowed),
        ],
        [
            f"First update after a resume at step {args.steps:,}",
            f"{again:.2f} s",
            f"a fresh start's {first:.2f} s, plus {RESUME_MARGIN:g} s",
            verdict(again <= first + RESUME_MARGIN),
        ],
    ]
    show(
        "Goals",
        ["What", "Measured", "At most", ""],
        rows,
        "Both starts are timed with torch already imported.",
    )


if __name__ == "__main__":
    main()
